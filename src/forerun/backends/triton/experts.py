"""Defines the task that multiplies some channels of one expert with the rows that chose it."""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import condition, field, row_of, whole_lines
from forerun.backends.triton.products import product


@triton.jit
def _choices_of(
    record: tl.tensor, scratch: tl.tensor, rows: tl.tensor, end: tl.tensor, expert: tl.tensor
) -> tl.tensor:
    """Returns which of each row's choices the expert is, or -1."""
    routes, found = row_of(scratch, record + r.ROUTES, rows), tl.full(rows.shape, -1, tl.int32)
    choice = 0
    while choice < field(record, r.ROUTES + r.WIDTH) // 2:
        ids = tl.load(routes + choice, rows < end, -1.0).to(tl.int32)
        found = tl.where(ids == expert, choice, found)
        choice += 1
    return found


@triton.jit
def _gathered(
    record: tl.tensor,
    scratch: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    expert: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile of the rows from `row` on that chose the expert, their choices, how many they
    are, and the row to go on from.
    """
    block: tl.constexpr = 64 if TILE.is_large else TILE.rows
    lanes, count = tl.arange(0, TILE.rows), 0
    pairs = tl.zeros((TILE.rows,), tl.int32)  # row * 1024 + choice
    while (row < end) & (count + block <= TILE.rows):
        rows = row + tl.arange(0, block)
        choices = _choices_of(record, scratch, rows, end, expert)
        is_chosen = (choices >= 0).to(tl.int32)
        places = tl.where(choices >= 0, count + tl.cumsum(is_chosen, 0) - 1, -1)
        own = tl.where(lanes[:, None] == places[None, :], (rows * 1024 + choices)[None, :], 0)
        pairs, count, row = pairs + tl.sum(own, 1), count + tl.sum(is_chosen), row + block
    return pairs // 1024, pairs % 1024, count, row


@triton.jit
def experts(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    share: tl.tuple,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A plan has tasks for each expert or, if SIZE says that it has fewer, for each row's choice.
    Then only the first row that has chosen an expert works on it, for all.
    """
    width, count = whole_lines(field(record, r.CHANNELS)), field(record, r.ROUTES + r.WIDTH) // 2
    expert, first = column // width, -1
    if field(record, r.SIZE) > 0:
        first = expert // count
        routes = row_of(scratch, record + r.ROUTES, first)
        expert = tl.load(routes + expert % count, first < end, -2.0).to(tl.int32)
    row = 0
    while condition(row < end, disable_licm=True):
        rows, choices, found, after = _gathered(record, scratch, row, end, expert, TILE)
        is_live = tl.arange(0, TILE.rows) < found
        if (found > 0) & (tl.min(tl.where(is_live, rows, end)) < first):
            after = end
        elif found > 0:
            product(
                record,
                weights,
                scratch,
                rows,
                is_live,
                choices,
                expert,
                column % width,
                share,
                KIND,
                TILE,
            )
        row = after
