"""Every source of the core compiles against libc++, for Apple silicon and for Intel Macs.

CMake is configured for each Mac, so the sources, flags and instruction sets are those of a real
build. The compiler is Zig's Clang, which comes with macOS's headers. Nothing is linked or run.
"""

import json
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

cmake = pytest.importorskip("cmake")
nanobind = pytest.importorskip("nanobind")
ziglang = pytest.importorskip("ziglang")

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
ZIG = Path(ziglang.__file__).with_name("zig")
# Zig spells Arm's versions in its own way. With -c, CMake's probes do not make it build libc++.
COMPILER = """#!/usr/bin/env bash
export ZIG_GLOBAL_CACHE_DIR="{folder}/cache" ZIG_LOCAL_CACHE_DIR="{folder}/cache"
exec "{zig}" c++ -target {target} -c "${{@/-march=armv8.2-a/-mcpu=generic+v8_2a}}"
"""
# Stop at LLVM's bitcode: optimizing takes most of the time, and finds no fault in a source.
QUICKLY = "-Xclang -disable-llvm-passes -emit-llvm"


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def compile_commands(folder, processor):
    """Returns what CMake would run on a Mac with this processor and the oldest macOS allowed."""
    wheels = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    oldest = wheels["macos"]["environment"]["MACOSX_DEPLOYMENT_TARGET"]
    target = f"{processor.replace('arm64', 'aarch64')}-macos.{oldest}"
    compiler = folder / "c++"
    compiler.write_text(COMPILER.format(folder=folder, zig=ZIG, target=target))
    compiler.chmod(0o755)
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_INSTALL_NAME_TOOL": "unused",
        "CMAKE_SYSTEM_NAME": "Darwin",
        "CMAKE_SYSTEM_PROCESSOR": processor,
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    run([CMAKE, "-S", ROOT, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items())])
    run([CMAKE, "--build", folder, "--target", "layout"])
    return json.loads((folder / "compile_commands.json").read_text())


@pytest.mark.parametrize(
    ("processor", "isas"),
    [("arm64", {"scalar", "neon"}), ("x86_64", {"scalar", "avx2", "avxvnni", "avx512"})],
)
@pytest.mark.sweep("arm64")
def test_every_source_compiles(processor, isas, tmp_path):
    entries = compile_commands(tmp_path, processor)
    ours = [entry for entry in entries if Path(entry["file"]).is_relative_to(CSRC)]
    commands = [f"{entry['command']} -Werror {QUICKLY}" for entry in ours]
    for_gpus = set((CSRC / "gpu").rglob("*.cpp"))  # These are compiled when a model loads.
    assert {Path(entry["file"]) for entry in ours} == set(CSRC.rglob("*.cpp")) - for_gpus
    assert set(re.findall(r"-DFORERUN_ISA=(\w+)", " ".join(commands))) == isas
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda command: run(command, shell=True, cwd=tmp_path), commands))
