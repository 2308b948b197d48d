"""Cuts instructions into tasks, and derives the events that order them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Protocol

from forerun.graph.lowering import LoweredGraph
from forerun.graph.plan import Plan, sources_of
from forerun.graph.weights import Range
from forerun.layout import ABSENT, ACCESS_OF, Instruction, Task

# The tasks of one instruction on one band of rows share an event. Bands meet only in attention,
# so a worker can go on to the next instruction while others finish a later band.
BAND_ROWS = 64
MOST_BANDS = 32  # Each band of attention waits for all, so a larger plan has larger bands.

# It is ("scratch", a buffer's offset, band), ("cache", its index, band), or one of the two things
# that instructions take turns with: ("ranks", 0, 0) and attention's ("partials", 0, 0).
Region = tuple[str, int, int]


def row_bucket(rows: int) -> int:
    """Returns the size of the plan that runs `rows` rows. Unused rows cost almost nothing."""
    bucket = 1
    while bucket < rows:
        bucket *= 4 if bucket < BAND_ROWS else 2
    return bucket


def bands_of(rows: int, least: int = BAND_ROWS) -> list[Range]:
    return cut(0, rows, max(least, rows // MOST_BANDS))


def uses_partials(op: Instruction, parts: int, plan_rows: int) -> bool:
    """Says whether a tile's parts leave each other sums in attention's one place for those.

    In a larger plan than one band, parts take different rows, and share nothing.
    """
    return parts > 1 and ACCESS_OF[op.opcode].reads_cache and plan_rows <= BAND_ROWS


class Tiler(Protocol):
    """Chooses the tiles of a backend. No choice changes the order of a sum."""

    def columns(self, op: Instruction) -> list[Range]: ...

    def rows(self, op: Instruction, band_rows: int, column_tiles: int) -> int: ...

    def parts(self, op: Instruction, column_tiles: int) -> int:
        """Returns how many tasks share each tile."""


def build_plan(lowered: LoweredGraph, rows: int, tiler: Tiler, band_rows: int = BAND_ROWS) -> Plan:
    bands = bands_of(rows, band_rows)
    order, every_band = _Order(), list(range(len(bands)))
    tasks: list[Task] = []
    waits: list[int] = []
    event_sizes: list[int] = []
    for index, op in enumerate(lowered.instructions):
        columns = tiler.columns(op)
        parts = tiler.parts(op, len(columns))
        access, row_tiles = ACCESS_OF[op.opcode], []  # (rows, event, its waits)
        for own in [every_band] if access.takes_all_rows else [[band] for band in every_band]:
            event, wait_begin = len(event_sizes), len(waits)
            reads, writes = _regions(lowered, op, own, every_band)
            writes += [("partials", 0, 0)] * uses_partials(op, parts, rows)
            waits += order.add(event, reads, writes)
            begin, end = bands[own[0]][0], bands[own[-1]][1]
            # Ranks may differ in their workers, so those do not decide how a collective is cut.
            is_whole = access.takes_all_rows or access.is_collective
            size = end - begin if is_whole else tiler.rows(op, end - begin, len(columns))
            tiles = cut(begin, end, size)
            row_tiles += [(tile, event, (wait_begin, len(waits))) for tile in tiles]
            event_sizes.append(len(tiles) * len(columns) * parts)
        # Columns outermost: neighbouring tasks read the same weights, or the same KV head.
        tasks += [
            Task(index, *tile, *column_tile, event, *wait_range, part, parts)
            for column_tile in columns
            for tile, event, wait_range in row_tiles
            for part in range(parts)
        ]
    return Plan(
        rows=rows,
        scratch_bytes=rows * lowered.row_bytes,
        caches=lowered.caches,
        operands=lowered.operands,
        buffers=[buffer._replace(offset=buffer.offset * rows) for buffer in lowered.buffers],
        instructions=lowered.instructions,
        tasks=tasks,
        waits=waits,
        event_sizes=event_sizes,
        inputs=lowered.inputs,
        outputs=lowered.outputs,
    )


def cut(begin: int, end: int, size: int) -> list[Range]:
    return [(first, min(first + size, end)) for first in range(begin, end, size)]


def _regions(
    lowered: LoweredGraph, op: Instruction, own: list[int], every_band: list[int]
) -> tuple[list[Region], list[Region]]:
    """Returns what some bands of an instruction read and write. A region is a place, which several
    buffers may share.
    """

    def scratch(buffer: int, bands: list[int]) -> list[Region]:
        return [("scratch", lowered.buffers[buffer].offset, band) for band in bands]

    access, reads = ACCESS_OF[op.opcode], []
    for buffer in sources_of(op):
        reads += scratch(buffer, every_band if access.reads_all_rows else own)
    writes = [] if op.output == ABSENT else scratch(op.output, own)
    if access.reads_cache:
        reads += [("cache", op.cache, band) for band in every_band]
    if access.writes_cache:
        writes += [("cache", op.cache, band) for band in own]
    if access.is_collective:
        writes.append(("ranks", 0, 0))
    return reads, writes


class _Order:
    """Derives the order of events from the regions that they read and write.

    A read follows the region's last write. A write follows that and every read since.
    """

    def __init__(self) -> None:
        self._writer: dict[Region, int] = {}
        self._readers: defaultdict[Region, list[int]] = defaultdict(list)
        self._ancestors: list[int] = []  # for each event, a bit for each that it follows

    def add(self, event: int, reads: list[Region], writes: list[Region]) -> Iterator[int]:
        """Yields the events to wait for, leaving out those that the others imply."""
        needed = {self._writer[region] for region in reads + writes if region in self._writer}
        for region in writes:
            needed.update(self._readers.pop(region, ()))
            self._writer[region] = event
        for region in reads:
            self._readers[region].append(event)
        ancestors = 0
        for earlier in sorted(needed, reverse=True):
            if not ancestors >> earlier & 1:
                ancestors |= self._ancestors[earlier] | 1 << earlier
                yield earlier
        self._ancestors.append(ancestors)
