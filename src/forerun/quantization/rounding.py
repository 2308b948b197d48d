"""Rounds weights to blocks by IEEE-exact steps alone, so every machine gets the same codes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.quantization.blocks import Blocks, Rows, Scheme, floats_of


def float_type(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  It gives NumPy the type, and can take a second to import.
    return np.dtype(name)


def narrow(values: NDArray[np.float32], dtype: Any) -> NDArray[Any]:
    """Casts values to `dtype`. Raises OverflowError if one is beyond the type's range."""
    with np.errstate(over="ignore"):
        extremes = np.array([values.min(), values.max()]).astype(dtype).astype(np.float32)
    if not np.isfinite(extremes).all():
        raise OverflowError
    return values.astype(dtype, copy=False)


def round_to(scheme: Scheme, rows: Rows) -> Blocks:
    """Quantizes whole units to a scheme without a minimum. Blocks of that scheme stay unchanged."""
    if isinstance(rows, Blocks) and rows.scheme == scheme:
        return rows
    matrix = floats_of(rows)
    size = scheme.group_values
    groups = np.ascontiguousarray(matrix).reshape(len(matrix), -1, scheme.unit_values // size, size)
    # llama.cpp's 8-bit kernels negate codes, which -128 does not survive.
    least, most = max(-scheme.zero_point, -127), scheme.zero_point - 1
    steps = np.empty(groups.shape[:3], np.float32)
    native.kernels().search_scales(groups.reshape(-1), least, most, steps.reshape(-1))

    if scheme.has_factors:
        peaks = np.take_along_axis(steps, np.abs(steps).argmax(axis=2, keepdims=True), axis=2)
        scales = narrow(peaks / np.float32(-128), np.float16)
        factors = _nearest(steps, scales.astype(np.float32), -128, 127)
        steps = scales.astype(np.float32) * factors
    else:
        scales, factors = narrow(steps, np.float16), np.empty((*steps.shape[:2], 0), np.int8)
        steps = scales.astype(np.float32)
    codes = _nearest(groups, steps[..., None], least, most).view(np.uint8)
    codes += np.uint8(scheme.zero_point)
    return Blocks(scheme, codes.reshape(*steps.shape[:2], -1), scales, factors)


def _nearest(
    values: NDArray[np.float32], steps: NDArray[np.float32], least: int, most: int
) -> NDArray[np.int8]:
    counts = values * np.divide(np.float32(1), steps, out=np.zeros_like(steps), where=steps != 0)
    rounded = np.rint(counts, out=counts).clip(least, most, out=counts)
    codes: NDArray[np.int8] = rounded.astype(np.int8)
    return codes
