"""Stores the weights of IQ1, where each eight are an entry of a grid of -1, 0 and 1, plus or minus
an eighth.

In eighths, such a weight is 2 * code - 9 for a code of four bits. The kernels' grid has GGML's
2,048 entries raised, and then the same lowered, so the twelfth bit of an index chooses the sign.
A channel's unit is words of four bytes, which lie in a panel as lines do:

    for each block    the low bytes of its four indices, in the order 0, 2, 1, 3
    for each plane    some higher bits of those, in the same bytes, one block above another

IQ1_S has only one twelfth bit for a block, and keeps that beside the block's factor.
csrc/kernels/block_codes.h reads this.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.layout import UNIT_BLOCKS
from forerun.quantization import grids
from forerun.quantization.bit_fields import Bytes, join_fields

# By the bits that are stored of an index: the lowest bit and the width of each field of it.
FIELDS = {11: [(0, 8), (8, 2), (10, 1)], 12: [(0, 8), (8, 4)]}


@cache
def codes() -> NDArray[np.uint8]:
    """Returns the grid as [entry, value]."""
    lowered = grids.magnitudes("iq1_s") << 2
    return np.concatenate([lowered | 1, lowered])


@cache
def entries() -> NDArray[np.uint16]:
    """Returns the grid for the kernels. Of an entry's four bytes, byte k has values k and 4 + k."""
    return join_fields(codes()[None], 4, 4).reshape(-1).view(np.uint16)


def unit_bytes(index_bits: int) -> int:
    return UNIT_BLOCKS * 4 * index_bits // 8


def join(indices: NDArray[Any], index_bits: int) -> Bytes:
    """Returns the bytes of [channel, unit, index]."""
    ordered = indices.reshape(*indices.shape[:2], -1, 4)[..., grids.ORDER].reshape(indices.shape)
    parts = (((ordered >> low).astype(np.uint8), width) for low, width in FIELDS[index_bits])
    return np.concatenate([join_fields(part, width, 4) for part, width in parts], axis=2)


def split(data: Any, index_bits: int, xp: Any) -> Any:
    """Returns the indices that `join` took as [channel, unit, block, 4], on NumPy or PyTorch."""
    shape = data.shape[:2]
    lines = xp.asarray(data, dtype=xp.int32, device=data.device).reshape(*shape, -1, 4)
    indices: Any = 0
    for low, width in FIELDS[index_bits]:  # A field of a unit takes as many lines as it has bits.
        own = lines[:, :, low : low + width]
        blocks = xp.stack([own >> shift & (1 << width) - 1 for shift in range(0, 8, width)], axis=3)
        indices = blocks.reshape(*shape, UNIT_BLOCKS, 4) << low | indices
    return indices[..., grids.ORDER]
