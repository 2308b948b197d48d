"""Defines the ops that compute each value by itself. The opcode NAME runs the function `name`,
which returns some columns of one row of its result.
"""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import activated, field, number, row_of, vector_at


@triton.jit
def _load(scratch: tl.tensor, buffer: tl.tensor, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Returns some columns of a row, with zeros for those that lie outside it."""
    is_inside = (columns >= 0) & (columns < field(buffer, r.WIDTH))
    return tl.load(row_of(scratch, buffer, row) + columns, is_inside, 0.0)


@triton.jit
def activate(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return activated(_load(scratch, record + r.INPUT, row, columns), field(record, r.ACTIVATION))


@triton.jit
def add(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    x = _load(scratch, record + r.INPUT, row, columns)
    return x + _load(scratch, record + r.SECOND, row, columns)


@triton.jit
def multiply(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    x = _load(scratch, record + r.INPUT, row, columns)
    return x * _load(scratch, record + r.SECOND, row, columns)


@triton.jit
def scale(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return _load(scratch, record + r.INPUT, row, columns) * number(record, r.SCALAR)


@triton.jit
def scale_by_weight(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    factor = tl.load(vector_at(weights, tl.load(record + r.WEIGHT)))
    return _load(scratch, record + r.INPUT, row, columns) * factor


@triton.jit
def scale_rows(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    factor = tl.load(row_of(scratch, record + r.SECOND, row))
    return _load(scratch, record + r.INPUT, row, columns) * factor


@triton.jit
def clamped_swiglu(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    limit = number(record, r.SCALAR)
    gate = _load(scratch, record + r.INPUT, row, columns)
    gate, up = tl.where(gate > limit, limit, gate), _load(scratch, record + r.SECOND, row, columns)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1 + tl.exp(-1.702 * gate)) * (up + 1)


@triton.jit
def pad(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return _load(scratch, record + r.INPUT, row, columns - field(record, r.SIZE))


@triton.jit
def slice(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    size = field(record, r.SIZE)
    sources = field(record, r.FIRST) + columns // size * field(record, r.DEPTH) + columns % size
    return _load(scratch, record + r.INPUT, row, sources)


@triton.jit
def combine(
    record: tl.tensor, weights: tl.tensor, scratch: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    count = field(record, r.ROUTES + r.WIDTH) // 2
    shares, stride = (
        row_of(scratch, record + r.ROUTES, row) + count,
        field(record, r.INPUT + r.WIDTH) // count,
    )
    sums, choice = tl.zeros(columns.shape, tl.float32), 0
    while choice < count:
        part = _load(scratch, record + r.INPUT, row, choice * stride + columns)
        sums += part * tl.load(shares + choice)
        choice += 1
    return sums * number(record, r.SCALAR) + _load(scratch, record + r.SECOND, row, columns)
