"""Lists the systems that have a wheel, and makes Zig's Clang a compiler for each."""

import shlex
from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    """A Target is a system and a processor, under the name that each tool has for it."""

    tag: str  # of its wheels
    zig: str
    conda: str
    system: str  # as CMake names it
    processor: str
    suffix: str  # of an extension for Python 3.11

    @property
    def stable_suffix(self) -> str:
        return ".pyd" if self.system == "Windows" else ".abi3.so"


TARGETS = {
    "windows": Target(
        "win_amd64", "x86_64-windows-gnu", "win-64", "Windows", "AMD64", ".cp311-win_amd64.pyd"
    ),
    "linux": Target(
        *("manylinux_2_28_x86_64", "x86_64-linux-gnu.2.28", "linux-64", "Linux", "x86_64"),
        ".cpython-311-x86_64-linux-gnu.so",
    ),
    "linux-arm": Target(
        *("manylinux_2_28_aarch64", "aarch64-linux-gnu.2.28", "linux-aarch64", "Linux", "aarch64"),
        ".cpython-311-aarch64-linux-gnu.so",
    ),
    "macos-arm": Target(
        *("macosx_11_0_arm64", "aarch64-macos.11.0", "osx-arm64", "Darwin", "arm64"),
        ".cpython-311-darwin.so",
    ),
    "macos": Target(
        *("macosx_11_0_x86_64", "x86_64-macos.11.0", "osx-64", "Darwin", "x86_64"),
        ".cpython-311-darwin.so",
    ),
}
# Zig spells Arm's versions in its own way. Without -g0 it adds debugging tables.
COMPILER = """#!/usr/bin/env bash
exec {zig} c++ -target {target} -O3 -g0 "${{@/-march=armv8.2-a/-mcpu=generic+v8_2a}}"
"""
# Zig's linker for macOS reads no list of the symbols that Python will supply; audit.py checks them.
# With -x, it leaves garbage in the table of indirect symbols.
LINKER = """#!/usr/bin/env bash
set -- "${@/#-Wl,@*.sym/-Wl,-undefined,dynamic_lookup}"
set -- "${@/#-Wl,-x/-Wl,-S}"
exec "${@/#-bundle/-shared}"
"""
TOOL = '#!/bin/sh\nexec {zig} {tool} "$@"\n'


def toolchain(target: Target, zig: Path, folder: Path) -> dict[str, object]:
    """Writes the target's compiler and archiver into `folder`, and returns CMake's settings.

    CMake's probes do not link, since Zig would take minutes to build its libraries for them.
    """
    quoted = shlex.quote(str(zig))
    scripts = {tool: TOOL.format(zig=quoted, tool=tool) for tool in ("ar", "ranlib")}
    scripts["clang++"] = COMPILER.format(zig=quoted, target=target.zig)
    scripts["link"] = LINKER
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in scripts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return {
        "CMAKE_AR": folder / "ar",
        "CMAKE_CXX_COMPILER": folder / "clang++",
        "CMAKE_CXX_COMPILER_ID_TEST_FLAGS_FIRST": "-c",
        "CMAKE_CXX_LINKER_LAUNCHER": folder / "link",
        "CMAKE_INSTALL_NAME_TOOL": "unused",
        "CMAKE_LINK_DEPENDS_USE_LINKER": "OFF",
        "CMAKE_RANLIB": folder / "ranlib",
        "CMAKE_SYSTEM_NAME": target.system,
        "CMAKE_SYSTEM_PROCESSOR": target.processor,
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
    }
