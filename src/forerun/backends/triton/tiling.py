"""Chooses the GPU kernel's tiles and pipelines, and cuts a plan's instructions into tasks."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton

from forerun.arithmetic import ceil_div
from forerun.backends.triton import records as r
from forerun.backends.triton.common import IS_INTERPRETED
from forerun.backends.triton.records import Heads, Kind, Recurrence, RowOp, Tile
from forerun.graph.caches import KvCache
from forerun.graph.lowering import LoweredGraph
from forerun.graph.ops.experts import padded
from forerun.graph.planner import cut
from forerun.graph.weights import Range, Weight
from forerun.layout import ACCESS_OF, Columns, Instruction, Opcode

SMALL_ROWS, LARGE_ROWS = 16, 128
AnyKind = Kind | Heads | Recurrence | RowOp | None


@dataclass
class Tuning:
    """Holds the settings that a benchmark may sweep. The first two change the order of sums."""

    # One row's op should have this number: two for each of an H100's multiprocessors.
    tasks: int = 8 if IS_INTERPRETED else 264
    segment: int = 512  # positions
    most_stages: int = 6
    blocks: int = 2  # of the small tile on a multiprocessor. One loads while the other waits.


TUNING = Tuning()


def tile_for(rows: int, is_amd: bool) -> Tile:
    return (
        Tile(SMALL_ROWS, 4, False, is_amd)
        if rows <= SMALL_ROWS
        else Tile(LARGE_ROWS, 8, True, is_amd)
    )


def _stages(stage_bytes: int, tile: Tile, shared_bytes: int) -> int:
    """Returns how many loads can be under way. AMD's blocks have 64 KiB, and use registers."""
    room = shared_bytes // (1 if tile.is_large else TUNING.blocks)
    return 1 if tile.is_amd else max(1, min(TUNING.most_stages, room // stage_bytes))


def with_tile(kind: Kind, tile: Tile, shared_bytes: int) -> Kind:
    """Returns the kind with its channels and its pipeline."""
    if kind.is_table:
        return kind
    panels = 2 if tile.is_large and kind.storage == int(r.BFLOAT16) else 1
    is_narrow = tile.is_large and kind.storage >= int(r.BFLOAT16)
    size = panels * (1 + kind.is_gated) * kind.step_bytes
    size += tile.rows * kind.step * (2 if is_narrow else 4)
    spare = 2 * size * (kind.storage < int(r.BFLOAT16))  # for operands that are converted
    stages = _stages(size, tile, shared_bytes - spare)
    return replace(kind, channels=panels * int(r.PANEL), stages=stages)


def heads_of(cache: KvCache, group: int, page_size: int, tile: Tile, shared_bytes: int) -> Heads:
    size = max(16, triton.next_power_of_2(cache.head_dim))
    queries = max(min(64, 8192 // size) if tile.is_large else 16, triton.next_power_of_2(group))
    stages = min(3, _stages(4 * int(r.CHUNK) * size, tile, shared_bytes))
    return Heads(
        cache.heads, cache.head_dim, group, page_size, size, queries, TUNING.segment, stages
    )


class GpuTiler(NamedTuple):
    """Gives a step of few rows enough tasks for every multiprocessor, and one of many few idle."""

    lowered: LoweredGraph
    kinds: dict[Instruction, AnyKind]
    splits: dict[Instruction, int]
    argmax_parts: list[Range]
    plan_rows: int

    def columns(self, op: Instruction) -> list[Range]:
        kind, columns = self.kinds[op], ACCESS_OF[op.opcode].columns
        if isinstance(kind, Kind) and not kind.is_table:
            weight = self.lowered.operands[op.weight]
            assert isinstance(weight, Weight)
            if not kind.is_routed:
                return cut(0, weight.shape[0], kind.channels)
            width, choices = padded(weight.shape[0]), self.lowered.buffers[op.routes].width // 2
            slots = range(min(weight.experts, self.plan_rows * choices))
            return [each for i in slots for each in cut(i * width, (i + 1) * width, kind.channels)]
        if columns == Columns.KV_HEADS:
            return cut(0, self.lowered.caches[op.cache].heads, 1)
        if columns == Columns.STATE_HEADS:
            return cut(0, ceil_div(self.lowered.buffers[op.output].width, op.size), 1)
        return self.argmax_parts if columns == Columns.TOKENS else [(0, 0)]

    def rows(self, op: Instruction, band_rows: int, column_tiles: int) -> int:
        kind, is_large = self.kinds[op], self.plan_rows > SMALL_ROWS
        if op.opcode == Opcode.ATTEND and isinstance(kind, Heads):
            return kind.queries // kind.group if is_large else 1
        own: dict[int, int] = {Opcode.LINEAR: LARGE_ROWS, Opcode.EMBED: 16, Opcode.STORE_KV: 8}
        # Each claim costs an atomic operation, even for rows that the step does not have.
        return own.get(op.opcode, max(1, self.plan_rows * column_tiles // (2 * TUNING.tasks)))

    def parts(self, op: Instruction, column_tiles: int) -> int:
        if op.opcode == Opcode.LINEAR and self.plan_rows <= LARGE_ROWS:
            return self.splits[op]
        if op.opcode == Opcode.SCAN:
            return ceil_div(op.size, int(r.STRIP))
        if op.opcode != Opcode.ATTEND:
            return 1
        rows = self.rows(op, 0, column_tiles)
        parts = max(1, 2 * TUNING.tasks * rows // (column_tiles * self.plan_rows))
        return min(parts, rows) if self.plan_rows > SMALL_ROWS else max(1, parts // 2)
