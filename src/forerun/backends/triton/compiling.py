"""Compiles the kernel for any GPU, present or not, and reports what it takes of one."""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from forerun.backends.triton.common import IS_INTERPRETED
from forerun.backends.triton.kernel import persistent
from forerun.backends.triton.program import for_kernel, launch_options

POINTERS = {"records": "i64", "weights": "u8", "scratch": "fp32", "cache": "fp16", "timings": "i64"}
POINTERS |= {"states": "fp32", "partials": "fp32", "peaks": "fp64"}
# By target, with the most shared memory that a block can have there.
TARGETS = {"sm_80": 163 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}


class Compiled(NamedTuple):
    """Holds what a compiled kernel takes of a GPU, and its listings."""

    registers: int  # of a thread
    spilled_bytes: int
    shared_bytes: int
    texts: dict[str, str]  # by file extension: Triton's IR, and the GPU's assembly


def current_target() -> str:
    """Returns the GPU's architecture. The interpreter stands in for an H100."""
    if IS_INTERPRETED:
        return "sm_90"
    arch = triton.runtime.driver.active.get_current_target().arch
    return arch if isinstance(arch, str) else f"sm_{arch}"


def compile_for(target: str, constants: dict[str, Any]) -> Compiled:
    if IS_INTERPRETED:  # Its functions cannot be compiled, so another process imports them anew.
        run = subprocess.run(
            [sys.executable, "-m", __name__, target],
            input=pickle.dumps(constants),
            capture_output=True,
            env=os.environ | {"TRITON_INTERPRET": "0"},
        )
        if run.returncode:
            raise RuntimeError(f"the kernel does not compile:\n{run.stderr.decode()}")
        return Compiled(*json.loads(run.stdout))

    options = launch_options(constants["TILE"])
    constants = {name: for_kernel(value) for name, value in constants.items()}
    is_amd, names = target.startswith("gfx"), persistent.arg_names
    pointers = names[: names.index("num_tasks")]
    signature = dict.fromkeys(names, "i32") | dict.fromkeys(constants, "constexpr")
    signature |= {name: "*" + POINTERS.get(name, "i32") for name in pointers}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    kernel = triton.compile(
        triton.compiler.ASTSource(persistent, signature, constants, aligned),
        GPUTarget("hip", target, 64) if is_amd else GPUTarget("cuda", int(target[3:]), 32),
        options,
    )
    texts = {name: kernel.asm[name] for name in ("ttgir", "amdgcn" if is_amd else "ptx")}
    if is_amd:
        registers = _number(r"\.vgpr_count:\s+(\d+)", texts["amdgcn"])
        spilled = 4 * _number(r"\.vgpr_spill_count:\s+(\d+)", texts["amdgcn"])
    else:
        report, texts["sass"] = _assemble(texts["ptx"], int(target[3:]))
        registers = _number(r"Used (\d+) registers", report)
        spilled = _number(r"(\d+) bytes spill stores", report)
    return Compiled(registers, spilled, kernel.metadata.shared, texts)


def _assemble(ptx: str, capability: int) -> tuple[str, str]:
    """Returns the assembler's report, which alone tells spills from other uses of the stack, and
    the machine code.

    Triton ships several assemblers, and writes PTX for the one that it picks for the capability.
    """
    arch = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernel.ptx").write_text(ptx)
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={arch}", "kernel.ptx"]
        run = partial(subprocess.run, cwd=folder, capture_output=True, text=True, check=True)
        report = run([*command, "-lineinfo", "-o", "kernel.cubin"]).stderr
        return report, run([triton.knobs.nvidia.nvdisasm.path, "-c", "-g", "kernel.cubin"]).stdout


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))


if __name__ == "__main__":
    print(json.dumps(compile_for(sys.argv[1], pickle.load(sys.stdin.buffer))))
