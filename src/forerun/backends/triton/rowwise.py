"""Defines the tasks that work on one row at a time. The opcode NAME runs the function `name`."""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import (
    activated,
    field,
    inverse_rms,
    load_vector,
    number,
    pair_sum,
    row_field,
    row_of,
    to_bfloat16,
    whole_lines,
)
from forerun.layout import MAX_EXPERTS, MAX_HEAD_DIM

BLOCK, PAIRS, EXPERTS = r.constant(1024), r.constant(MAX_HEAD_DIM // 2), r.constant(MAX_EXPERTS)


@triton.jit
def each_column(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, OP: tl.constexpr
) -> None:
    """Runs one of elementwise.py's functions over a row."""
    first, width = 0, field(record, r.OUTPUT + r.WIDTH)
    while first < width:
        columns = first + tl.arange(0, BLOCK)
        x = OP.run(record, weights, scratch, row, columns)
        tl.store(row_of(scratch, record + r.OUTPUT, row) + columns, x, columns < width)
        first += BLOCK


@triton.jit
def rope_cos_sin(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    pairs, half = tl.arange(0, PAIRS), field(record, r.OUTPUT + r.WIDTH) // 2
    first = half * tl.load(step + tl.load(row_field(step, row, r.PAGES)) + r.USES_LONG_ROPE)
    frequencies = load_vector(weights, record + r.WEIGHT, first + pairs, first + half, 0.0)
    turns = tl.load(row_field(step, row, r.POSITION)).to(tl.float32) * frequencies
    outputs, amplitude = row_of(scratch, record + r.OUTPUT, row) + pairs, number(record, r.SCALAR)
    tl.store(outputs, tl.cos(turns) * amplitude, pairs < half)
    tl.store(outputs + half, tl.sin(turns) * amplitude, pairs < half)


@triton.jit
def _norm(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    row: tl.tensor,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Norms a row, a tile of groups and columns at a time."""
    inputs = row_of(scratch, record + r.INPUT, row)
    outputs = row_of(scratch, record + r.OUTPUT, row)
    size, width = field(record, r.SIZE), field(record, r.OUTPUT + r.WIDTH)
    length, begin = field(record, r.DEPTH), 0  # of the weight
    while begin < width:
        starts = begin + tl.arange(0, GROUPS)[:, None] * size
        squares = tl.zeros((GROUPS, COLUMNS), tl.float32)
        first = 0
        while first < size:
            columns = first + tl.arange(0, COLUMNS)[None, :]
            x = tl.load(inputs + starts + columns, (starts < width) & (columns < size), 0.0)
            squares = tl.fma(x, x, squares)
            first += COLUMNS
        factors = tl.rsqrt(pair_sum(squares) / size + number(record, r.SCALAR))[:, None]
        first = 0
        while first < size:
            columns = first + tl.arange(0, COLUMNS)[None, :]
            is_live, own = (starts < width) & (columns < size), starts % length + columns
            x = tl.load(inputs + starts + columns, is_live, 0.0) * factors
            x *= load_vector(weights, record + r.WEIGHT, own, length, 0.0)
            x += load_vector(weights, record + r.BIAS, own, length, 0.0)
            tl.store(outputs + starts + columns, x, is_live)
            first += COLUMNS
        begin += GROUPS * size


@triton.jit
def norm(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    if field(record, r.SIZE) <= 256:
        _norm(record, weights, scratch, row, 16, 128)
    else:
        _norm(record, weights, scratch, row, 1, 2048)


@triton.jit
def pack(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    """Stages a row for the large tile's products: normed, rounded, and padded with zeros."""
    inputs, outputs = (
        row_of(scratch, record + r.INPUT, row),
        row_of(scratch, record + r.OUTPUT, row),
    )
    width, factor, first = field(record, r.INPUT + r.WIDTH), tl.full((1,), 1, tl.float32), 0
    if tl.load(record + r.WEIGHT) >= 0:
        zero = tl.zeros((1,), tl.int32)
        factor = inverse_rms(inputs + zero, width + zero, width, number(record, r.SCALAR))
    while first < width:
        columns = first + tl.arange(0, BLOCK)
        is_there = columns < whole_lines(width)
        x = tl.load(inputs + columns, is_there, 0.0) * factor
        x *= load_vector(weights, record + r.WEIGHT, columns, whole_lines(width), 1.0)
        x = tl.where(columns < width, x, 0.0)
        if field(record, r.IS_STAGED) > 0:
            tl.store(outputs.to(tl.pointer_type(tl.bfloat16)) + columns, to_bfloat16(x), is_there)
        else:
            tl.store(outputs + columns, x, is_there)
        first += BLOCK


@triton.jit
def select(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    inputs = row_of(scratch, record + r.INPUT, tl.load(row_field(step, row, r.SELECTED)))
    first, width = 0, field(record, r.OUTPUT + r.WIDTH)
    while first < width:
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(inputs + columns, columns < width, 0.0)
        tl.store(row_of(scratch, record + r.OUTPUT, row) + columns, x, columns < width)
        first += BLOCK


@triton.jit
def route(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    """Chooses and weighs a row's experts, as `Route` defines it. NaN makes every weight NaN."""
    experts, count = field(record, r.INPUT + r.WIDTH), field(record, r.OUTPUT + r.WIDTH) // 2
    ids, is_softmax = tl.arange(0, EXPERTS), field(record, r.ACTIVATION) < 0
    scores = tl.load(row_of(scratch, record + r.INPUT, row) + ids, ids < experts, -float("inf"))
    if is_softmax:
        powers = tl.exp(scores - tl.max(scores))
    else:
        scores = activated(scores, field(record, r.ACTIVATION))
        powers = scores
    has_nan = tl.max((scores != scores).to(tl.int32)) > 0
    ranked = scores + load_vector(weights, record + r.BIAS, ids, experts, 0.0)
    ranked = tl.where(ranked > -3e38, ranked, -3e38)  # Whatever they are, `count` ids are chosen.
    ranked, index = tl.where(ids < experts, ranked, -float("inf")), 0
    while index < count:
        best = tl.min(tl.where(ranked == tl.max(ranked), ids, EXPERTS))
        ranked, index = tl.where(ids == best, -float("inf"), ranked), index + 1
    is_chosen, normalizes = (ids < experts) & (ranked == -float("inf")), field(record, r.SIZE) > 0
    counted = tl.where(is_chosen | (ids < tl.where(normalizes, 0, experts)), powers, 0.0)
    mass = pair_sum(counted[None, :]) + tl.where(normalizes, number(record, r.EPSILON), 0.0)
    mass = tl.where(has_nan, float("nan"), tl.where(normalizes | is_softmax, mass, 1.0))
    shares = powers / mass * number(record, r.SCALAR)
    shares *= load_vector(weights, record + r.WEIGHT, ids, experts, 1.0)
    places = row_of(scratch, record + r.OUTPUT, row) + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
    tl.store(places, ids.to(tl.float32), is_chosen)
    tl.store(places + count, shares, is_chosen)
