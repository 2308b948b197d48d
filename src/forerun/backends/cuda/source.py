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
from forerun.graph.ops.recurrent import Scan
from forerun.graph.weights import Weight
from forerun.layout import BLOCK_FORMATS, Opcode
from forerun.layout_header import camel_case, header_of, ops_header
from forerun.quantization.formats import KERNEL_FORMATS, Format

Files = dict[str, str]  # texts, by the names that include them
MAIN = "gpu/kernels.cpp"
DEFINES = ["-DFORERUN_GPU", "-DFORERUN_ISA=gpu"]
PROBES = "read_memory", "multiply_matrices", "multiply_floats"
NUMBERS = {name: number for number, name in enumerate(KERNEL_FORMATS)}
PRODUCTS = frozenset([Opcode.LINEAR, Opcode.EXPERTS])
RECURRENT = frozenset([Opcode.CONVOLVE, Opcode.SCAN])
SPREAD = PRODUCTS | RECURRENT | {Opcode.ATTEND}  # Every other op takes a row in each block.
# With these, ranks and split models run the very kernels that were tested.
ALWAYS = frozenset([Opcode.ARGMAX, Opcode.ALL_REDUCE, Opcode.NORM, Opcode.ADD, Opcode.SLICE])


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
    opcodes: frozenset[int] = frozenset(Opcode)
    int8_caches: frozenset[bool] = frozenset([False, True])
    expert_formats: frozenset[str] = frozenset(KERNEL_FORMATS)
    state_depth: int = layout.MAX_STATE_DIM  # the most features of a recurrent head's keys
    has_latent_cache: bool = True

    @classmethod
    def of(cls, graph: Graph, formats: Mapping[Weight, Format]) -> "KernelSet":
        names = frozenset(format.name for format in formats.values())
        calls = filter(None, (op.lower() for op in fully_fused(graph, formats).ops))
        opcodes = ALWAYS.union(call.opcode for call in calls)
        caches = frozenset(bool(cache.is_int8) for cache in graph.caches if not cache.pooling)
        experts = frozenset(format.name for weight, format in formats.items() if weight.experts)
        depth = max((op.key_dim for op in graph.ops if isinstance(op, Scan)), default=1)
        is_latent = any(cache.latent_dim for cache in graph.caches)
        return cls(names, opcodes, caches, experts, depth + -depth % 16, is_latent)

    @property
    def kernels(self) -> list[str]:
        products = [f"multiply_{name}" for name in sorted(self.formats)]
        products += [f"experts_{name}" for name in sorted(self.expert_formats)]
        return ["step", "rowwise", "pick", "attend", "recur", "copy", *PROBES, *products]

    def files(self) -> Files:
        native, rowwise = native_sources(), self.opcodes - SPREAD | ALWAYS
        names = [f"ops/{each.name.lower()}.h" for each in Opcode if each in rowwise]
        generated = {
            "layout.h": header_of(vars(layout)),
            "gpu_layout.h": header_of(vars(records)),
            "gpu_model.h": self._model_header(),
            "gpu_ops.h": ops_header(f"gpu/{n}" if f"gpu/{n}" in native else n for n in names),
        }
        return native | generated

    def _model_header(self) -> str:
        rows, experts = (
            " ".join(map(_format_row, sorted(names)))
            for names in (self.formats, self.expert_formats)
        )
        has_int8, has_float16 = (int(kind in self.int8_caches) for kind in (True, False))
        return (
            f"#pragma once\n#define FORERUN_GPU_FORMATS(ROW) {rows}\n"
            f"#define FORERUN_EXPERT_FORMATS(ROW) {experts}\n"
            f"constexpr bool kHasInt8Cache = {has_int8}, kHasFloat16Cache = {has_float16};\n"
            f"constexpr bool kHasLatentCache = {int(self.has_latent_cache)};\n"
            f"constexpr uint64_t kOpcodes = {sum(1 << opcode for opcode in self.opcodes)}ull;\n"
            f"constexpr int kStateDepth = {self.state_depth};\n"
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
