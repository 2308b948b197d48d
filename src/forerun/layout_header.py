"""Turns the constants and records of a Python module into C++, so that each is defined once.

The build runs it as `layout_header.py LAYOUT_PY FOLDER`. That writes layout.h, and all_ops.h, which
includes each op's header.
"""

import runpy
import sys
from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

CPP_TYPES = {int: "int64_t", float: "double", bool: "bool"}


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


def declarations(definitions: dict[str, Any]) -> Iterator[str]:
    for name, value in definitions.items():
        if name.isupper() and isinstance(value, dict):
            rows = (f'ROW("{key}", {", ".join(map(str, row))})' for key, row in value.items())
            yield f"#define FORERUN_{name}(ROW) {' '.join(rows)}"
        elif name.isupper() and isinstance(value, tuple):
            rows = (f"{{{', '.join(str(int(field)) for field in row)}}}" for row in value)
            kind = type(value[0]).__name__
            yield f"constexpr {kind} k{camel_case(name)}[] = {{{', '.join(rows)}}};"
        elif name.isupper() and isinstance(value, list):
            rows = (f"{{{', '.join(map(str, row))}}}" for row in value)
            yield f"constexpr int k{camel_case(name)}[][{len(value[0])}] = {{{', '.join(rows)}}};"
        elif name.isupper():
            yield f"constexpr int k{camel_case(name)} = {value};"
        elif isinstance(value, type) and issubclass(value, IntEnum) and len(value):
            members = ", ".join(f"k{camel_case(item.name)} = {item.value}" for item in value)
            yield f"struct {name} {{ enum : int64_t {{ {members}, kCount = {len(value)} }}; }};"
        elif isinstance(value, type) and issubclass(value, tuple):
            fields = (
                f"{CPP_TYPES[kind]} {field};" for field, kind in value.__annotations__.items()
            )
            yield f"struct {name} {{ {' '.join(fields)} }};"


def header_of(definitions: dict[str, Any]) -> str:
    body = "\n".join(declarations(definitions))
    return f"#pragma once\n#include <cstdint>\nnamespace forerun {{\n{body}\n}}\n"


def ops_header(paths: Iterable[str]) -> str:
    """Returns a header that includes some ops' own, and lists their structs in FORERUN_OPS."""
    structs = {path: camel_case(Path(path).stem) for path in paths}
    includes = "".join(f'#include "{path}"\n' for path in structs)
    rows = " ".join(f"ROW({name})" for name in structs.values())
    return f"#pragma once\n{includes}#define FORERUN_OPS(ROW) {rows}\n"


if __name__ == "__main__":
    definitions, folder = runpy.run_path(sys.argv[1]), Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "layout.h").write_text(header_of(definitions))
    paths = (f"ops/{opcode.name.lower()}.h" for opcode in definitions["Opcode"])
    (folder / "all_ops.h").write_text(ops_header(paths))
