"""Defines the tasks that read matrices."""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import (
    IS_INTERPRETED,
    activated,
    field,
    number,
    row_field,
    row_of,
)
from forerun.backends.triton.weights import read, vector_at


@triton.jit
def _accumulate(x: tl.tensor, weights: tl.tensor, sums: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND.storage == r.FLOAT32:
        sums = tl.dot(x, weights, sums, input_precision="ieee")
    elif KIND.storage == r.FLOAT16:
        # TF32 holds these weights exactly, and activations that are beyond float16's range.
        sums = tl.dot(x, weights.to(tl.float32), sums, input_precision="tf32")
    elif IS_INTERPRETED:  # Its product of bfloat16 is wrong.
        sums = tl.dot(x, weights.to(tl.float32), sums)
    else:
        sums = tl.dot(x.to(tl.bfloat16), weights.to(tl.bfloat16), sums)
    return sums


@triton.jit
def linear(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    row_begin: tl.tensor,
    row_end: tl.tensor,
    channel_begin: tl.tensor,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes one tile of a product. Every tile sums over the inputs in one order.

    A norm's divisor belongs to a whole row, so it is found on the way, and applied to the sums.
    """
    rows = row_begin + tl.arange(0, TILE.rows)
    # Written so that the compiler sees whole panels, and loads them as vectors.
    channels = channel_begin // r.PANEL * r.PANEL + tl.arange(0, TILE.channels)
    is_live = (rows < row_end)[:, None]
    inputs = row_of(scratch, record + r.INPUT, rows)[:, None]
    matrix = weights + tl.multiple_of(tl.load(record + r.WEIGHT), 16)
    gate = weights + tl.multiple_of(tl.load(record + r.GATE), 16)
    norm_weight = vector_at(weights, tl.load(record + r.NORM_WEIGHT))
    sums = tl.zeros((TILE.rows, TILE.channels), tl.float32)
    gates = tl.zeros((TILE.rows, TILE.channels), tl.float32)
    squares = tl.zeros((TILE.rows,), tl.float32)
    for first in tl.range(0, KIND.columns, r.DEPTH, num_stages=TILE.stages):
        for half in tl.static_range(2):
            columns = (first + half * r.HALF + tl.arange(0, r.HALF))[None, :]
            x = tl.load(inputs + columns, is_live & (columns < KIND.columns), 0.0)
            if KIND.is_normed:
                squares += tl.sum(x * x, 1)
                x *= tl.load(norm_weight + columns, columns < KIND.columns, 0.0)
            sums = _accumulate(x, read(matrix, channels, first, half, KIND), sums, KIND)
            if KIND.is_gated:
                gates = _accumulate(x, read(gate, channels, first, half, KIND), gates, KIND)

    if KIND.is_normed:
        divisors = tl.rsqrt(squares / KIND.columns + number(record, r.EPSILON))[:, None]
        sums *= divisors
        gates *= divisors
    width = field(record, r.OUTPUT + r.WIDTH)
    is_channel = (channels < width)[None, :]
    # An absent operand has a width of 0: Triton 3.9's interpreter cannot put a scalar in a mask.
    bias = tl.load(record + r.BIAS)
    has_bias = (channels < tl.where(bias >= 0, width, 0))[None, :]
    sums += tl.load(vector_at(weights, bias) + channels[None, :], has_bias, 0.0)
    if KIND.is_gated:
        sums *= activated(gates, field(record, r.ACTIVATION))
    residuals = row_of(scratch, record + r.SECOND, rows)[:, None] + channels[None, :]
    has_residual = (channels < field(record, r.SECOND + r.WIDTH))[None, :]
    sums *= number(record, r.SCALAR)
    sums += tl.load(residuals, is_live & has_residual, 0.0)
    outputs = row_of(scratch, record + r.OUTPUT, rows)[:, None] + channels[None, :]
    tl.store(outputs, sums, is_live & is_channel)


@triton.jit
def embed(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    row_begin: tl.tensor,
    row_end: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    rows = row_begin + tl.arange(0, 16)
    tokens = tl.load(row_field(step, rows, r.TOKEN), rows < row_end, 0)
    table = weights + tl.multiple_of(tl.load(record + r.WEIGHT), 16)
    outputs = row_of(scratch, record + r.OUTPUT, rows)[None, :]
    for first in tl.range(0, KIND.columns, r.DEPTH):
        for half in tl.static_range(2):
            columns = (first + half * r.HALF + tl.arange(0, r.HALF))[:, None]
            values = read(table, tokens, first, half, KIND).to(tl.float32)
            tl.store(
                outputs + columns, values, (rows < row_end)[None, :] & (columns < KIND.columns)
            )
