"""Defines the tasks that work on one row at a time. The opcode NAME runs the function `name`."""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import activated, field, number, row_field, row_of
from forerun.backends.triton.weights import vector_at

BLOCK = r.constant(1024)


@triton.jit
def rope_cos_sin(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    pairs, half = tl.arange(0, 128), field(record, r.OUTPUT + r.WIDTH) // 2
    is_long = tl.load(step + tl.load(row_field(step, row, r.PAGES)) - 1)
    table = vector_at(weights, tl.load(record + r.WEIGHT)) + is_long * half
    frequencies = tl.load(table + pairs, pairs < half, 0.0)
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
    """Norms a row, taking so many groups, and columns of each, at a time."""
    inputs, outputs = (
        row_of(scratch, record + r.INPUT, row),
        row_of(scratch, record + r.OUTPUT, row),
    )
    size, width = field(record, r.SIZE), field(record, r.OUTPUT + r.WIDTH)
    norm_weight, bias = vector_at(weights, tl.load(record + r.WEIGHT)), tl.load(record + r.BIAS)
    bias_size = tl.where(bias >= 0, size, 0)
    begin = 0
    while begin < width:
        starts = begin + tl.arange(0, GROUPS)[:, None] * size
        squares = tl.zeros((GROUPS, COLUMNS), tl.float32)
        first = 0
        while first < size:
            columns = first + tl.arange(0, COLUMNS)[None, :]
            x = tl.load(inputs + starts + columns, (starts < width) & (columns < size), 0.0)
            squares += x * x
            first += COLUMNS
        divisors = tl.rsqrt(tl.sum(squares, 1) / size + number(record, r.SCALAR))[:, None]
        first = 0
        while first < size:
            columns = first + tl.arange(0, COLUMNS)[None, :]
            is_live = (starts < width) & (columns < size)
            x = tl.load(inputs + starts + columns, is_live, 0.0) * divisors
            x *= tl.load(norm_weight + columns, columns < size, 0.0)
            x += tl.load(vector_at(weights, bias) + columns, columns < bias_size, 0.0)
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
def _load(scratch: tl.tensor, buffer: tl.tensor, row: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Returns a block of a row, with zeros for the columns that lie outside it."""
    columns = first + tl.arange(0, BLOCK)
    is_inside = (columns >= 0) & (columns < field(buffer, r.WIDTH))
    return tl.load(row_of(scratch, buffer, row) + columns, is_inside, 0.0)


@triton.jit
def _store(
    scratch: tl.tensor, record: tl.tensor, row: tl.tensor, first: tl.tensor, x: tl.tensor
) -> None:
    columns = first + tl.arange(0, BLOCK)
    is_inside = columns < field(record, r.OUTPUT + r.WIDTH)
    tl.store(row_of(scratch, record + r.OUTPUT, row) + columns, x, is_inside)


@triton.jit
def activate(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    first = 0
    while first < field(record, r.OUTPUT + r.WIDTH):
        x = activated(_load(scratch, record + r.INPUT, row, first), field(record, r.ACTIVATION))
        _store(scratch, record, row, first, x)
        first += BLOCK


@triton.jit
def add(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    first = 0
    while first < field(record, r.OUTPUT + r.WIDTH):
        x = _load(scratch, record + r.INPUT, row, first)
        x += _load(scratch, record + r.SECOND, row, first)
        _store(scratch, record, row, first, x)
        first += BLOCK


@triton.jit
def multiply(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    first = 0
    while first < field(record, r.OUTPUT + r.WIDTH):
        x = _load(scratch, record + r.INPUT, row, first)
        x *= _load(scratch, record + r.SECOND, row, first)
        _store(scratch, record, row, first, x)
        first += BLOCK


@triton.jit
def scale(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    first = 0
    while first < field(record, r.OUTPUT + r.WIDTH):
        x = _load(scratch, record + r.INPUT, row, first) * number(record, r.SCALAR)
        _store(scratch, record, row, first, x)
        first += BLOCK


@triton.jit
def pad(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    first = 0
    while first < field(record, r.OUTPUT + r.WIDTH):
        x = _load(scratch, record + r.INPUT, row, first - field(record, r.SIZE))
        _store(scratch, record, row, first, x)
        first += BLOCK


@triton.jit
def select(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor
) -> None:
    source = tl.load(row_field(step, row, r.SELECTED))
    first = 0
    while first < field(record, r.OUTPUT + r.WIDTH):
        x = _load(scratch, record + r.INPUT, source, first)
        _store(scratch, record, row, first, x)
        first += BLOCK
