"""Computes the argmax or the draw in two stages, and leads from one iteration to the next.

All threads of a block load a scalar, and one stores it. So a barrier stands between a load and a
store to the same place, either way round.
"""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import field, loop, row_field, row_of
from forerun.backends.triton.noise import gumbel

BLOCK = r.constant(1024)
LONGEST_RUN = r.constant(32)  # of one sequence's rows; engine/multi_step.py keeps within it
NONE = r.constant(1 << 30)


@triton.jit
def _logits_at(logits: tl.tensor, columns: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Loads some logits, with infinity for NaN."""
    x = tl.load(logits + columns, columns < end, -float("inf"))
    return tl.where(x == x, x, float("inf"))


@triton.jit
def _row_peak(logits: tl.tensor, width: tl.tensor) -> tl.tensor:
    best = tl.full((4 * BLOCK,), -float("inf"), tl.float32)
    for first in loop(0, width, 4 * BLOCK):
        best = tl.maximum(best, _logits_at(logits, first + tl.arange(0, 4 * BLOCK), width))
    return tl.max(best)


@triton.jit
def find_peak(
    record: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    peaks: tl.tensor,
    row: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
) -> None:
    """Stores the best score among some of a row's tokens, and the lowest token that has it.

    A score is a logit or, for a draw, just what the host's sampler would compute from that.
    """
    best, tokens = tl.full((BLOCK,), -float("inf"), tl.float64), tl.zeros((BLOCK,), tl.int32)
    logits, first = row_of(scratch, record + r.INPUT, row), begin
    source = tl.load(row_field(step, row, r.SELECTED))
    sequence = step + tl.load(row_field(step, source, r.PAGES))
    sharpness, top = (
        tl.load(sequence + r.SHARPNESS).to(tl.float32, bitcast=True),
        tl.full((), 0, tl.float32),
    )
    if sharpness > 0:
        top = _row_peak(logits, field(record, r.INPUT + r.WIDTH))
    while first < end:
        columns = first + tl.arange(0, BLOCK)
        x = _logits_at(logits, columns, end).to(tl.float64)
        if (sharpness > 0) & (tl.abs(top) < float("inf")):
            position = tl.load(row_field(step, source, r.POSITION)) + 1
            x = (x - top.to(tl.float64)) * sharpness.to(tl.float64)
            x += gumbel(sequence + r.DRAW_KEY, position, columns)
        tokens, best = tl.where(x > best, columns, tokens), tl.maximum(x, best)
        first += BLOCK
    peak, entry = tl.max(best), peaks + 2 * (row * r.PEAKS + begin // field(record, r.SIZE))
    tl.store(entry, peak)
    tl.store(entry + 1, tl.min(tl.where(best == peak, tokens, NONE)).to(tl.float64))


@triton.jit
def pick(step: tl.tensor, peaks: tl.tensor, num_parts: tl.tensor) -> None:
    parts, row, rows = tl.arange(0, r.PEAKS), 0, tl.load(step + r.NUM_SELECTED)
    while row < rows:
        entries = peaks + 2 * (row * r.PEAKS + parts)
        best = tl.load(entries, parts < num_parts, -float("inf"))
        peak, tokens = tl.max(best), tl.load(entries + 1, parts < num_parts, NONE).to(tl.int32)
        token = tl.min(tl.where(best == peak, tokens, NONE))
        tl.store(
            row_field(step, row, r.ARGMAX_ID), tl.where(tl.abs(peak) < float("inf"), token, -1)
        )
        row += 1
    tl.debug_barrier()


@triton.jit
def _accept(step: tl.tensor, sequence: tl.tensor, iteration: tl.tensor) -> tl.tensor:
    """Adds the picks to the history, for as long as the draft was right. Says whether it ended."""
    run, count = tl.arange(0, LONGEST_RUN), tl.load(sequence + r.COUNT)
    rows, length = tl.load(sequence + r.FIRST_ROW) + run, tl.load(sequence + r.LENGTH)
    picks = tl.load(row_field(step, rows, r.ARGMAX_ID), run < count, -1)
    guesses = tl.load(row_field(step, rows + 1, r.TOKEN), run + 1 < count, -2)
    ends = (picks < 0) | (length + run + 1 >= tl.load(sequence + r.LIMIT))
    stops, stop = step + tl.load(sequence + r.STOPS), 0
    while stop < tl.load(sequence + r.NUM_STOPS):
        ends |= picks == tl.load(stops + stop)
        stop += 1
    last = tl.min(tl.where(ends | (picks != guesses), run, NONE))
    log = step + tl.load(sequence + r.LOG) + 2 * iteration
    tl.debug_barrier()
    tl.store(step + tl.load(sequence + r.HISTORY) + length + run, picks, run <= last)
    tl.store(sequence + r.LENGTH, length + last + 1)
    tl.store(log, count - 1)
    tl.store(log + 1, last + 1)
    return tl.max((ends & (run == last)).to(tl.int32))


@triton.jit
def _look_up(step: tl.tensor, history: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Returns the index after the latest of the longest matches of the history's end, or 0."""
    best, follows, first = tl.load(step + r.SHORTEST), 0, 0
    while first < length - 1:
        ends = first + tl.arange(0, BLOCK)
        matches, sizes, back = ends < length - 1, tl.zeros((BLOCK,), tl.int32), 0
        while back < tl.minimum(tl.load(step + r.LONGEST), length - 1):
            earlier = tl.load(history + ends - back, matches & (ends >= back), -1)
            matches &= earlier == tl.load(history + length - 1 - back)
            sizes += matches.to(tl.int32)
            back += 1
        longest = tl.max(sizes)
        if longest >= best:
            best, follows = longest, tl.max(tl.where(sizes == longest, ends, 0)) + 1
        first += BLOCK
    return follows


@triton.jit
def _lay_out(step: tl.tensor, sequence: tl.tensor, first_row: tl.tensor) -> tl.tensor:
    """Writes the rows of its newest token and of any draft, and returns their number."""
    history, length = step + tl.load(sequence + r.HISTORY), tl.load(sequence + r.LENGTH)
    drafted = tl.minimum(tl.load(step + r.DRAFT), tl.load(sequence + r.LIMIT) - length - 1)
    follows = 0
    if drafted > 0:
        follows = _look_up(step, history, length)
    count, run = tl.where(follows > 0, drafted + 1, 1), tl.arange(0, LONGEST_RUN)
    # A match near the end is a loop, and the draft goes on round it.
    sources = tl.where(run > 0, follows + tl.maximum(run - 1, 0) % (length - follows), length - 1)
    rows, is_live = first_row + run, run < count
    tl.store(row_field(step, rows, r.TOKEN), tl.load(history + sources, is_live, 0), is_live)
    positions = tl.load(sequence + r.ORIGIN) + length - 1 + run
    tl.store(row_field(step, rows, r.POSITION), positions, is_live)
    tl.store(row_field(step, rows, r.PAGES), tl.load(sequence + r.OWN_PAGES), is_live)
    tl.store(row_field(step, rows, r.SELECTED), rows, is_live)
    tl.store(sequence + r.FIRST_ROW, first_row)
    tl.store(sequence + r.COUNT, count)
    return count


@triton.jit
def advance(step: tl.tensor, iteration: tl.tensor) -> tl.tensor:
    """Accepts each sequence's picks, lays out the next iteration, and says if this was the last.

    It is the last once a sequence ends, so that another can take its place. Each iteration adds a
    token to each sequence, so their limits bound the iterations.
    """
    count, sequences = tl.load(step + r.NUM_SEQUENCES), step + tl.load(step + r.SEQUENCES)
    has_ended, index = (count == 0).to(tl.int32), 0
    while index < count:
        has_ended |= _accept(step, sequences + index * r.SEQUENCE, iteration)
        index += 1
    tl.debug_barrier()
    if has_ended == 0:
        rows, index = 0, 0
        while index < count:
            rows += _lay_out(step, sequences + index * r.SEQUENCE, rows)
            index += 1
        tl.store(step + r.NUM_ROWS, rows)
        tl.store(step + r.NUM_SELECTED, rows)
    return has_ended
