"""Finds the loops in compiled GPU kernels, and counts their instructions. It needs no GPU.

`python benchmarks/sass.py 86 q4_k q6_k` lists those that multiply, for sm_86 and those formats.
"""

import re
import subprocess
import sys
from collections import Counter
from importlib.metadata import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from forerun.backends.cuda.nvrtc import cubin_of
from forerun.backends.cuda.source import KernelSet

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?([A-Z0-9_]+)(.*)")


class Loop(NamedTuple):
    """A Loop is the instructions from a label to the last branch back to it."""

    kernel: str
    first: int
    end: int
    own: Counter[str]  # by opcode, without those of the loops inside it

    @property
    def multiplies(self) -> bool:
        return bool(self.own["IMMA"]) or self.own["FFMA"] >= 32

    @property
    def spills(self) -> int:
        return self.own["LDL"] + self.own["STL"]


def disassembled(cubin: bytes) -> dict[str, list[str]]:
    """Returns the lines of each kernel."""
    tool = next(f for f in files("nvidia-cuda-nvdisasm") or () if f.stem == "nvdisasm").locate()
    with TemporaryDirectory() as folder:
        Path(folder, "cubin").write_bytes(cubin)
        text = subprocess.check_output([str(tool), "-c", str(Path(folder, "cubin"))], text=True)
    _, *parts = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)
    return {name: part.splitlines() for name, part in zip(parts[::2], parts[1::2], strict=True)}


def loops_of(kernel: str, lines: list[str]) -> list[Loop]:
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    is_aside = False  # Slow paths lie after the last exit, and branch back into the code.
    last_exit = max(i for i, line in enumerate(lines) if " EXIT" in line)
    for number, line in enumerate(lines):
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = len(opcodes)
        elif match := INSTRUCTION.match(line):
            opcodes.append(match[1])
            target = re.search(r"\((\.L_\w+)\)", match[2])
            is_aside = number > last_exit and "@" not in line
            if match[1] == "BRA" and target and target[1] in labels and not is_aside:
                ends[labels[target[1]]] = len(opcodes)
    loops, taken = [], set[int]()
    for first, end in sorted(ends.items(), key=lambda span: span[1] - span[0]):
        own = [index for index in range(first, end) if index not in taken]
        taken.update(own)
        loops.append(Loop(kernel, first, end, Counter(opcodes[index] for index in own)))
    return sorted(loops)


def loops_in(cubin: bytes) -> list[Loop]:
    return [loop for part in disassembled(cubin).items() for loop in loops_of(*part)]


def main(architecture: str, *formats: str) -> None:
    for loop in loops_in(
        cubin_of(
            KernelSet(frozenset(formats), expert_formats=frozenset(), state_depth=128),
            int(architecture),
        )
    ):
        if loop.multiplies:
            commonest = ", ".join(f"{count} {name}" for name, count in loop.own.most_common(8))
            print(f"{loop.kernel:18}{loop.own.total():6} instructions: {commonest}")


if __name__ == "__main__":
    main(*sys.argv[1:])
