"""Defines the helpers that the kernel's tasks share."""

import time
from typing import Any

import triton
import triton.language as tl

from forerun.backends.triton import records as r

IS_INTERPRETED = r.constant(bool(triton.knobs.runtime.interpret))


@triton.jit
def field(record: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.load(record + index).to(tl.int32)


@triton.jit
def number(record: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return field(record, index).to(tl.float32, bitcast=True)


@triton.jit
def row_of(scratch: tl.tensor, buffer: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Returns the start of one row, or of several. Each row begins on a cache line."""
    offset, stride = tl.load(buffer + r.OFFSET), tl.load(buffer + r.STRIDE)
    return scratch + tl.multiple_of(offset, 16) + row * tl.multiple_of(stride, 16)


@triton.jit
def row_field(step: tl.tensor, row: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return step + r.HEADER + row * r.ROW + index


@triton.jit
def whole_lines(width: tl.tensor) -> tl.tensor:
    """Rounds a width up to the 32 values that a row always has room for."""
    return tl.multiple_of((width + 31) // 32 * 32, 32)


@triton.jit
def vector_at(weights: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return (weights + tl.multiple_of(offset, 16)).to(tl.pointer_type(tl.float32))


@triton.jit
def load_vector(
    weights: tl.tensor, place: tl.tensor, indices: tl.tensor, size: tl.tensor, absent: tl.constexpr
) -> tl.tensor:
    """Loads values of the vector whose offset is at `place`. Where there are none, it has `absent`.

    Its mask has no scalar term, which Triton 3.9's interpreter cannot take.
    """
    offset = tl.load(place)
    is_there = indices < tl.where(offset >= 0, size, 0)
    return tl.load(vector_at(weights, offset) + indices, is_there, absent)


@triton.jit
def pair_sum(x: tl.tensor) -> tl.tensor:
    """Sums each row of [rows, n] by pairs. The order of `tl.sum` depends on the threads' layout."""
    for _ in tl.static_range(12):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    # The gather moves nothing. It keeps the last sum's layout, in which every thread has a copy,
    # from spreading to the tiles that the result meets.
    return tl.gather(tl.reshape(x, (x.shape[0],)), tl.arange(0, x.shape[0]), 0)


@triton.jit
def inverse_rms(
    starts: tl.tensor, sizes: tl.tensor, size: tl.tensor, epsilon: tl.tensor
) -> tl.tensor:
    """Returns RMSNorm's factor for some rows. Their `sizes` are `size`, or 0 to skip a row."""
    squares = tl.zeros((starts.shape[0], 256), tl.float32)
    readable = tl.multiple_of((sizes + 31) // 32 * 32, 32)
    for first in loop(0, size, 256, loop_unroll_factor=4):
        columns = (first + tl.arange(0, 256))[None, :]
        x = tl.load(starts[:, None] + columns, columns < readable[:, None], 0.0)
        x = tl.where(columns < size, x, 0.0)
        squares = tl.fma(x, x, squares)
    return tl.rsqrt(pair_sum(squares) / size + epsilon)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:  # Its own conversion does not round to nearest.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(tl.bfloat16)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """Converts any float to float32. The interpreter's own way from bfloat16 is slow."""
    if IS_INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def is_last_to_arrive(counter: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Says whether the other tasks that share a tile have ended. Their stores are then visible."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == count - 1
    tl.debug_barrier()
    if is_last:
        tl.store(counter, 0)
    return is_last


@triton.jit
def activated(x: tl.tensor, activation: tl.tensor) -> tl.tensor:
    if activation == r.GELU:
        result = x * 0.5 * (1 + tl.erf(x * 0.7071067812))
    elif activation == r.RELU_SQUARED:
        result = tl.where(x < 0, 0.0, x * x)
    elif activation == r.RELU:
        result = tl.where(x < 0, 0.0, x)
    elif activation == r.TANH:
        result = 1 - 2 / (tl.exp(x + x) + 1)
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        inner = tl.where(activation == r.GELU_TANH, 1.5957691216 * (x + 0.044715 * x * x * x), x)
        result = tl.where(activation == r.SIGMOID, 1.0, x) / (1 + tl.exp(-inner))
    return result


if IS_INTERPRETED:

    def loop(*bounds: Any, **_: Any) -> range:
        """Stands for `tl.range`, to which the interpreter cannot give a tensor for a bound."""
        return range(
            *(each if isinstance(each, int) else each.handle.data.item() for each in bounds)
        )

    def dot(left: tl.tensor, right: tl.tensor, sums: Any = 0.0, **_: Any) -> tl.tensor:
        """Multiplies in float64, as NumPy's order of sums varies with the shapes."""
        left, right = widened(left).to(tl.float64), widened(right).to(tl.float64)
        return (tl.dot(left, right, out_dtype=tl.float64) + sums).to(tl.float32)

    def condition(is_true: tl.tensor, **_: Any) -> tl.tensor:
        return is_true

    def clock(IS_AMD: tl.constexpr) -> tl.tensor:
        return tl.full((), time.perf_counter_ns(), tl.int64)

else:
    loop, dot, condition = tl.range, tl.dot, tl.condition

    @triton.jit
    def clock(IS_AMD: tl.constexpr) -> tl.tensor:
        """Returns the time in nanoseconds. AMD's clock ticks at 100 MHz."""
        return tl.extra.hip.memrealtime() * 10 if IS_AMD else tl.extra.cuda.globaltimer()
