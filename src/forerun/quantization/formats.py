"""Defines how each format stores a matrix in the kernels' panels.

A panel holds PANEL_CHANNELS output channels over all inputs, one unit of inputs after another,
so a product reads memory in address order. csrc/kernels/*_product.h read these layouts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.layout import BLOCK_VALUES, PANEL_CHANNELS, Encoding, Header
from forerun.quantization import grids, ternary_grid
from forerun.quantization.blocks import SCHEMES, Blocks, Rows, Scheme, floats_of
from forerun.quantization.rounding import float_type, narrow, round_to


class Format(Protocol):
    """A Format packs a matrix into the kernels' panels, and unpacks it again."""

    @property
    def name(self) -> str: ...

    @property
    def unit_values(self) -> int: ...

    @property
    def unit_bytes(self) -> int:
        """Returns the size of PANEL_CHANNELS x unit_values weights."""

    @property
    def packing(self) -> tuple[Encoding, int]:
        """Returns the form of the activations that it multiplies, and its zero point."""

    @property
    def grid(self) -> NDArray[np.uint16]:
        """Returns the table that its kernels look codes up in, which is mostly empty."""

    @property
    def byte_channels(self) -> NDArray[np.intp]:
        """Returns the channel of each byte of a unit, or -1 for one that all of them share."""

    def pack(self, rows: Rows) -> NDArray[np.uint8]:
        """Packs whole panels and units into [panels, bytes].

        Raises OverflowError if a value is beyond the format's range.
        """

    def unpack(self, panels: Any, xp: Any = np) -> Any:
        """Unpacks [panels, bytes] to float32 [channels, inputs], padding included, on `xp`."""


@dataclass(frozen=True)
class FloatFormat:
    """Stores weights as floats. A panel is [inputs / run][channel][run]."""

    name: str
    value_bytes: int
    run: int = 1
    unit_values = BLOCK_VALUES
    packing, grid = (Encoding.PACKED_FLOAT, 0), grids.NO_GRID

    @property
    def unit_bytes(self) -> int:
        return PANEL_CHANNELS * BLOCK_VALUES * self.value_bytes

    @property
    def byte_channels(self) -> NDArray[np.intp]:
        return np.arange(self.unit_bytes) // (self.run * self.value_bytes) % PANEL_CHANNELS

    def pack(self, rows: Rows) -> NDArray[np.uint8]:
        values = np.ascontiguousarray(narrow(floats_of(rows), float_type(self.name)))
        runs = values.view(f"u{self.run * values.itemsize}")
        panels = runs.reshape(-1, PANEL_CHANNELS, runs.shape[1]).transpose(0, 2, 1)
        return np.ascontiguousarray(panels).reshape(len(panels), -1).view(np.uint8)

    def unpack(self, panels: Any, xp: Any = np) -> Any:
        values = panels.view(float_type(self.name) if xp is np else getattr(xp, self.name))
        by_channel = values.reshape(len(panels), -1, PANEL_CHANNELS, self.run).swapaxes(1, 2)
        flat = by_channel.reshape(len(panels) * PANEL_CHANNELS, -1)
        return xp.asarray(flat, dtype=xp.float32, device=flat.device)


@dataclass(frozen=True)
class BlockFormat:
    """Stores weights as quantized blocks. One unit of a panel is

        [scale, any minimum][channel], or four copies of the tensor's scale under an FP8 header
        int8  [factor][channel], where a byte holds two factors of four bits, the first low
        uint8 [block][line][channel][4 consecutive inputs], or the lines of a grid's indices

    A block has as many lines as a code has bits, for its eight quads of inputs. The low bits of
    line i are quad 8i // bits, which takes one mask to unpack. The top bits of all lines, one after
    another, are the remaining quads.
    """

    scheme: Scheme

    @property
    def name(self) -> str:
        return self.scheme.name

    @property
    def unit_values(self) -> int:
        return self.scheme.unit_values

    @property
    def unit_bytes(self) -> int:
        return sum(self._field_bytes)

    @property
    def packing(self) -> tuple[Encoding, int]:
        encoding = Encoding.PACKED_UNITS if self.scheme.has_factors else Encoding.PACKED_INT8
        return encoding, self.scheme.zero_point

    @property
    def grid(self) -> NDArray[np.uint16]:
        if self.scheme.has_ternary_grid:
            return ternary_grid.entries()
        return grids.entries(self.name) if self.scheme.index_bits else grids.NO_GRID

    @property
    def byte_channels(self) -> NDArray[np.intp]:
        item_sizes = np.dtype(self.scheme.scale_type).itemsize, 1, 4
        runs = zip(self._field_bytes, item_sizes, strict=True)
        fields = [np.arange(size) // run % PANEL_CHANNELS for size, run in runs]
        if self._scale_channels < PANEL_CHANNELS:
            fields[0][:] = -1
        return np.concatenate(fields)

    @property
    def _scale_channels(self) -> int:
        """Returns how often a scale is stored. A GPU reads units that are whole 16 bytes."""
        return 4 if self.scheme.header == Header.FP8 else PANEL_CHANNELS

    @cached_property
    def _field_bytes(self) -> list[int]:
        scheme = self.scheme
        scales = scheme.num_scales * np.dtype(scheme.scale_type).itemsize
        factors = scheme.num_factors >> (scheme.header >= Header.NIBBLE_FACTORS)
        codes = scheme.unit_values * scheme.bits // 8
        if scheme.has_ternary_grid:
            codes = ternary_grid.unit_bytes(scheme.index_bits)
        elif scheme.index_bits:
            codes = grids.unit_bytes(scheme.bits, scheme.index_bits)
        return [self._scale_channels * scales, PANEL_CHANNELS * factors, PANEL_CHANNELS * codes]

    def pack(self, rows: Rows) -> NDArray[np.uint8]:
        scheme, codes, scales, factors = round_to(self.scheme, rows)
        channels, units, _ = codes.shape
        lines = np.ascontiguousarray(codes).view(np.uint32)
        if scheme.bits < 8 and not scheme.index_bits:
            quads = lines.reshape(channels, units, -1, 8)
            lines = np.zeros((*quads.shape[:3], scheme.bits), np.uint32)
            for quad, line, shift, mask in _pieces(scheme.bits):
                lines[..., line] |= (quads[..., quad] & mask) << shift
        if scheme.header >= Header.NIBBLE_FACTORS:
            nibbles = factors >> int(scheme.header >= Header.ODD_FACTORS)
            factors = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        fields: list[NDArray[Any]] = [scales, factors, lines]
        by_panel = [
            field.reshape(-1, PANEL_CHANNELS, units, field[0, 0].size).transpose(0, 2, 3, 1)
            for field in fields
            if field.size
        ]
        by_panel[0] = by_panel[0][..., : self._scale_channels]
        parts = [
            np.ascontiguousarray(f).reshape(len(f), units, -1).view(np.uint8) for f in by_panel
        ]
        return np.concatenate(parts, axis=2).reshape(channels // PANEL_CHANNELS, -1)

    def unpack(self, panels: Any, xp: Any = np) -> Any:
        return self.blocks(panels, xp).values(xp)

    def blocks(self, panels: Any, xp: Any = np) -> Blocks:
        scheme, units = self.scheme, panels.reshape(len(panels), -1, self.unit_bytes)
        shape = units.shape[:2]

        def by_channel(field: Any, run: int = 1) -> Any:
            count = field.shape[2] // (PANEL_CHANNELS * run)
            items = xp.moveaxis(field.reshape(*shape, count, PANEL_CHANNELS, run), 3, 1)
            return items.reshape(shape[0] * PANEL_CHANNELS, shape[1], count * run)

        scales_end, factors_end, _ = accumulate(self._field_bytes)
        scales = units[..., :scales_end].view(getattr(xp, scheme.scale_type))
        if self._scale_channels < PANEL_CHANNELS:  # The kernels read the first copy.
            scales = xp.tile(scales[..., :1], (1, 1, PANEL_CHANNELS))
        factors = by_channel(units[..., scales_end:factors_end].view(xp.int8))
        if scheme.header >= Header.NIBBLE_FACTORS:
            factors = xp.stack([factors & 15, factors >> 4 & 15], axis=3)
            factors = factors.reshape(*factors.shape[:2], -1)
            factors = 2 * factors + 1 if scheme.header >= Header.ODD_FACTORS else factors
        codes = units[..., factors_end:]
        if not scheme.index_bits:
            lines = codes.reshape(*shape, -1, scheme.bits, 4 * PANEL_CHANNELS)
            quads: list[Any] = [0] * 8
            for quad, line, shift, mask in _pieces(scheme.bits):
                quads[quad] = lines[:, :, :, line] >> shift & (mask & 0xFF) | quads[quad]
            codes = xp.stack(quads, axis=3).reshape(*shape, -1)
        return Blocks(scheme, by_channel(codes, run=4), by_channel(scales), factors)


def _pieces(bits: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields (quad, line, shift, mask), where the quad has the bits `line >> shift & mask`."""
    whole = [8 * line // bits for line in range(bits)]
    for line, quad in enumerate(whole):
        yield quad, line, 0, ((1 << bits) - 1) * 0x01010101
        for index, other in enumerate(sorted(set(range(8)) - set(whole))):
            start = line * (8 - bits) - index * bits  # of the line's top bits, in that quad's codes
            low, high = max(start, 0), min(start + 8 - bits, bits)
            if low < high:
                yield other, line, bits - start, ((1 << high) - (1 << low)) * 0x01010101


FLOAT_FORMATS: dict[str, Format] = {
    "float32": FloatFormat("float32", 4),
    "float16": FloatFormat("float16", 2),
    "bfloat16": FloatFormat("bfloat16", 2, run=2),
}
KERNEL_FORMATS = FLOAT_FORMATS | {name: BlockFormat(scheme) for name, scheme in SCHEMES.items()}
# Where memory is scarce, each of these stands in for a format that is laid out for speed.
COMPACT_FORMATS = {"iq3_s": KERNEL_FORMATS["iq3_s_grid"]}
FORMATS = {n: each for n, each in KERNEL_FORMATS.items() if each not in COMPACT_FORMATS.values()}
QUANTIZATIONS = ("q8_0", "q4_0")  # What a model can be quantized to; the rest come from its files.


def bits_per_weight(format: Format) -> float:
    return 8 * format.unit_bytes / (PANEL_CHANNELS * format.unit_values)


def panel_bytes(format: Format, columns: int) -> int:
    return ceil_div(columns, format.unit_values) * format.unit_bytes


def matrix_bytes(format: Format, channels: int, columns: int) -> int:
    return ceil_div(channels, PANEL_CHANNELS) * panel_bytes(format, columns)


def channel_offsets(format: Format, columns: int) -> NDArray[np.intp]:
    """Returns where each channel's bytes lie in a panel, as [channel, byte]."""
    owners = np.tile(format.byte_channels, ceil_div(columns, format.unit_values))
    return np.array([np.flatnonzero(np.isin(owners, (-1, i))) for i in range(PANEL_CHANNELS)])


def pack_matrix(format: Format, rows: Rows) -> NDArray[np.uint8]:
    """Pads with zeros to whole panels and units, and returns the panels' bytes."""

    def padded(array: NDArray[Any], unit: int = 1) -> NDArray[Any]:
        padding = [(0, -len(array) % PANEL_CHANNELS), (0, -array.shape[1] % unit), (0, 0)]
        return np.pad(array, padding[: array.ndim]) if np.any(padding) else array

    if isinstance(rows, Blocks) and COMPACT_FORMATS.get(rows.scheme.name) == format:
        scheme = SCHEMES[format.name]
        codes = grids.from_codes(scheme.name, rows.codes, scheme.index_bits)
        rows = rows._replace(scheme=scheme, codes=codes)
    if isinstance(rows, Blocks) and rows.scheme.name == format.name:
        rows = Blocks(rows.scheme, padded(rows.codes), padded(rows.scales), padded(rows.factors))
    else:
        rows = padded(floats_of(rows), format.unit_values)
    return format.pack(rows).reshape(-1)


def unpack_matrix(
    format: Format, data: NDArray[np.uint8], channels: int, columns: int
) -> NDArray[np.float32]:
    matrix: NDArray[np.float32] = format.unpack(data.reshape(-1, panel_bytes(format, columns)))
    return matrix[:channels, :columns]
