"""Turns a model's graph into the kernel's tables and the constants that it is compiled with."""

import struct
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.backends.backend import BackendConfig
from forerun.backends.caches import place_caches
from forerun.backends.triton import elementwise, passes, rowwise, tiling, weights
from forerun.backends.triton import records as r
from forerun.backends.triton.records import Heads, Kind, Recurrence, RowOp, Table, Tile
from forerun.graph.graph import LOGITS, Graph
from forerun.graph.lowering import LoweredGraph, lower
from forerun.graph.op import UnsupportedOpError
from forerun.graph.ops.attention import Attend
from forerun.graph.ops.experts import first_expert
from forerun.graph.ops.norm import LayerNorm
from forerun.graph.ops.rope import RopeCosSin
from forerun.graph.ops.rows import Lookup
from forerun.graph.ops.streams import MixStreams
from forerun.graph.plan import Plan
from forerun.graph.planner import build_plan, cut
from forerun.graph.variants import PLAIN, Variant
from forerun.graph.weights import Operand, Weight
from forerun.layout import ABSENT, Encoding, Instruction, Opcode, Task

TABLES = {"KINDS": Kind, "HEADS": Heads, "RECURRENCES": Recurrence, "ROW_OPS": RowOp}


class Gpu(NamedTuple):
    """Holds what the kernel must know of a GPU. The interpreter stands in for an H100."""

    is_amd: bool = False
    shared_bytes: int = 227 << 10  # that a block can have
    multiprocessors: int = 1
    name: str = "Triton's interpreter"

    @property
    def pipeline_bytes(self) -> int:
        return self.shared_bytes - (32 << 10)  # The rest is for queries, and for changes of layout.


class Tables(NamedTuple):
    tasks: NDArray[np.int32]
    waits: NDArray[np.int32]
    records: NDArray[np.int64]


def launch_options(tile: Tile) -> dict[str, Any]:
    """Returns the compiler's options. With contraction, each tile could fuse other operations."""
    own = {"matrix_instr_nonkdim": 16} if tile.is_amd else {}  # one instruction for both tiles
    return {"num_warps": tile.warps, "enable_fp_fusion": False, **own}


@cache
def for_kernel(value: Any) -> Any:
    """Returns one of `Program.constants` with each number as a constant, which a shape must be."""
    if isinstance(value, Table):  # Triton 3.6 does not take an item for a constant by itself.
        items = tuple(r.constant(for_kernel(each)) for each in value.items)
        return Table(items, r.constant(value.size))
    if isinstance(value, RowOp):
        function = getattr(elementwise if value.is_elementwise else rowwise, value.run)
        source = getattr(function, "cache_key", "")  # The interpreter has no cache.
        return RowOp(function, r.constant(value.is_elementwise), source)
    if isinstance(value, Kind | Tile | Heads | Recurrence):
        return type(value)(*map(r.constant, astuple(value)))
    return value


def lacking(graph: Graph, variant: Variant = PLAIN) -> str:
    """Returns the part of a model that the kernel cannot run, or "" if there is none."""
    graph = variant.of(graph)
    if variant.is_adapted:
        return "LoRA adapters"
    if any(isinstance(op, Attend) and op.reach for op in graph.ops):
        return "attention with a window on both sides"
    if any(isinstance(op, Attend) and op.cap for op in graph.ops):
        return "a cap on attention's scores"
    if any(cache.latent_dim or cache.pooling for cache in graph.caches):
        return "latent or sparse attention"
    if graph.has(MixStreams):
        return "several residual streams"
    if graph.is_encoder:
        return "attention that sees later rows, as an encoder's does"
    if any(isinstance(op, RopeCosSin) and op.growth_period for op in graph.ops):
        return "queries that grow with their position"
    if any(isinstance(op, RopeCosSin) and op.positions for op in graph.ops):
        return "positions on several axes"
    if graph.has(Lookup) or graph.has(LayerNorm):
        return "a table of positions, or LayerNorm"
    if any(cache.is_int8 for cache in graph.caches):
        return "a KV cache in int8"
    if any(first_expert(w) or w.experts != w.whole.experts for w in graph.weights):
        return "experts that are too narrow to cut among the ranks"
    return ""


class _Lowering(NamedTuple):
    """Holds the graph as one kind of plan runs it, and what each instruction is compiled for."""

    lowered: LoweredGraph
    kinds: dict[Instruction, tiling.AnyKind]
    tables: dict[type, list[Any]]


class Program:
    """Holds a graph lowered for the GPU, and makes the plan and tables for any number of rows."""

    def __init__(
        self,
        config: BackendConfig,
        gpu: Gpu,
        variant: Variant = PLAIN,
        operands: Sequence[Operand] = (),
    ) -> None:
        """A `variant` takes the `operands` of the plain program, in their order on the device."""
        if missing := lacking(config.graph, variant):
            raise UnsupportedOpError(f"the Triton kernel cannot run {missing}")
        self._config = config = replace(config, graph=variant.of(config.graph))
        self._gpu, self._tasks = gpu, tiling.TUNING.tasks
        self.placement = place_caches(config)
        sizes = 1, tiling.SMALL_ROWS, tiling.LARGE_ROWS
        self._lowerings = [self._lowered(rows) for rows in sizes]
        self.operands = list(
            operands or dict.fromkeys(o for v in self._lowerings for o in v.lowered.operands)
        )
        self._offsets, _ = weights.place(self.operands, config)
        self.row_bytes = max(each.lowered.row_bytes for each in self._lowerings)
        self.heads: list[Heads] = self._lowerings[0].tables[Heads]
        vocabulary = logits.width if (logits := config.graph.outputs.get(LOGITS)) else 0
        self.argmax_parts = cut(0, vocabulary, max(1024, triton.cdiv(vocabulary, int(r.PEAKS))))

    def tile(self, rows: int) -> Tile:
        return tiling.tile_for(rows, self._gpu.is_amd)

    def constants(self, rows: int, is_timed: bool = False) -> dict[str, Any]:
        tables = self._lowering(rows).tables
        constants = {name: Table(tuple(tables[t]), len(tables[t])) for name, t in TABLES.items()}
        return {**constants, "TILE": self.tile(rows), "IS_TIMED": is_timed}

    def plan(self, rows: int) -> Plan:
        lowered, kinds, _ = self._lowering(rows)
        splits = {op: self._splits(lowered, op)[0] for op in kinds if op.opcode == Opcode.LINEAR}
        tiler = tiling.GpuTiler(lowered, kinds, splits, self.argmax_parts, rows)
        return build_plan(lowered, rows, tiler, tiling.LARGE_ROWS)

    def tables(self, plan: Plan) -> Tables:
        unawaited = sorted(set(range(len(plan.event_sizes))) - set(plan.waits))
        closing = Task(0, 0, 0, 0, 0, 0, len(plan.waits), len(plan.waits) + len(unawaited))
        return Tables(
            np.array([*plan.tasks, closing], np.int32),
            np.array([(each, plan.event_sizes[each]) for each in plan.waits + unawaited], np.int32),
            np.array([self._record(plan, op) for op in plan.instructions], np.int64),
        )

    def _lowering(self, rows: int) -> _Lowering:
        return self._lowerings[(rows > 1) + (rows > tiling.SMALL_ROWS)]

    def _lowered(self, rows: int) -> _Lowering:
        config, tile = self._config, self.tile(rows)
        graph = passes.fused(config.graph, config.formats, tile.is_large, rows == 1, self._tasks)
        lowered = lower(graph, reuses_late=True)
        kinds = {op: self._kind(lowered, op, tile) for op in lowered.instructions}
        # In one order, so that any models with the same kinds share a compiled kernel.
        every = sorted(set(kinds.values()), key=repr)
        tables = {t: [each for each in every if isinstance(each, t)] for t in TABLES.values()}
        return _Lowering(lowered, kinds, tables)

    def _kind(self, lowered: LoweredGraph, op: Instruction, tile: Tile) -> tiling.AnyKind:
        """Returns what the kernel must be compiled for to run an instruction, if anything."""
        opcode, room = list(Opcode)[op.opcode], self._gpu.pipeline_bytes
        if opcode in (Opcode.EMBED, Opcode.LINEAR, Opcode.EXPERTS):
            kind = replace(
                weights.kind_of(self._config.formats[_matrix(lowered, op)]),
                is_table=opcode == Opcode.EMBED,
                is_normed=op.norm_weight != ABSENT,
                is_gated=op.gate != ABSENT,
                is_routed=opcode == Opcode.EXPERTS,
                is_ragged=bool(_matrix(lowered, op).shape[1] % weights.WHOLE_STEPS),
            )
            return tiling.with_tile(kind, tile, room)
        if opcode in (Opcode.STORE_KV, Opcode.ATTEND):
            if opcode == Opcode.STORE_KV:  # It takes a reader's shape, to add no branch.
                readers = (each for each in lowered.instructions if each.opcode == Opcode.ATTEND)
                op = next(each for each in readers if each.cache == op.cache)
            own = lowered.caches[op.cache]
            group = lowered.buffers[op.output].width // (own.heads * own.head_dim)
            heads = tiling.heads_of(own, group, self._config.page_size, tile, room)
            pairs = 0 if op.angles == ABSENT else lowered.buffers[op.angles].width // 2
            return replace(heads, grain=1 if pairs % 4 else 4)
        if opcode in (Opcode.CONVOLVE, Opcode.SCAN):
            return Recurrence(triton.next_power_of_2(op.depth) * (opcode == Opcode.SCAN))
        if opcode in (Opcode.ARGMAX, Opcode.ALL_REDUCE):  # The host runs the second.
            return None
        if not hasattr(elementwise, name := opcode.name.lower()) and not hasattr(rowwise, name):
            raise UnsupportedOpError(f"the Triton kernel has no function for {opcode.name}")
        return RowOp(name, hasattr(elementwise, name))

    def _splits(self, lowered: LoweredGraph | Plan, op: Instruction) -> tuple[int, int]:
        """Returns the number of a matrix's splits, and the inputs of each."""
        weight, is_split = _matrix(lowered, op), (op.opcode, op.gate) == (Opcode.LINEAR, ABSENT)
        size = passes.split_columns(weight, self._tasks if is_split else 1)
        return ceil_div(weight.shape[1], size), size

    def _record(self, plan: Plan, op: Instruction) -> list[int]:
        _, kinds, tables = self._lowering(plan.rows)
        kind, record = kinds[op], []
        buffers = op.output, op.input, op.second, op.angles, op.routes, op.queries, op.keys
        for index in (*buffers, op.strengths):
            offset, stride, width, *_ = (0, 0, 0) if index == ABSENT else plan.buffers[index]
            record += [offset // 4, stride // 4, width]
        for index in (op.weight, op.gate, op.bias, op.norm_weight, op.table):
            record.append(
                -weights.ALIGNMENT if index == ABSENT else self._offsets[plan.operands[index]]
            )
        own = plan.buffers[next(each for each in (op.output, op.input, op.keys) if each != ABSENT)]
        record += [op.opcode, tables[type(kind)].index(kind) if kind else ABSENT]
        record += [own.selected, own.encoding != Encoding.ROWS, op.activation]
        record += [*self._sizes(plan, op), op.first, op.state]
        record += struct.unpack("2i", struct.pack("2f", op.scalar, op.epsilon))
        cache, matrix = [0] * 3, [0] * 5
        if op.cache != ABSENT:
            place = self.placement.records[plan.caches[op.cache]]
            cache = [place.offset, place.group, place.pages * self._config.page_size]
        if isinstance(kind, Kind):
            weight = _matrix(plan, op)
            panel = weights.panel_size(self._config.formats[weight], weight.shape[1])
            matrix = [*weight.shape, panel, *self._splits(plan, op)]
        return record + cache + matrix

    def _sizes(self, plan: Plan, op: Instruction) -> tuple[int, int]:
        """Returns a record's SIZE and DEPTH, which are mostly the instruction's own."""
        if op.cache != ABSENT:
            return plan.caches[op.cache].window, 0
        if op.opcode == Opcode.NORM:  # the size of a group, and that of the weight
            weight = plan.operands[op.weight]
            length = weight.shape[0] if isinstance(weight, Weight) else len(weight)
            return op.size or length, length
        if op.opcode == Opcode.EXPERTS:  # whether the plan has fewer choices than there are experts
            return plan.rows * plan.buffers[op.routes].width // 2 < _matrix(plan, op).experts, 0
        return (self.argmax_parts[0][1], 0) if op.opcode == Opcode.ARGMAX else (op.size, op.depth)


def _matrix(lowered: LoweredGraph | Plan, op: Instruction) -> Weight:
    weight = lowered.operands[op.weight]
    assert isinstance(weight, Weight)
    return weight
