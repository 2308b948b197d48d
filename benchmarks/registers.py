"""Compiles the GPU's kernel without a GPU: registers.py [SHAPE [QUANTIZATION [TARGET ...]]]"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from forerun.backends.backend import BackendConfig
from forerun.backends.triton.compiling import TARGETS, Compiled, compile_for
from forerun.backends.triton.program import Gpu, Program
from forerun.runner.model import Model

SHAPES = Path(__file__).parent / "shapes"


def compiled(
    shape: str, quantization: str, targets: Sequence[str], rows: Sequence[int] = (1, 256)
) -> Iterator[tuple[str, int, Compiled]]:
    model = Model.to_generate(SHAPES / shape, quantization=quantization, load_format="dummy")
    pages = (1,) * len(model.graph.cache_groups)
    config = BackendConfig(model.graph, model.layout.formats, {}, pages, 16, max(rows), 1)
    for target in targets:
        program = Program(config, Gpu(target.startswith("gfx"), TARGETS[target]))
        for count in rows:
            yield target, count, compile_for(target, program.constants(count))


def main(shape: str = "qwen3-8b", quantization: str = "none", *targets: str) -> None:
    for target, rows, each in compiled(shape, quantization, targets or list(TARGETS)):
        print(
            f"{shape} {quantization} {target:<7}{rows:>4} rows: {each.registers} registers, "
            f"{each.spilled_bytes} bytes spilled, {each.shared_bytes >> 10} KiB shared",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
