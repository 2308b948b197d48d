"""Rounds weights to GGUF's blocks. Only IEEE-exact steps, so every machine gets the same codes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Blocks(NamedTuple):
    scales: NDArray[np.float32]  # [...]
    codes: NDArray[np.uint8]  # [..., 32], with the zero point added


def _in_steps_of(values: NDArray[np.float32], scales: NDArray[np.float32]) -> NDArray[np.float32]:
    # A scale this small is 0 as a float16, and its inverse may not be finite.
    usable = np.abs(scales) > 1e-30
    inverse = np.divide(np.float32(1), scales, out=np.zeros_like(scales), where=usable)
    steps: NDArray[np.float32] = values * inverse[..., None]
    return steps


def round_to_q8_0(values: NDArray[np.float32]) -> Blocks:
    scales = np.abs(values).max(axis=-1) / np.float32(127)
    steps = _in_steps_of(values, scales)
    steps += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), steps)  # halves away from 0
    return Blocks(scales, steps.astype(np.int8).view(np.uint8) ^ np.uint8(128))


def round_to_q4_0(values: NDArray[np.float32]) -> Blocks:
    # The codes run from -8 to 7, so the scale's sign puts the largest weight at the longer end.
    peaks = np.take_along_axis(values, np.abs(values).argmax(axis=-1, keepdims=True), axis=-1)
    scales = peaks[..., 0] / np.float32(-8)
    steps = _in_steps_of(values, scales)
    steps += np.float32(8.5)
    return Blocks(scales, np.minimum(steps.astype(np.uint8), np.uint8(15)))
