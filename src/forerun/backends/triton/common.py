"""Defines the helpers that the kernel's tasks share."""

import time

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
def activated(x: tl.tensor, activation: tl.tensor) -> tl.tensor:
    if activation == r.GELU:
        result = x * 0.5 * (1 + tl.erf(x * 0.7071067812))
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        inner = tl.where(activation == r.GELU_TANH, 1.5957691216 * (x + 0.044715 * x * x * x), x)
        result = tl.where(activation == r.SIGMOID, 1.0, x) / (1 + tl.exp(-inner))
    return result


if IS_INTERPRETED:

    def clock(IS_AMD: tl.constexpr) -> tl.tensor:
        return tl.full((), time.perf_counter_ns(), tl.int64)

else:

    @triton.jit
    def clock(IS_AMD: tl.constexpr) -> tl.tensor:
        """Returns the time in nanoseconds. AMD's clock ticks at 100 MHz."""
        return tl.extra.hip.memrealtime() * 10 if IS_AMD else tl.extra.cuda.globaltimer()
