"""How each format stores a matrix, in a checkpoint's row order and in the kernels' panels.

A panel holds PANEL_CHANNELS output channels over all inputs, one block of inputs after another,
so a product reads memory in address order. csrc/kernels/*_product.h read these layouts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from forerun.layout import BLOCK_VALUES, PANEL_CHANNELS, Encoding
from forerun.quantization.rounding import Blocks, round_to_q4_0, round_to_q8_0


class Format(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def block_bytes(self) -> int:
        """Of PANEL_CHANNELS x BLOCK_VALUES weights."""

    @property
    def staging(self) -> tuple[Encoding, int]:
        """The form of the activations that it multiplies, and its zero point."""

    def pack(self, matrix: NDArray[np.float32]) -> NDArray[np.uint8]:
        """[channels, inputs], whole panels and blocks -> [panels, bytes].

        Raises OverflowError if a value is beyond the format's range.
        """

    def unpack(self, panels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """[panels, bytes] -> [channels, inputs], padding included."""


def _narrow(values: NDArray[np.float32], dtype: Any) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        extremes = np.array([values.min(), values.max()]).astype(dtype).astype(np.float32)
    if not np.isfinite(extremes).all():
        raise OverflowError
    return values.astype(dtype, copy=False)


@dataclass(frozen=True)
class FloatFormat:
    """A panel is [inputs / run][channel][run]."""

    name: str
    dtype: Any
    run: int = 1

    @property
    def block_bytes(self) -> int:
        return PANEL_CHANNELS * BLOCK_VALUES * int(np.dtype(self.dtype).itemsize)

    @property
    def staging(self) -> tuple[Encoding, int]:
        return Encoding.STAGED_FLOAT, 0

    def pack(self, matrix: NDArray[np.float32]) -> NDArray[np.uint8]:
        runs = _narrow(matrix, self.dtype).view(f"u{self.run * np.dtype(self.dtype).itemsize}")
        panels = runs.reshape(-1, PANEL_CHANNELS, runs.shape[1]).transpose(0, 2, 1)
        return np.ascontiguousarray(panels).reshape(len(panels), -1).view(np.uint8)

    def unpack(self, panels: NDArray[np.uint8]) -> NDArray[np.float32]:
        values = panels.view(self.dtype).reshape(len(panels), -1, PANEL_CHANNELS, self.run)
        by_channel: NDArray[np.float32] = values.transpose(0, 2, 1, 3).astype(np.float32, order="C")
        return by_channel.reshape(len(panels) * PANEL_CHANNELS, -1)


@dataclass(frozen=True)
class BlockFormat:
    """weight = scale * (code - zero_point), with a float16 scale for each block of a channel.

    One block of a panel is scales [channel], then codes [line][channel][4 bytes].
    """

    name: str
    bits: int
    zero_point: int
    round: Callable[[NDArray[np.float32]], Blocks]

    @property
    def block_bytes(self) -> int:
        return PANEL_CHANNELS * (2 + BLOCK_VALUES * self.bits // 8)

    @property
    def staging(self) -> tuple[Encoding, int]:
        return Encoding.STAGED_INT8, self.zero_point

    def pack(self, matrix: NDArray[np.float32]) -> NDArray[np.uint8]:
        blocks = matrix.shape[1] // BLOCK_VALUES
        scales, codes = self.round(matrix.reshape(-1, PANEL_CHANNELS, blocks, BLOCK_VALUES))
        quads = codes.view(np.uint32)  # [panel, channel, block, 8]
        lines = quads if self.bits == 8 else quads[..., :4] | quads[..., 4:] << 4
        fields = (
            _narrow(scales, np.float16).transpose(0, 2, 1),
            lines.transpose(0, 2, 3, 1).reshape(len(lines), blocks, -1),
        )
        joined = np.concatenate([np.ascontiguousarray(f).view(np.uint8) for f in fields], axis=2)
        return joined.reshape(len(joined), -1)

    def unpack(self, panels: NDArray[np.uint8]) -> NDArray[np.float32]:
        blocks = panels.reshape(len(panels), -1, self.block_bytes)
        scales = blocks[..., : 2 * PANEL_CHANNELS].view(np.float16).astype(np.float32)
        lines = blocks[..., 2 * PANEL_CHANNELS :].reshape(*blocks.shape[:2], -1, PANEL_CHANNELS, 4)
        quads = lines if self.bits == 8 else np.concatenate([lines & 15, lines >> 4], axis=2)
        values = (quads.astype(np.float32) - self.zero_point) * scales[:, :, None, :, None]
        matrix: NDArray[np.float32] = values.transpose(0, 3, 1, 2, 4)
        return matrix.reshape(len(panels) * PANEL_CHANNELS, -1)


FLOAT_FORMATS: dict[str, Format] = {
    "float32": FloatFormat("float32", np.float32),
    "float16": FloatFormat("float16", np.float16),
    "bfloat16": FloatFormat("bfloat16", ml_dtypes.bfloat16, run=2),
}
QUANTIZED_FORMATS: dict[str, Format] = {
    "q8_0": BlockFormat("q8_0", bits=8, zero_point=128, round=round_to_q8_0),
    "q4_0": BlockFormat("q4_0", bits=4, zero_point=8, round=round_to_q4_0),
}
FORMATS = FLOAT_FORMATS | QUANTIZED_FORMATS


def panel_bytes(format: Format, columns: int) -> int:
    return -(-columns // BLOCK_VALUES) * format.block_bytes


def matrix_bytes(format: Format, channels: int, columns: int) -> int:
    return -(-channels // PANEL_CHANNELS) * panel_bytes(format, columns)


def pack_matrix(format: Format, matrix: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Pads with zeros to whole panels and blocks, and returns the panels' bytes."""
    padding = (0, -matrix.shape[0] % PANEL_CHANNELS), (0, -matrix.shape[1] % BLOCK_VALUES)
    padded = np.pad(matrix, padding) if padding != ((0, 0), (0, 0)) else matrix
    return format.pack(np.ascontiguousarray(padded)).reshape(-1)


def unpack_matrix(
    format: Format, data: NDArray[np.uint8], channels: int, columns: int
) -> NDArray[np.float32]:
    return format.unpack(data.reshape(-1, panel_bytes(format, columns)))[:channels, :columns]
