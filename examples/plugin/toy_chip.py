"""A plug-in for a chip that has only a few ops so far. NumPy plays the chip.

pip install examples/plugin
forerun check-device toychip
forerun generate HuggingFaceTB/SmolLM2-135M-Instruct "The sky is" --device toychip
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.devices import Device

Floats = NDArray[np.float32]


class OnChip:
    """A tensor in the chip's memory. Forerun can do nothing with it but hand it back."""

    def __init__(self, values: NDArray[Any], dtype: str) -> None:
        self._values, self.dtype = values.astype(dtype), dtype

    def read(self) -> Floats:
        return self._values.astype(np.float32)


def rms_norm(x: OnChip, gains: OnChip, epsilon: float) -> OnChip:
    values, factors = x.read(), gains.read()
    groups = values.reshape(-1, len(factors))
    groups = groups * factors / np.sqrt(np.square(groups).mean(1, keepdims=True) + epsilon)
    return OnChip(groups.reshape(values.shape), x.dtype)


def silu_and_mul(gate: OnChip, up: OnChip) -> OnChip:
    half = gate.read() / 2
    return OnChip(half * (1 + np.tanh(half)) * up.read(), up.dtype)


class Attention:
    """One layer's, with its part of the cache."""

    def __init__(self, pages: int, page_size: int, heads: int, head_dim: int, dtype: str) -> None:
        self._cache = np.empty((2, pages, page_size, heads, head_dim), np.float16)
        self._dtype = dtype

    def copy_page(self, source: int, target: int) -> None:
        self._cache[:, target] = self._cache[:, source]

    def attend(
        self,
        queries: OnChip,
        keys: OnChip,
        values: OnChip,
        spans: Sequence[tuple[int, int, Sequence[int]]],
        scale: float,
        window: int,
    ) -> OnChip:
        page_size, heads, size = self._cache.shape[2:]
        new = np.stack([keys.read(), values.read()], 1).reshape(-1, 2, heads, size)
        grouped = queries.read().reshape(len(new), heads, -1, size)
        rows = [(start + i, np.array(pages)) for start, count, pages in spans for i in range(count)]
        for row, (position, pages) in enumerate(rows):
            self._cache[:, pages[position // page_size], position % page_size] = new[row]
            seen = np.arange(position + 1)[-window:]
            old = self._cache[:, pages[seen // page_size], seen % page_size].astype(np.float32)
            scores = grouped[row] @ old[0].transpose(1, 2, 0) * scale
            shares = np.exp(scores - scores.max(2, keepdims=True))
            grouped[row] = shares @ old[1].transpose(1, 0, 2) / shares.sum(2, keepdims=True)
        return OnChip(grouped.reshape(len(new), -1), self._dtype)


class ToyChip(Device):
    dtypes = ("float32", "float16")
    block_size = 64

    def __init__(self) -> None:
        self.ops = {"RMSNorm": rms_norm, "SiluAndMul": silu_and_mul, "Attention": Attention}

    def upload(self, array: Floats, dtype: str) -> OnChip:
        return OnChip(array, dtype)

    def download(self, tensor: OnChip) -> Floats:
        return tensor.read()
