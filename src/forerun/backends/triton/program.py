"""From a model's graph to the kernel's tables, and the constants that it is compiled with."""

import struct
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import triton
from numpy.typing import NDArray

from forerun.backends.step import Setup
from forerun.backends.triton import records as r
from forerun.backends.triton import weights
from forerun.backends.triton.records import Heads, Kind, Tile
from forerun.graph.fusion import fuse, select_early, stage_products, unstage
from forerun.graph.lowering import lower
from forerun.graph.ops import Attention, Weight
from forerun.graph.plan import Plan
from forerun.graph.planner import Range, build_plan, cut
from forerun.layout import ABSENT, Instruction, Opcode, Task

WARPS = 4  # for every tile, so that sums across threads are grouped alike
# With few rows, narrow tiles give every multiprocessor a stream of weights. AMD's blocks have
# 64 KiB of shared memory, and prefetch through registers.
NARROW, WIDE = Tile(16, 32, 4), Tile(64, weights.WIDEST_TILE, 2)
ROWS_OF_A_TASK = {Opcode.EMBED: 16, Opcode.STORE_KV: 8}


class Tables(NamedTuple):
    tasks: NDArray[np.int32]
    waits: NDArray[np.int32]
    records: NDArray[np.int64]


class _Tiler(NamedTuple):
    program: "Program"
    tile: Tile

    def columns(self, op: Instruction) -> list[Range]:
        if op.opcode == Opcode.LINEAR:
            return cut(0, self.program.listing.buffers[op.output].width, self.tile.channels)
        if op.opcode in (Opcode.STORE_KV, Opcode.ATTEND):
            return cut(0, self.program.heads.number, 1)
        return self.program.argmax_parts if op.opcode == Opcode.ARGMAX else [(0, 0)]

    def rows(self, op: Instruction, band_rows: int, column_tiles: int) -> int:
        if op.opcode == Opcode.LINEAR:
            return self.tile.rows
        # Each claim costs an atomic operation, even for rows that the step does not have.
        return ROWS_OF_A_TASK.get(Opcode(op.opcode), max(1, band_rows * column_tiles // 256))


class Program:
    def __init__(self, setup: Setup, is_amd: bool) -> None:
        self._setup, self._is_amd, graph = setup, is_amd, setup.graph
        staged = stage_products(select_early(graph), setup.formats)
        self.listing = lower(unstage(fuse(staged, setup.formats)))
        self._offsets = weights.place(self.listing.operands, setup)
        kinds = map(self._kind, self.listing.instructions)
        self._kinds = tuple(dict.fromkeys(filter(None, kinds)))
        _, count, size = graph.cache
        query_width = next((op.width for op in graph.ops if isinstance(op, Attention)), size)
        group = max(1, query_width // (count * size))
        padded_size, padded_group = (max(16, triton.next_power_of_2(n)) for n in (size, group))
        chunk = min(64, 8192 // padded_size)
        self.heads = Heads(count, size, group, setup.page_size, padded_size, padded_group, chunk)
        part = max(1024, triton.cdiv(graph.logits.width, int(r.PARTS)))
        self.argmax_parts = cut(0, graph.logits.width, part) if graph.picks_tokens else []

    def tile(self, rows: int) -> Tile:
        tile = NARROW if rows <= NARROW.rows else WIDE
        is_large = any(kind.storage in (int(r.FLOAT32), int(r.FLOAT16)) for kind in self._kinds)
        return replace(tile, stages=1 if self._is_amd else tile.stages - is_large)

    def constants(self, rows: int, is_timed: bool = False) -> dict[str, Any]:
        shapes = {
            "KINDS": r.Kinds(self._kinds, len(self._kinds)),
            "TILE": self.tile(rows),
            "HEADS": self.heads,
        }
        return shapes | {"IS_TIMED": is_timed, "IS_AMD": self._is_amd}

    def plan(self, rows: int) -> Plan:
        return build_plan(
            self.listing, self._setup.graph.cache, rows, _Tiler(self, self.tile(rows))
        )

    def tables(self, plan: Plan) -> Tables:
        unawaited = sorted(set(range(len(plan.event_sizes))) - set(plan.waits))
        closing = Task(0, 0, 0, 0, 0, 0, len(plan.waits), len(plan.waits) + len(unawaited))
        return Tables(
            np.array([*plan.tasks, closing], np.int32),
            np.array([(each, plan.event_sizes[each]) for each in plan.waits + unawaited], np.int32),
            np.array([self._record(plan, op) for op in plan.instructions], np.int64),
        )

    def _kind(self, op: Instruction) -> Kind | None:
        if op.opcode not in (Opcode.EMBED, Opcode.LINEAR):
            return None
        weight = self.listing.operands[op.weight]
        assert isinstance(weight, Weight)
        return replace(
            weights.kind_of(self._setup.formats[weight], weight.shape[1]),
            is_table=op.opcode == Opcode.EMBED,
            is_normed=op.gains != ABSENT,
            is_gated=op.gate != ABSENT,
        )

    def _record(self, plan: Plan, op: Instruction) -> list[int]:
        assert op.opcode not in (Opcode.STAGE, Opcode.ROPE), "fusion leaves none of these"
        record = []
        for index in (op.output, op.input, op.second, op.angles):
            offset, stride, width, *_ = (0, 0, 0) if index == ABSENT else plan.buffers[index]
            record += [offset // 4, stride // 4, width]
        size, kind = op.window, self._kind(op)
        if op.opcode == Opcode.NORM:
            gains = plan.operands[op.weight]
            size = gains.shape[0] if isinstance(gains, Weight) else len(gains)
        elif op.opcode == Opcode.ARGMAX:
            size = self.argmax_parts[0][1]
        is_selected = plan.buffers[op.input if op.output == ABSENT else op.output].selected
        record += [op.opcode, self._kinds.index(kind) if kind else ABSENT, is_selected]
        for index in (op.weight, op.gate, op.bias, op.gains):
            record.append(-weights.ALIGNMENT if index == ABSENT else self._offsets[index])
        record += [op.activation, op.layer, size]
        return [*record, *struct.unpack("2i", struct.pack("2f", op.scalar, op.epsilon))]
