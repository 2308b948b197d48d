"""The core's sources compile for Apple silicon, for Intel Macs and for Windows.

CMake is configured for each system, so the sources, flags and instruction sets are those of its
wheels. The compiler is Zig's Clang, which comes with their headers. Nothing is linked or run.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cross import TARGETS, toolchain

cmake = pytest.importorskip("cmake")
nanobind = pytest.importorskip("nanobind")
ziglang = pytest.importorskip("ziglang")

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
ZIG = Path(ziglang.__file__).with_name("zig")
# Stop at LLVM's bitcode: optimizing takes most of the time, and finds no fault in a source.
QUICKLY = "-Xclang -disable-llvm-passes -emit-llvm"
X86 = {"scalar", "avx2", "avxvnni", "avx512bw", "avx512"}


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def compile_commands(folder, target, wanted):
    """Returns what CMake would run for a target, with this machine's headers of Python."""
    settings = toolchain(target, ZIG, folder) | {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "FORERUN_BUILD_ISAS": wanted,
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    run([CMAKE, "-S", ROOT, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items())])
    run([CMAKE, "--build", folder, "--target", "layout"])
    return json.loads((folder / "compile_commands.json").read_text())


@pytest.mark.parametrize(
    ("system", "wanted", "isas"),
    [
        ("macos-arm", "all", {"scalar", "neon"}),
        ("macos", "all", X86),
        ("windows", "avx2", {"avx2"}),
        ("windows", "all", X86),
    ],
)
@pytest.mark.sweep("avx2")
def test_every_source_compiles(system, wanted, isas, tmp_path, monkeypatch):
    for variable in "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR":
        monkeypatch.setenv(variable, str(tmp_path / "cache"))
    entries = compile_commands(tmp_path, TARGETS[system], wanted)
    ours = [entry for entry in entries if Path(entry["file"]).is_relative_to(CSRC)]
    for_gpus = set((CSRC / "gpu").rglob("*.cpp"))  # These are compiled when a model loads.
    assert {Path(entry["file"]) for entry in ours} == set(CSRC.rglob("*.cpp")) - for_gpus
    if system == "windows":  # The bindings need that system's headers of Python.
        ours = [entry for entry in ours if not entry["file"].endswith("bindings.cpp")]
    commands = [f"{entry['command']} -Werror {QUICKLY}" for entry in ours]
    assert set(re.findall(r"-DFORERUN_ISA=(\w+)", " ".join(commands))) == isas
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda command: run(command, shell=True, cwd=tmp_path), commands))
