"""Checks that each given wheel's tags are true of the library in it.

auditwheel knows Linux's policies, and abi3audit Python's stable ABI. The like tools for macOS and
Windows run only there, so LIEF reads those libraries.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import lief
from cross import TARGETS

WINDOWS_LIBRARIES = re.compile(r"(api-ms-win-[\w-]+|kernel32|ntdll|advapi32)\.dll")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _tool(*arguments: object) -> str:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    require(done.returncode == 0, done.stdout + done.stderr)
    return done.stdout


def _check_linux(wheel: Path, library: Any, tag: str) -> None:
    report = json.loads(_tool("auditwheel", "show", "--json", wheel))
    found, stated = (each.split("_", 3) for each in (report["overall_tag"], tag))
    fits = found[0] == "manylinux" and int(found[2]) <= int(stated[2]) and found[3] == stated[3]
    require(fits, f"auditwheel gives it the tag {report['overall_tag']}")
    require(not report["external_libs"], f"it needs {report['external_libs']}")
    require(library.get_dynamic_symbol("PyInit__core").exported, "Python cannot import it")


def _check_macos(library: Any, tag: str) -> None:
    _, major, minor, processor = tag.split("_", 3)
    require(library.header.cpu_type.name.lower() == processor, "it is for another processor")
    oldest = list(library.build_version.minos[:2])
    require(oldest == [int(major), int(minor)], f"it needs macOS {oldest}")
    needed = {each.name for each in library.libraries if each.command.name != "ID_DYLIB"}
    require(needed == {"/usr/lib/libSystem.B.dylib"}, f"it needs {needed}")
    # A weak binding only lets another library override what this one has.
    strong = [each for each in library.bindings if each.binding_class.name != "WEAK"]
    loose = [each.symbol.name for each in strong if each.library_ordinal != 1]
    require(not (lost := [n for n in loose if not re.match("__?Py", n)]), f"nothing has {lost}")
    require(processor != "arm64" or library.has_code_signature, "Apple silicon needs a signature")
    exported = {each.name for each in library.exported_symbols}
    require("_PyInit__core" in exported, "Python cannot import it")


def _check_windows(library: Any, python: str, abi: str) -> None:
    require(library.header.machine.name == "AMD64", "it is for another processor")
    needed = {each.name.lower() for each in library.imports}
    foreign = {name for name in needed if not WINDOWS_LIBRARIES.fullmatch(name)}
    own = "python3.dll" if abi == "abi3" else f"python{python.removeprefix('cp')}.dll"
    require(foreign == {own}, f"it needs {foreign}")
    exported = {each.name for each in library.exported_functions}
    require("PyInit__core" in exported, "Python cannot import it")


def check(wheel: Path) -> None:
    python, abi, tag = wheel.stem.split("-")[2:]
    (target,) = (each for each in TARGETS.values() if each.tag == tag)
    suffix = target.stable_suffix if abi == "abi3" else target.suffix
    with ZipFile(wheel) as archive, TemporaryDirectory() as folder:
        names = archive.namelist()
        (core,) = (name for name in names if name.endswith((".so", ".pyd")))
        require(core == f"forerun/_core{suffix}", f"Python does not look for {core}")
        require("forerun/csrc/gpu/kernels.cpp" in names, "it lacks the GPU's sources")
        library = lief.parse(archive.extract(core, folder))
    if tag.startswith("manylinux"):
        _check_linux(wheel, library, tag)
    elif tag.startswith("macosx"):
        _check_macos(library, tag)
    else:
        _check_windows(library, python, abi)
    if abi == "abi3":
        _tool("abi3audit", "--strict", wheel)


if __name__ == "__main__":
    for each in map(Path, sys.argv[1:]):
        try:
            check(each)
        except ValueError as error:
            sys.exit(f"{each.name} is unsound: {error}")
        print(f"{each.name} is sound")
