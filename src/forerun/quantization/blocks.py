"""Represents block-quantized weights, apart from any layout in memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.layout import ABSENT, BLOCK_FORMATS, BLOCK_VALUES, CODEBOOKS, UNIT_BLOCKS, Header
from forerun.quantization import grids, ternary_grid

# The magnitude that each E4M3 byte stands for, whatever its sign. The last is NaN.
E4M3 = [(i & 7 | 8 * (i > 7)) * 2.0 ** (max(i >> 3, 1) - 10) for i in range(127)] + [np.nan]


@dataclass(frozen=True)
class Scheme:
    """A Scheme is a block format in which weight = scale * (step * code - zero_point) + minimum.

    A scale belongs to a group, which is a block or half of one. The header gives the scales of a
    unit, which is one block or several.

    With a codebook, a code is the index of an integer there, which stands for code - zero_point.
    With index bits, the codes themselves come from a grid. grids.py describes those that go with a
    codebook, and ternary_grid.py the one that does not.
    """

    name: str
    bits: int  # of a code, or of a magnitude in a grid
    zero_point: int = 0
    groups: int = 1  # of a block
    header: int = Header.HALVES
    codebook: int = ABSENT  # an index into CODEBOOKS
    shift: int = 0  # The scale is divided by 2 ** shift.
    index_bits: int = 0
    step: int = 1  # It is 1, or 2 where all weights are odd multiples of the scale.
    span: int = 1  # the blocks that share a header without factors

    @property
    def has_minimum(self) -> bool:
        return not self.zero_point

    @property
    def has_factors(self) -> bool:
        """Says whether its groups have integer factors of one scale."""
        return self.header >= Header.BYTE_FACTORS

    @property
    def has_ternary_grid(self) -> bool:
        return self.index_bits > 0 and self.codebook == ABSENT

    @property
    def value_bits(self) -> int:
        return (
            self.bits + self.step - 1 if self.codebook == ABSENT else self.zero_point.bit_length()
        )

    @property
    def scale_type(self) -> str:
        types: dict[int, str] = {Header.EXPONENT: "uint8", Header.FP8: "float32"}
        return types.get(self.header, "float16")

    @property
    def num_scales(self) -> int:
        return 1 + (self.has_minimum and self.header != Header.ZERO)

    @property
    def num_factors(self) -> int:
        return self.unit_blocks * self.groups * self.num_scales * (self.header >= Header.ZERO)

    @property
    def unit_blocks(self) -> int:
        return UNIT_BLOCKS if self.has_factors else self.span

    @property
    def group_values(self) -> int:
        return BLOCK_VALUES // self.groups

    @property
    def unit_values(self) -> int:
        return self.unit_blocks * BLOCK_VALUES


SCHEMES = {name: Scheme(name, *numbers) for name, numbers in BLOCK_FORMATS.items()}


def _look_up(entries: Any, dtype: Any, indices: Any, xp: Any) -> Any:
    table = xp.asarray(entries, dtype=dtype, device=indices.device)
    return table[xp.asarray(indices, dtype=xp.int32, device=indices.device)]


class Blocks(NamedTuple):
    """Holds the codes, scales and factors of some channels of a quantized matrix."""

    scheme: Scheme
    codes: NDArray[np.uint8]  # [channel, unit, value], or the bytes of a grid's indices and signs
    scales: NDArray[Any]  # [channel, unit, the scale and then any minimum]
    factors: NDArray[np.int8]  # [channel, unit, each group's for each of those, or the zero]

    def group_scales(self, xp: Any = np) -> NDArray[np.float32]:
        """Returns [channel, unit, group, 1 or 2] scales. With PyTorch, the fields are tensors."""
        stored, device = self.scales[:, :, None, :], self.scales.device
        scales = xp.asarray(stored, dtype=xp.float32, device=device)
        factors = self.factors.reshape(*scales.shape[:2], -1, scales.shape[3])
        if self.scheme.header == Header.EXPONENT:
            scales = (xp.asarray(stored, dtype=xp.int32, device=device) << 23).view(xp.float32)
        elif self.scheme.header == Header.ZERO:
            scales = xp.concat([scales, scales * -factors], axis=3)
        elif self.scheme.header == Header.FP8:
            scales = scales * _look_up(E4M3, xp.float32, factors, xp)
        elif self.scheme.header == Header.FLAGGED_FACTORS:
            scales = scales * (factors & 15)
        elif self.scheme.has_factors:
            scales = scales * factors
        elif self.scheme.span > 1:
            scales = xp.tile(scales, (1, 1, self.scheme.span, 1))
        shifted: NDArray[np.float32] = scales / (1 << self.scheme.shift)
        return shifted

    def plain_codes(self, xp: Any = np) -> Any:
        """Returns the codes as they would be without a codebook, a grid or a step."""
        scheme, codes = self.scheme, self.codes
        if scheme.has_ternary_grid:
            indices = ternary_grid.split(codes, scheme.index_bits, xp)
            if scheme.header == Header.FLAGGED_FACTORS:
                indices = xp.where(self.factors[..., None] > 15, indices + 2048, indices)
            codes = _look_up(ternary_grid.codes(), xp.uint8, indices, xp)
            codes = codes.reshape(*indices.shape[:2], -1)
        if scheme.codebook == ABSENT:
            return codes if scheme.step == 1 else codes * scheme.step
        if scheme.index_bits:
            indices, signs = grids.split(codes, scheme.bits, scheme.index_bits, xp)
            magnitudes = _look_up(grids.magnitudes(scheme.name), xp.uint8, indices, xp)
            codes = magnitudes.reshape(signs.shape) | signs << 3
        entries = [each + scheme.zero_point for each in CODEBOOKS[scheme.codebook]]
        return _look_up(entries, xp.uint8, codes, xp)

    def values(self, xp: Any = np) -> NDArray[np.float32]:
        """Returns the dequantized weights, as [channel, input]."""
        scales = self.group_scales(xp)
        groups = self.plain_codes(xp).reshape(*scales.shape[:3], -1)
        wide = xp.asarray(groups, dtype=xp.float32, device=groups.device)
        values = (wide - self.scheme.zero_point) * scales[..., :1]
        if self.scheme.has_minimum:
            values += scales[..., 1:]
        matrix: NDArray[np.float32] = values.reshape(len(scales), -1)
        return matrix


Rows = NDArray[np.float32] | Blocks  # Consecutive channels of a matrix, or a part of a vector.


def is_finite(rows: Rows) -> bool:
    if isinstance(rows, Blocks) and rows.scheme.header == Header.EXPONENT:
        return bool((rows.scales < 255).all())
    if isinstance(rows, Blocks) and rows.scheme.header == Header.FP8:
        return bool((rows.factors.view(np.uint8) < 127).all() and np.isfinite(rows.scales).all())
    return bool(np.isfinite(rows.scales if isinstance(rows, Blocks) else rows).all())


def floats_of(rows: Rows) -> NDArray[np.float32]:
    return rows.values() if isinstance(rows, Blocks) else rows


def scaled(rows: Rows, factor: float) -> Rows:
    """Multiplies floats, or blocks whose scale is a float32."""
    if factor == 1:
        return rows
    with np.errstate(all="ignore"):  # Values that are not finite are refused later, by name.
        if isinstance(rows, Blocks):
            return rows._replace(scales=rows.scales * np.float32(factor))
        return rows * np.float32(factor)
