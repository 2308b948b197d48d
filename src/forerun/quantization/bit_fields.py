"""Packs and unpacks small integers that share bytes."""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]  # [channel, unit, byte]


def fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Unpacks bit fields.

    Each `run` bytes hold `run` values in their lowest bits, the next `run` above, and so on.
    """
    runs = data.reshape(*data.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values: Bytes = runs >> shifts & np.uint8((1 << bits) - 1)
    return values.reshape(*data.shape[:2], -1)


def join_fields(values: Bytes, bits: int, run: int) -> Bytes:
    runs = (values & np.uint8((1 << bits) - 1)).reshape(*values.shape[:2], -1, 8 // bits, run)
    joined: Bytes = np.bitwise_or.reduce(runs << np.arange(0, 8, bits, dtype=np.uint8)[:, None], 3)
    return joined.reshape(*values.shape[:2], -1)
