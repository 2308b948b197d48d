"""Makes random weights in the kernels' layout, to measure a model without its checkpoint."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.checkpoints.packed import PackedLayout
from forerun.layout import PANEL_CHANNELS, Header
from forerun.machine import reserve_memory
from forerun.quantization import grids, ternary_grid
from forerun.quantization.blocks import SCHEMES, Blocks, Scheme
from forerun.quantization.formats import KERNEL_FORMATS, pack_matrix

PIECE_CHANNELS = 7 * PANEL_CHANNELS


def _random_blocks(scheme: Scheme, columns: int, generator: np.random.Generator) -> Blocks:
    """Draws quantized blocks directly, since rounding floats would take the native core."""
    shape, levels = (PIECE_CHANNELS, ceil_div(columns, scheme.unit_values)), 1 << scheme.bits
    scales = generator.uniform(0.5, 1.5, (*shape, 1)) / (levels * columns**0.5)
    if scheme.header == Header.EXPONENT:
        scales = 128 + np.log2(scales)
    lowest: dict[int, int] = {Header.ZERO: 7, Header.FP8: 56}  # The last is 1 in E4M3.
    codes = generator.integers(1, levels, (*shape, scheme.unit_values), np.uint8)
    if scheme.has_ternary_grid:
        codes = generator.integers(
            0, 256, (*shape, ternary_grid.unit_bytes(scheme.index_bits)), np.uint8
        )
    elif scheme.zero_point == 1:  # These codes stand for -1 to 1.
        codes = generator.integers(0, 2 // scheme.step + 1, codes.shape, np.uint8)
    elif scheme.index_bits:
        indices = generator.integers(
            0, 1 << scheme.index_bits, (*shape, scheme.unit_values * scheme.bits // 16)
        )
        codes = grids.join(indices, codes & 1, scheme.index_bits)
    factors = generator.integers(0, 2, (*shape, scheme.num_factors), np.int8)
    scales = (scales * [1, -levels / 2][: scheme.num_scales]).astype(scheme.scale_type)
    return Blocks(scheme, codes, scales, factors + np.int8(lowest.get(scheme.header, 1)))


def random_weights(layout: PackedLayout) -> NDArray[np.uint8]:
    """Returns random packed weights. A matrix repeats a few random panels, and takes the memory and
    the time of a real one.
    """
    memory = reserve_memory(layout.size, huge_pages=True)
    generator = np.random.default_rng(0)

    @cache
    def piece(format: str, columns: int) -> NDArray[np.uint8]:
        if scheme := SCHEMES.get(format):
            return pack_matrix(KERNEL_FORMATS[format], _random_blocks(scheme, columns, generator))
        values = generator.random((PIECE_CHANNELS, columns), np.float32) - np.float32(0.5)
        return pack_matrix(KERNEL_FORMATS[format], values / np.sqrt(np.float32(columns)))

    for weight, (begin, end) in layout.extents.items():
        if format := layout.formats.get(weight):
            panels = piece(format.name, weight.shape[1])
            if weight.is_sensitive:  # Repeated rows would have a token choose the same few experts.
                scores = generator.random(weight.shape, np.float32) - np.float32(0.5)
                panels = pack_matrix(format, scores / np.sqrt(np.float32(weight.shape[1])))
            for first in range(begin, end, panels.size):
                memory[first:end][: panels.size] = panels[: end - first]
        else:
            noise = generator.random(weight.num_values, np.float32)
            memory[begin:end].view(np.float32)[:] = 0.5 + noise
            memory[begin:end].view(np.float32)[:] *= -1 if weight.is_rate else 1
    return memory
