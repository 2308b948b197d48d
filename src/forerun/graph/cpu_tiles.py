"""Cuts a plan's instructions into tasks for the CPU's threads."""

from collections.abc import Mapping
from itertools import pairwise
from math import gcd

from forerun import layout
from forerun.arithmetic import ceil_div
from forerun.graph.lowering import LoweredGraph
from forerun.graph.planner import bands_of
from forerun.graph.weights import Range, Weight
from forerun.quantization.formats import Format, panel_bytes

# Each run of weights that a task streams is long enough for the hardware's prefetcher.
STREAM_BYTES = 64 << 10
FEW_ROWS = 16  # Up to this number, attention is shared out by positions, and not by rows.
EVEN_ENOUGH = 0.93  # the share of the workers' time that attention's parts must fill


def _share_out(total: int, parts: int, unit: int = 1) -> list[Range]:
    """Returns up to `parts` nearly equal ranges that begin at multiples of `unit`."""
    units = ceil_div(total, unit)
    parts = min(parts, units)
    return list(pairwise(min(units * part // parts * unit, total) for part in range(parts + 1)))


class CpuTiler:
    """Chooses tiles that keep all workers busy, and each stream of weights long."""

    def __init__(
        self, lowered: LoweredGraph, formats: Mapping[Weight, Format], rows: int, workers: int
    ) -> None:
        self._operands, self._caches, self._formats = lowered.operands, lowered.caches, formats
        self._bands, self._workers = len(bands_of(rows)), workers
        self._buffers, self._rows = lowered.buffers, rows
        self._is_streaming = rows <= 4  # bound by memory, not by arithmetic

    def columns(self, op: layout.Instruction) -> list[Range]:
        if op.opcode == layout.Opcode.LINEAR:
            weight = self._operands[op.weight]
            assert isinstance(weight, Weight)
            channels, inputs = weight.shape
            panel = panel_bytes(self._formats[weight], inputs)
            streams = layout.STREAMS if self._is_streaming else 2
            side_by_side = streams if op.gate == layout.ABSENT else streams // 2
            groups = ceil_div(channels, side_by_side * layout.PANEL_CHANNELS)
            rounds = groups // (self._workers * max(1, STREAM_BYTES // panel))
            if not self._is_streaming:  # Small tasks even out best, but each takes time to plan.
                rounds = min(groups // self._workers, max(rounds // 4, 8 // self._bands))
            if rounds < 4:  # Too few to even out: whole groups would leave a worker idle.
                return _share_out(channels, max(rounds, 1) * self._workers, layout.PANEL_CHANNELS)
            return _share_out(
                channels, rounds * self._workers, side_by_side * layout.PANEL_CHANNELS
            )
        if op.opcode == layout.Opcode.EXPERTS:
            return self._expert_columns(op)
        if (access := layout.ACCESS_OF[op.opcode]).columns == layout.Columns.KV_HEADS:
            parts = (4 if access.reads_cache else 1) * self._workers  # Reading is the uneven part.
            return _share_out(self._caches[op.cache].heads, parts)
        if access.columns == layout.Columns.STATE_HEADS:
            parts = self._workers * (4 if op.opcode == layout.Opcode.SCAN else 1)
            return _share_out(ceil_div(self._buffers[op.output].width, op.size), parts)
        return [(0, 0)]

    def _expert_columns(self, op: layout.Instruction) -> list[Range]:
        """Cuts each expert that the rows could choose. How many they do is not known ahead."""
        weight, choices = self._operands[op.weight], self._buffers[op.routes].width // 2
        assert isinstance(weight, Weight)
        channels = self._buffers[op.output].width // choices
        chosen = min(weight.experts, self._rows * choices)
        parts = self._workers // gcd(choices, self._workers)  # One row's then share out evenly.
        if self._rows > 1:  # Experts differ in their rows, so small tasks must even that out.
            parts = max(parts, ceil_div(16 * self._workers, chosen))
        tiles = _share_out(channels, parts, layout.PANEL_CHANNELS)
        firsts = range(0, chosen * channels, channels)
        return [(first + begin, first + end) for first in firsts for begin, end in tiles]

    def rows(self, op: layout.Instruction, band_rows: int, column_tiles: int) -> int:
        if op.opcode in (layout.Opcode.LINEAR, layout.Opcode.STORE_KV):
            return band_rows
        if op.opcode == layout.Opcode.ATTEND and self._rows <= FEW_ROWS:
            return band_rows
        row_tiles = ceil_div(self._workers, column_tiles * self._bands)
        if op.opcode == layout.Opcode.ATTEND:
            # Rows of one sequence share a pass over its cache; those of different ones are uneven.
            row_tiles = ceil_div(4 * self._workers, column_tiles * self._bands)
            return max(1, min(32, band_rows // row_tiles))
        if op.opcode == layout.Opcode.CHOOSE_BLOCKS:  # Each row reads its whole context.
            return max(1, min(8, band_rows // row_tiles))
        return max(4, band_rows // row_tiles)

    def parts(self, op: layout.Instruction, column_tiles: int) -> int:
        if op.opcode != layout.Opcode.ATTEND or self._rows > FEW_ROWS:
            return 1
        # Workers claim tasks one at a time, so a wholly even share may cost more than it gains.
        for parts in range(1, layout.MAX_PARTS):
            tasks = parts * column_tiles
            if tasks >= EVEN_ENOUGH * self._workers * ceil_div(tasks, self._workers):
                return parts
        return layout.MAX_PARTS
