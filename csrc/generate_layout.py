"""Writes the C++ header for the plan's records: generate_layout.py LAYOUT_PY HEADER."""

import runpy
import sys
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

CPP_TYPES = {int: "int64_t", float: "double"}


def constant_name(name: str) -> str:
    return "k" + name.title().replace("_", "")


def declarations(definitions: dict[str, Any]) -> Iterator[str]:
    for name, value in definitions.items():
        if name.isupper() and isinstance(value, dict):
            rows = (f'ROW("{key}", {", ".join(map(str, row))})' for key, row in value.items())
            yield f"#define FORERUN_{name}(ROW) {' '.join(rows)}"
        elif name.isupper():
            yield f"constexpr int {constant_name(name)} = {value};"
        elif isinstance(value, type) and issubclass(value, IntEnum) and len(value):
            members = ", ".join(f"{constant_name(item.name)} = {item.value}" for item in value)
            yield f"struct {name} {{ enum : int64_t {{ {members}, kCount = {len(value)} }}; }};"
        elif isinstance(value, type) and issubclass(value, tuple):
            fields = (
                f"{CPP_TYPES[kind]} {field};" for field, kind in value.__annotations__.items()
            )
            yield f"struct {name} {{ {' '.join(fields)} }};"


if __name__ == "__main__":
    source, header = sys.argv[1], Path(sys.argv[2])
    body = "\n".join(declarations(runpy.run_path(source)))
    header.parent.mkdir(parents=True, exist_ok=True)
    header.write_text(f"#pragma once\n#include <cstdint>\nnamespace forerun {{\n{body}\n}}\n")
