"""Defines the tasks that take one head of a recurrent layer through a step's spans.

They follow `StateUse`, token by token. In a slot, a head has its state and then a log, which holds
the inputs of the tokens that may yet be rejected. A later step replays those that came true.
"""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import (
    activated,
    field,
    is_last_to_arrive,
    load_vector,
    number,
    pair_sum,
    row_of,
    vector_at,
)

ENTRY_HEADER = r.constant(16)  # of a scan's log: the token's step and strength, then its value


@triton.jit
def _in_slot(states: tl.tensor, step: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return states + slot.to(tl.int64) * tl.load(step + r.SLOT_FLOATS)


@triton.jit
def _inputs_at(
    record: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    states: tl.tensor,
    span: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    """Returns a convolution's [position, channel] inputs. Its log goes on where its state ends."""
    start, places = tl.load(span + r.START), positions[:, None]
    rows = row_of(scratch, record + r.INPUT, tl.load(span + r.SPAN_ROW) + places - start)
    is_new = (places >= start) & (places < tl.load(span + r.END))
    x = tl.load(rows + channels, is_new & (channels < field(record, r.INPUT + r.WIDTH)), 0.0)
    source = tl.load(span + r.SOURCE)
    kept = places - tl.load(span + r.SOURCE_POSITION) + field(record, r.DEPTH) - 1
    is_kept = (kept >= 0) & (places < tl.where(source >= 0, start, -r.ENDED))
    earlier = _in_slot(states, step, source) + kept * r.CONVOLVED + channels % r.CONVOLVED
    return tl.where(is_new, x, tl.load(earlier, is_kept, 0.0))


@triton.jit
def convolve(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    states: tl.tensor,
    span: tl.tensor,
    head: tl.tensor,
) -> None:
    taps, width = field(record, r.DEPTH), field(record, r.INPUT + r.WIDTH)
    lanes = tl.arange(0, r.CONVOLVED)[None, :]
    channels, start, end = (
        head * r.CONVOLVED + lanes,
        tl.load(span + r.START),
        tl.load(span + r.END),
    )
    states += tl.load(record + r.STATE) + head * (taps - 1 + r.MAX_LOGGED) * r.CONVOLVED
    first = start
    while first < end:
        positions, tap = first + tl.arange(0, 16), 0
        sums = tl.zeros((16, r.CONVOLVED), tl.float32)
        sums += load_vector(weights, record + r.BIAS, channels, width, 0.0)
        while tap < taps:
            x = _inputs_at(
                record, scratch, step, states, span, positions + tap + 1 - taps, channels
            )
            sums += x * load_vector(
                weights, record + r.WEIGHT, channels * taps + tap, width * taps, 0.0
            )
            tap += 1
        if field(record, r.ACTIVATION) >= 0:
            sums = activated(sums, field(record, r.ACTIVATION))
        rows = (tl.load(span + r.SPAN_ROW) + positions - start)[:, None]
        is_output = (positions < end)[:, None] & (channels < width)
        tl.store(row_of(scratch, record + r.OUTPUT, rows) + channels, sums, is_output)
        first += 16

    # The snapshots, and at last the target with its log, which may lie where all that was read.
    index, count, kept = 0, tl.load(span + r.NUM_SNAPSHOTS), tl.arange(0, 32)
    while index <= count:
        snapshot, is_target = step + tl.load(span + r.SNAPSHOTS) + 2 * index, index == count
        position = tl.where(
            is_target, tl.load(span + r.TARGET_POSITION), tl.load(snapshot, ~is_target, 0)
        )
        slot = tl.where(is_target, tl.load(span + r.TARGET), tl.load(snapshot + 1, ~is_target, 0))
        positions = position + 1 - taps + kept
        x = _inputs_at(record, scratch, step, states, span, positions, channels)
        tl.debug_barrier()
        places = _in_slot(states, step, slot) + kept[:, None] * r.CONVOLVED + lanes
        tl.store(places, x, (positions < tl.where(is_target, end, position))[:, None])
        index += 1


@triton.jit
def _token(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the places of a row's step, strength, value and key, for one head."""
    column = tl.load(vector_at(weights, tl.load(record + r.TABLE)) + head).to(tl.int32)
    steps = row_of(scratch, record + r.SECOND, row) + head
    has_strength = field(record, r.STRENGTHS + r.WIDTH) > 0
    strengths = tl.where(has_strength, row_of(scratch, record + r.STRENGTHS, row) + head, steps)
    values = row_of(scratch, record + r.INPUT, row) + head * field(record, r.SIZE)
    return steps, strengths, values, row_of(scratch, record + r.KEYS, row) + column


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    power = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(power < 1e-3, power - power * power / 2, tl.log(1 + power))


@triton.jit
def _advance(
    record: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    token: tl.tuple,
    queries: tl.tensor,
    head: tl.tensor,
    features: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Takes [value feature, key feature] of a state one token further, as `Scan` defines it."""
    depth, lanes = field(record, r.DEPTH), tl.arange(0, state.shape[1])[None, :]
    key, query = (
        tl.load(token[3] + lanes, lanes < depth, 0.0),
        tl.load(queries + lanes, lanes < depth, 0.0),
    )
    value = tl.load(token[2] + features, features < field(record, r.SIZE), 0.0)
    size = _softplus(
        tl.load(token[0]) + tl.load(vector_at(weights, tl.load(record + r.BIAS)) + head)
    )
    size = tl.minimum(tl.maximum(size, number(record, r.EPSILON)), number(record, r.SCALAR))
    state *= tl.exp(size * tl.load(vector_at(weights, tl.load(record + r.WEIGHT)) + head))
    if field(record, r.STRENGTHS + r.WIDTH) > 0:
        key *= tl.rsqrt(pair_sum(key * key) + 1e-6)[:, None]
        query *= tl.rsqrt((pair_sum(query * query) + 1e-6) * depth)[:, None]
        update = (value - pair_sum(state * key)) / (1 + tl.exp(-tl.load(token[1])))
        direct = tl.zeros_like(value)
    else:
        update = value * size
        direct = value * tl.load(vector_at(weights, tl.load(record + r.GATE)) + head)
    state += update[:, None] * key
    return state, pair_sum(state * query) + direct


@triton.jit
def scan(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    states: tl.tensor,
    span: tl.tensor,
    head: tl.tensor,
    strip: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    """Runs one strip of a head's value features over a span, with their state in registers."""
    size, depth = field(record, r.SIZE), field(record, r.DEPTH)
    features, lanes = strip * r.STRIP + tl.arange(0, r.STRIP), tl.arange(0, DEPTH)[None, :]
    states, log, entry_floats = _head_of(record, states, head)
    places, is_state = (
        features[:, None] * depth + lanes,
        (features < size)[:, None] & (lanes < depth),
    )
    source, target = tl.load(span + r.SOURCE), _in_slot(states, step, tl.load(span + r.TARGET))
    is_stored = is_state & (lanes < tl.where(source >= 0, depth, 0))
    state = tl.load(_in_slot(states, step, source) + places, is_stored, 0.0)
    tl.debug_barrier()
    first, start = tl.load(span + r.SOURCE_POSITION), tl.load(span + r.START)
    snapshot = step + tl.load(span + r.SNAPSHOTS)
    position, snapshots_left = first, tl.load(span + r.NUM_SNAPSHOTS)
    while position <= tl.load(span + r.END):
        if position == tl.load(span + r.TARGET_POSITION):
            tl.store(target + places, state, is_state)
        if position == tl.load(snapshot, snapshots_left > 0, -1):
            tl.store(_in_slot(states, step, tl.load(snapshot + 1)) + places, state, is_state)
            snapshot, snapshots_left = snapshot + 2, snapshots_left - 1
        if position < tl.load(span + r.END):
            row = tl.load(span + r.SPAN_ROW) + tl.maximum(position - start, 0)
            token = _token(record, weights, scratch, row, head)
            column = tl.load(vector_at(weights, tl.load(record + r.TABLE)) + head).to(tl.int32)
            queries = row_of(scratch, record + r.QUERIES, row) + column
            if position < start:
                token = _entry(record, target + log + (position - first) * entry_floats)
            state, result = _advance(record, weights, state, token, queries, head, features)
            outputs = row_of(scratch, record + r.OUTPUT, row) + head * size + features
            tl.store(outputs, result, features < tl.where(position >= start, size, 0))
        position += 1


@triton.jit
def _head_of(
    record: tl.tensor, states: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a scan's head in the first slot, its log's offset in that, and an entry's size."""
    size, depth = field(record, r.SIZE), field(record, r.DEPTH)
    log, entry_floats = size * depth, ENTRY_HEADER + size + depth
    offset = tl.load(record + r.STATE) + head * (log + r.MAX_LOGGED * entry_floats)
    return states + offset, log, entry_floats


@triton.jit
def _entry(
    record: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the places in an entry of the log, as `_token` does for a row."""
    return start, start + 1, start + ENTRY_HEADER, start + ENTRY_HEADER + field(record, r.SIZE)


@triton.jit
def _log(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    states: tl.tensor,
    span: tl.tensor,
    head: tl.tensor,
) -> None:
    """Logs the span's tokens that a scan's stored state has not seen."""
    states, log, entry_floats = _head_of(record, states, head)
    entries = _in_slot(states, step, tl.load(span + r.TARGET)) + log
    committed, start = tl.load(span + r.TARGET_POSITION), tl.load(span + r.START)
    position, lanes = tl.maximum(committed, start), tl.arange(0, 256)
    sizes = 1, 1, field(record, r.SIZE), field(record, r.DEPTH)
    while position < tl.load(span + r.END):
        token = _token(
            record, weights, scratch, tl.load(span + r.SPAN_ROW) + position - start, head
        )
        entry = _entry(record, entries + (position - committed) * entry_floats)
        for index in tl.static_range(4):
            is_there = lanes < sizes[index]
            tl.store(entry[index] + lanes, tl.load(token[index] + lanes, is_there, 0.0), is_there)
        position += 1


@triton.jit
def run(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    states: tl.tensor,
    head: tl.tensor,
    share: tl.tuple,
    KIND: tl.constexpr,
) -> None:
    """Runs CONVOLVE or SCAN. A scan's strips all read the log, so the last one rewrites it."""
    spans, count, index = step + tl.load(step + r.SPANS), tl.load(step + r.NUM_SPANS), 0
    while index < count:
        span = spans + index * r.SPAN
        if KIND.padded_depth:
            scan(record, weights, scratch, step, states, span, head, share[0], KIND.padded_depth)
        else:
            convolve(record, weights, scratch, step, states, span, head)
        index += 1
    if KIND.padded_depth:
        index = tl.where(is_last_to_arrive(share[2], share[1]), 0, count)
        while index < count:
            _log(record, weights, scratch, step, states, spans + index * r.SPAN, head)
            index += 1
