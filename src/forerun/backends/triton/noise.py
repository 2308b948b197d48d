"""Computes the sampler's Gumbel noise, by the same operations as csrc/sampling/noise.h."""

import triton
import triton.language as tl


@triton.jit
def _scramble64(bits: tl.tensor) -> tl.tensor:
    bits += 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


@triton.jit
def _scramble32(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


@triton.jit
def _natural_log(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int64, bitcast=True)
    mantissa = (bits & ((1 << 52) - 1) | 1023 << 52).to(tl.float64, bitcast=True)
    is_large = mantissa - 1.4142135623730951 > 0
    mantissa = tl.where(is_large, mantissa * 0.5, mantissa)
    exponent = ((bits >> 52) - 1023 + is_large.to(tl.int64)).to(tl.float64)
    ratio, series = (mantissa - 1) / (mantissa + 1), tl.zeros_like(mantissa)
    for term in tl.static_range(10):
        series = series * (ratio * ratio) + 1.0 / (19 - 2 * term)
    return exponent * 0.6931471805599453 + 2 * ratio * series


@triton.jit
def gumbel(halves: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Returns the tokens' noise at a position, under the key whose two `halves` lie at a place."""
    low, high = tl.load(halves).to(tl.uint32), tl.load(halves + 1).to(tl.uint32)
    key = _scramble64((high.to(tl.uint64) << 32 | low.to(tl.uint64)) ^ position.to(tl.uint64))
    bits = _scramble32(tokens.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32)
    uniform = (_scramble32(bits).to(tl.float64) + 0.5) * (1 / (1 << 32))
    return -_natural_log(-_natural_log(1 - uniform))
