"""Puts together the source of the kernels that a model needs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from forerun import layout
from forerun.backends.cuda import records
from forerun.backends.cuda.sizes import Pieces
from forerun.graph.fusion import fully_fused
from forerun.graph.graph import Graph
from forerun.graph.weights import Weight
from forerun.layout import BLOCK_FORMATS, Opcode
from forerun.layout_header import camel_case, header_of, ops_header
from forerun.quantization.formats import KERNEL_FORMATS, Format

Files = dict[str, str]  # texts, by the names that include them
MAIN = "gpu/kernels.cpp"
DEFINES = ["-DFORERUN_GPU", "-DFORERUN_ISA=gpu"]
PROBES = "read_memory", "multiply_matrices", "multiply_floats"
NUMBERS = {name: number for number, name in enumerate(KERNEL_FORMATS)}
SPREAD = frozenset([Opcode.LINEAR, Opcode.ATTEND])  # Every other op takes a row in each block.
LACKING = {
    Opcode.ALL_REDUCE: "several ranks",
    **dict.fromkeys([Opcode.ROUTE, Opcode.EXPERTS], "experts"),
    **dict.fromkeys([Opcode.CONVOLVE, Opcode.SCAN], "recurrent layers"),
    Opcode.SHRINK: "LoRA adapters",
}


@cache
def native_sources() -> Files:
    """Returns the C++ files, which lie in the package, or beside it in a checkout."""
    package = Path(layout.__file__).parent
    folder = next(filter(Path.is_dir, [package / "csrc", package.parents[1] / "csrc"]))
    files = sorted([*folder.rglob("*.h"), *folder.rglob("*.cpp")])
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in files}


class KernelSet(NamedTuple):
    """A KernelSet says what a build of the kernels can run. A smaller one compiles sooner."""

    formats: frozenset[str] = frozenset(KERNEL_FORMATS)
    opcodes: frozenset[int] = frozenset(Opcode) - frozenset(LACKING)
    int8_caches: frozenset[bool] = frozenset([False, True])

    @classmethod
    def of(cls, graph: Graph, formats: Mapping[Weight, Format]) -> "KernelSet":
        names = frozenset(format.name for format in formats.values())
        calls = filter(None, (op.lower() for op in fully_fused(graph, formats).ops))
        opcodes = frozenset([Opcode.ARGMAX, *(call.opcode for call in calls)])
        return cls(names, opcodes, frozenset(bool(cache.is_int8) for cache in graph.caches))

    @property
    def kernels(self) -> list[str]:
        products = [f"multiply_{name}" for name in sorted(self.formats)]
        return ["step", "rowwise", "attend", "copy", *PROBES, *products]

    def files(self) -> Files:
        native = native_sources()
        names = [f"ops/{each.name.lower()}.h" for each in Opcode if each in self.opcodes - SPREAD]
        generated = {
            "layout.h": header_of(vars(layout)),
            "gpu_layout.h": header_of(vars(records)),
            "gpu_model.h": self._model_header(),
            "gpu_ops.h": ops_header(f"gpu/{n}" if f"gpu/{n}" in native else n for n in names),
        }
        return native | generated

    def _model_header(self) -> str:
        rows = " ".join(_format_row(name) for name in KERNEL_FORMATS if name in self.formats)
        has_int8, has_float16 = (int(kind in self.int8_caches) for kind in (True, False))
        return (
            f"#pragma once\n#define FORERUN_GPU_FORMATS(ROW) {rows}\n"
            f"constexpr bool kHasInt8Cache = {has_int8}, kHasFloat16Cache = {has_float16};\n"
        )


def _format_row(name: str) -> str:
    pieces = Pieces.of(KERNEL_FORMATS[name])
    kind = f"FloatFormat<{camel_case(name)}Weights>"
    if name in BLOCK_FORMATS:
        kind = f"IntegerFormat<{', '.join(map(str, BLOCK_FORMATS[name]))}>"
    tiles = pieces.tile_rows // (2 * records.MATRIX_ROWS)
    return f"ROW({NUMBERS[name]}, {name}, {pieces.blocks}, {tiles}, {pieces.row_bytes}, {kind})"


def digest_of(files: Files, settings: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps([files, *map(str, settings)]).encode()).hexdigest()[:32]
