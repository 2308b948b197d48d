"""Represents block-quantized weights, apart from any layout in memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.layout import ABSENT, BLOCK_FORMATS, BLOCK_VALUES, CODEBOOKS, UNIT_BLOCKS


@dataclass(frozen=True)
class Scheme:
    """A Scheme is a block format in which weight = scale * (code - zero_point) + minimum.

    A scale belongs to a group, which is a block or half of one. Where a unit has several blocks, it
    has one scale and minimum, and each group has a signed byte for each, as a factor.

    With a codebook, a code is the index of an integer there, which stands for code - zero_point.
    """

    name: str
    bits: int
    zero_point: int = 0
    groups: int = 1  # of a block
    factor_bits: int = 0  # With any, a unit has UNIT_BLOCKS blocks, or else one.
    has_exponent: int = False  # The scale is 2 ** (one byte - 128), and no float16.
    codebook: int = ABSENT  # an index into CODEBOOKS

    @property
    def has_minimum(self) -> bool:
        return not self.zero_point

    @property
    def has_factors(self) -> bool:
        return self.factor_bits > 0

    @property
    def unit_blocks(self) -> int:
        return UNIT_BLOCKS if self.has_factors else 1

    @property
    def group_values(self) -> int:
        return BLOCK_VALUES // self.groups

    @property
    def unit_values(self) -> int:
        return self.unit_blocks * BLOCK_VALUES


SCHEMES = {name: Scheme(name, *numbers) for name, numbers in BLOCK_FORMATS.items()}


class Blocks(NamedTuple):
    """Holds the codes, scales and factors of some channels of a quantized matrix."""

    scheme: Scheme
    codes: NDArray[np.uint8]  # [channel, unit, value]
    scales: NDArray[Any]  # [channel, unit, 1 or 2]: the scale or its exponent, then any minimum
    factors: NDArray[
        np.int8
    ]  # [channel, unit, group and then scale or minimum], or [channel, unit, 0]

    def group_scales(self, xp: Any = np) -> NDArray[np.float32]:
        """Returns [channel, unit, group, 1 or 2] scales. With PyTorch, the fields are tensors."""
        stored, device = self.scales[:, :, None, :], self.scales.device
        scales: NDArray[np.float32] = xp.asarray(stored, dtype=xp.float32, device=device)
        if self.scheme.has_exponent:
            scales = (xp.asarray(stored, dtype=xp.int32, device=device) << 23).view(xp.float32) / 2
        if self.scheme.has_factors:
            return scales * self.factors.reshape(*scales.shape[:2], -1, scales.shape[3])
        return scales

    def plain_codes(self, xp: Any = np) -> Any:
        """Returns the codes as they would be without a codebook."""
        if self.scheme.codebook == ABSENT:
            return self.codes
        entries = [each + self.scheme.zero_point for each in CODEBOOKS[self.scheme.codebook]]
        table = xp.asarray(entries, dtype=xp.uint8, device=self.codes.device)
        return table[xp.asarray(self.codes, dtype=xp.int32, device=self.codes.device)]

    def values(self, xp: Any = np) -> NDArray[np.float32]:
        """Returns the dequantized weights, as [channel, input]."""
        scales = self.group_scales(xp)
        groups = self.plain_codes(xp).reshape(*scales.shape[:3], -1)
        values = (
            xp.asarray(groups, dtype=xp.float32, device=groups.device) - self.scheme.zero_point
        ) * scales[..., :1]
        if self.scheme.has_minimum:
            values += scales[..., 1:]
        matrix: NDArray[np.float32] = values.reshape(len(scales), -1)
        return matrix


Rows = NDArray[np.float32] | Blocks  # Consecutive channels of a matrix, or a part of a vector.


def is_finite(rows: Rows) -> bool:
    if isinstance(rows, Blocks) and rows.scheme.has_exponent:
        return bool((rows.scales < 255).all())
    return bool(np.isfinite(rows.scales if isinstance(rows, Blocks) else rows).all())


def floats_of(rows: Rows) -> NDArray[np.float32]:
    return rows.values() if isinstance(rows, Blocks) else rows
