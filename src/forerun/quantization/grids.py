"""Stores the weights of IQ2 and IQ3, which are signs and entries of a grid of magnitudes.

An entry has 16 bits: eight magnitudes of 2 bits, or four of 4. A channel's unit is words of four
bytes, which lie in a panel as lines do:

    for each block    its signs: bit q of byte k belongs to input 4q + k
                      the low bytes of its indices, each four in the order 0, 2, 1, 3
    if indices need   the high bits of one index after another, the first lowest

csrc/kernels/block_codes.h reads this.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.layout import BLOCK_VALUES, UNIT_BLOCKS

NO_GRID = np.empty(0, np.uint16)
ORDER = [0, 2, 1, 3]  # It is its own inverse.


@cache
def magnitudes(name: str) -> NDArray[np.uint8]:
    """Returns a format's grid from the `gguf` package: [entry, value], each a magnitude's rank."""
    import gguf.quants

    kind = getattr(gguf.quants, name.removesuffix("_grid").upper())
    kind.init_grid()
    return np.array(np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)), np.uint8)


@cache
def entries(name: str) -> NDArray[np.uint16]:
    """Returns the grid for the kernels. Nibble ORDER[k] has value k, and value 4 + k above it."""
    quads = magnitudes(name).reshape(len(magnitudes(name)), -1, 4).astype(np.uint16)
    shifts = 4 * np.array(ORDER) + 2 * np.arange(quads.shape[1])[:, None]
    packed: NDArray[np.uint16] = (quads << shifts).sum(axis=(1, 2)).astype(np.uint16)
    return packed


def unit_bytes(bits: int, index_bits: int) -> int:
    return UNIT_BLOCKS * 4 + 2 * bits * index_bits


def join(indices: NDArray[Any], signs: NDArray[np.uint8], index_bits: int) -> NDArray[np.uint8]:
    """Returns the bytes of [channel, unit, index] and of [channel, unit, value] signs."""
    blocks = *indices.shape[:2], UNIT_BLOCKS
    by_byte = signs.reshape(*blocks, 8, 4).swapaxes(3, 4)
    sign_bytes = np.packbits(np.ascontiguousarray(by_byte).reshape(*blocks, -1), 3, "little")
    words = indices.reshape(*blocks, -1, 4)
    low = words[..., ORDER].astype(np.uint8).reshape(*blocks, -1)
    parts = [np.concatenate([sign_bytes, low], axis=3).reshape(*blocks[:2], -1)]
    if index_bits > 8:
        high = indices[..., None] >> np.arange(8, index_bits) & 1
        parts.append(np.packbits(high.reshape(*blocks[:2], -1), 2, "little"))
    return np.concatenate(parts, axis=2)


def from_codes(name: str, codes: NDArray[np.uint8], index_bits: int) -> NDArray[np.uint8]:
    """Returns what `join` does, for whole codes of four bits that came from a format's grid."""
    places = 8 ** np.arange(4, dtype=np.uint16)
    index_of = np.zeros(8**4, np.uint16)
    index_of[magnitudes(name) @ places] = np.arange(1 << index_bits)
    indices = index_of[(codes & 7).reshape(*codes.shape[:2], -1, 4) @ places]
    return join(indices, codes >> np.uint8(3), index_bits)


def split(data: Any, bits: int, index_bits: int, xp: Any) -> tuple[Any, Any]:
    """Returns the indices and the signs that `join` took, on NumPy or PyTorch."""
    end, shape = UNIT_BLOCKS * (4 + 2 * bits), data.shape[:2]
    blocks = data[..., :end].reshape(*shape, UNIT_BLOCKS, -1, 4)
    signs = xp.stack([blocks[:, :, :, 0] >> quad & 1 for quad in range(BLOCK_VALUES // 4)], axis=3)
    indices = xp.asarray(blocks[:, :, :, 1:][..., ORDER], dtype=xp.int32, device=data.device)
    if index_bits > 8:
        high = xp.asarray(data[..., end:], dtype=xp.int32, device=data.device)
        width = index_bits - 8
        fields = [high >> shift & (1 << width) - 1 for shift in range(0, 8, width)]
        indices = indices | xp.stack(fields, axis=3).reshape(indices.shape) << 8
    return indices.reshape(*shape, -1), signs.reshape(*shape, -1)
