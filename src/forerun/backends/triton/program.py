"""Turns a model's graph into the kernel's tables and the constants that it is compiled with."""

import struct
from dataclasses import astuple, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
from numpy.typing import NDArray

from forerun.backends.caches import place_caches
from forerun.backends.step import BackendConfig
from forerun.backends.triton import records as r
from forerun.backends.triton import rowwise, weights
from forerun.backends.triton.records import Heads, Kind, RowOp, Table, Tile
from forerun.graph.fusion import fuse, inline_packing, pack_activations, select_early
from forerun.graph.graph import LOGITS, Graph
from forerun.graph.lowering import lower
from forerun.graph.op import UnsupportedOpError
from forerun.graph.ops.attention import Attend
from forerun.graph.ops.elementwise import Activate, ScaleByWeight, Slice
from forerun.graph.ops.experts import Route
from forerun.graph.ops.norm import GroupRmsNorm
from forerun.graph.ops.recurrent import Recurrent
from forerun.graph.plan import Plan
from forerun.graph.planner import build_plan, cut
from forerun.graph.weights import Range, Weight
from forerun.layout import ABSENT, ACCESS_OF, Activation, Columns, Instruction, Opcode, Task

WARPS = 4  # for every tile, so that sums across threads are grouped alike
# With few rows, narrow tiles give every multiprocessor a stream of weights. AMD's blocks have
# 64 KiB of shared memory, and prefetch through registers.
NARROW, WIDE = Tile(16, 32, 4), Tile(64, weights.WIDEST_TILE, 2)
ROWS_OF_A_TASK: dict[int, int] = {Opcode.EMBED: 16, Opcode.STORE_KV: 8}


class Tables(NamedTuple):
    tasks: NDArray[np.int32]
    waits: NDArray[np.int32]
    records: NDArray[np.int64]


class _Tiler(NamedTuple):
    program: "Program"
    tile: Tile

    def parts(self, op: Instruction, column_tiles: int) -> int:
        return 1

    def columns(self, op: Instruction) -> list[Range]:
        lowered, columns = self.program.lowered, ACCESS_OF[op.opcode].columns
        if columns == Columns.CHANNELS:
            return cut(0, lowered.buffers[op.output].width, self.tile.channels)
        if columns == Columns.KV_HEADS:
            return cut(0, lowered.caches[op.cache].heads, 1)
        return self.program.argmax_parts if columns == Columns.TOKENS else [(0, 0)]

    def rows(self, op: Instruction, band_rows: int, column_tiles: int) -> int:
        if op.opcode == Opcode.LINEAR:
            return self.tile.rows
        # Each claim costs an atomic operation, even for rows that the step does not have.
        return ROWS_OF_A_TASK.get(op.opcode, max(1, band_rows * column_tiles // 256))


@cache
def for_kernel(value: Any) -> Any:
    """Returns one of `Program.constants` with each number as a constant, which a shape must be."""
    if isinstance(value, Table):  # Triton 3.6 does not take an item for a constant by itself.
        items = tuple(r.constant(for_kernel(each)) for each in value.items)
        return Table(items, r.constant(value.size))
    if isinstance(value, RowOp):
        function = getattr(rowwise, value.run)
        return RowOp(function, getattr(function, "cache_key", ""))  # The interpreter has no cache.
    if isinstance(value, Kind | Tile | Heads):
        return type(value)(*map(r.constant, astuple(value)))
    return value


def lacking(graph: Graph) -> str:
    """Returns the part of a model that the kernel cannot run, or "" if there is none."""
    if graph.is_encoder:
        return "an encoder"
    for op in graph.ops:
        if isinstance(op, Route):
            return "a mixture of experts"
        if isinstance(op, Attend) and op.sinks:
            return "attention with sinks"
        if isinstance(op, Attend) and op.cache.is_int8:
            return "a KV cache in int8"
        if isinstance(op, Recurrent):
            return "recurrent layers"
        if isinstance(op, Activate) and op.activation > Activation.SIGMOID:
            return f"the activation {op.activation.name}"
        if isinstance(op, Slice | ScaleByWeight | GroupRmsNorm):
            return f"the op {type(op).__name__}"
    return ""


class Program:
    """Holds a graph lowered for the GPU, and makes the plan and tables for any number of rows."""

    def __init__(self, config: BackendConfig, is_amd: bool) -> None:
        self._config, self._is_amd = config, is_amd
        if missing := lacking(config.graph):
            raise UnsupportedOpError(f"the Triton kernel cannot run {missing}")
        packed = pack_activations(select_early(config.graph), config.formats)
        self.lowered = lower(inline_packing(fuse(packed, config.formats)))
        self.placement = place_caches(config)
        self._offsets = weights.place(self.lowered.operands, config)
        self._kinds = list(map(self._kind, self.lowered.instructions))
        self._tables = {
            table: [each for each in dict.fromkeys(self._kinds) if isinstance(each, table)]
            for table in (Kind, Heads, RowOp)
        }
        vocabulary = logits.width if (logits := config.graph.outputs.get(LOGITS)) else 0
        self.argmax_parts = cut(0, vocabulary, max(1024, triton.cdiv(vocabulary, int(r.PARTS))))

    def tile(self, rows: int) -> Tile:
        tile = NARROW if rows <= NARROW.rows else WIDE
        storages = {kind.storage for kind in self._kinds if isinstance(kind, Kind)}
        is_large = bool(storages & {int(r.FLOAT32), int(r.FLOAT16)})
        return replace(tile, stages=1 if self._is_amd else tile.stages - is_large)

    def constants(self, rows: int, is_timed: bool = False) -> dict[str, Any]:
        kinds, heads, row_ops = (Table(tuple(each), len(each)) for each in self._tables.values())
        shapes = {"KINDS": kinds, "TILE": self.tile(rows), "HEADS": heads, "ROW_OPS": row_ops}
        return shapes | {"IS_TIMED": is_timed, "IS_AMD": self._is_amd}

    def plan(self, rows: int) -> Plan:
        return build_plan(self.lowered, rows, _Tiler(self, self.tile(rows)))

    def tables(self, plan: Plan) -> Tables:
        unawaited = sorted(set(range(len(plan.event_sizes))) - set(plan.waits))
        closing = Task(0, 0, 0, 0, 0, 0, len(plan.waits), len(plan.waits) + len(unawaited))
        return Tables(
            np.array([task[: int(r.TASK)] for task in (*plan.tasks, closing)], np.int32),
            np.array([(each, plan.event_sizes[each]) for each in plan.waits + unawaited], np.int32),
            np.array([self._record(plan, index) for index in range(len(self._kinds))], np.int64),
        )

    def _kind(self, op: Instruction) -> Kind | Heads | RowOp | None:
        """Returns what the kernel must be compiled for to run an instruction, if anything."""
        opcode = list(Opcode)[op.opcode]
        if opcode in (Opcode.EMBED, Opcode.LINEAR):
            return self._matrix_kind(op)
        if opcode in (Opcode.STORE_KV, Opcode.ATTEND):
            return self._heads(op)
        if opcode in (Opcode.ARGMAX, Opcode.ALL_REDUCE):  # The host runs the second.
            return None
        if not hasattr(rowwise, opcode.name.lower()):
            raise UnsupportedOpError(f"the Triton kernel has no function for {opcode.name}")
        return RowOp(opcode.name.lower())

    def _matrix_kind(self, op: Instruction) -> Kind:
        weight = self.lowered.operands[op.weight]
        assert isinstance(weight, Weight)
        return replace(
            weights.kind_of(self._config.formats[weight], weight.shape[1]),
            is_table=op.opcode == Opcode.EMBED,
            is_normed=op.norm_weight != ABSENT,
            is_gated=op.gate != ABSENT,
        )

    def _heads(self, op: Instruction) -> Heads:
        """Returns the heads' shape. A store takes a reader's of its cache, to add no branch."""
        count, size = self.lowered.caches[op.cache].heads, self.lowered.caches[op.cache].head_dim
        if op.opcode == Opcode.STORE_KV:
            readers = (each for each in self.lowered.instructions if each.opcode == Opcode.ATTEND)
            op = next(each for each in readers if each.cache == op.cache)
        group = self.lowered.buffers[op.output].width // (count * size)
        padded_size, padded_group = (max(16, triton.next_power_of_2(n)) for n in (size, group))
        chunk = min(64, 8192 // padded_size)
        return Heads(count, size, group, self._config.page_size, padded_size, padded_group, chunk)

    def _record(self, plan: Plan, number: int) -> list[int]:
        op, kind, record = plan.instructions[number], self._kinds[number], []
        for index in (op.output, op.input, op.second, op.angles):
            offset, stride, width, *_ = (0, 0, 0) if index == ABSENT else plan.buffers[index]
            record += [offset // 4, stride // 4, width]
        size, cache = op.size, [0, 0, 0]
        if op.cache != ABSENT:
            place = self.placement.records[plan.caches[op.cache]]
            size, cache = place.window, [place.offset, place.group, place.pages]
            cache[2] *= self._config.page_size
        elif op.opcode == Opcode.NORM:
            norm_weight = plan.operands[op.weight]
            size = norm_weight.shape[0] if isinstance(norm_weight, Weight) else len(norm_weight)
        elif op.opcode == Opcode.ARGMAX:
            size = self.argmax_parts[0][1]
        is_selected = plan.buffers[op.input if op.output == ABSENT else op.output].selected
        record += [op.opcode, self._tables[type(kind)].index(kind) if kind else ABSENT, is_selected]
        for index in (op.weight, op.gate, op.bias, op.norm_weight):
            record.append(-weights.ALIGNMENT if index == ABSENT else self._offsets[index])
        record += [op.activation, size, *cache]
        return [*record, *struct.unpack("2i", struct.pack("2f", op.scalar, op.epsilon))]
