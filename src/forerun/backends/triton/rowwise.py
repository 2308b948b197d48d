"""The tasks that work on one row at a time."""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import activate, field, number, row_field, row_of
from forerun.backends.triton.weights import vector_at

BLOCK = r.constant(1024)


@triton.jit
def angles(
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
def norm(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    row: tl.tensor,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """So many groups, and columns of each, at a time."""
    inputs, outputs = (
        row_of(scratch, record + r.INPUT, row),
        row_of(scratch, record + r.OUTPUT, row),
    )
    size, width = field(record, r.SIZE), field(record, r.OUTPUT + r.WIDTH)
    gains, bias = vector_at(weights, tl.load(record + r.WEIGHT)), tl.load(record + r.BIAS)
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
            x *= tl.load(gains + columns, columns < size, 0.0)
            x += tl.load(vector_at(weights, bias) + columns, columns < bias_size, 0.0)
            tl.store(outputs + starts + columns, x, is_live)
            first += COLUMNS
        begin += GROUPS * size


@triton.jit
def elementwise(record: tl.tensor, scratch: tl.tensor, step: tl.tensor, row: tl.tensor) -> None:
    opcode, width = field(record, r.OPCODE), field(record, r.OUTPUT + r.WIDTH)
    source = tl.where(opcode == r.SELECT, tl.load(row_field(step, row, r.SELECTED)), row)
    first = 0
    while first < width:
        columns = first + tl.arange(0, BLOCK)
        own = columns - field(record, r.SIZE)
        is_input = (own >= 0) & (own < field(record, r.INPUT + r.WIDTH))
        x = tl.load(row_of(scratch, record + r.INPUT, source) + own, is_input, 0.0)
        if opcode == r.ACTIVATE:
            x = activate(x, field(record, r.ACTIVATION))
        elif opcode == r.SCALE:
            x *= number(record, r.SCALAR)
        elif (opcode == r.ADD) | (opcode == r.MULTIPLY):
            y = tl.load(row_of(scratch, record + r.SECOND, row) + columns, columns < width, 0.0)
            x = tl.where(opcode == r.ADD, x + y, x * y)
        tl.store(row_of(scratch, record + r.OUTPUT, row) + columns, x, columns < width)
        first += BLOCK
