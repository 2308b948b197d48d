"""Pools a text's rows into its one result, in one order however they arrive."""

import math
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

from forerun.capabilities import Pooling


class Pooler:
    """Takes the rows that it wants, in order of position, and then holds the result."""

    def __init__(self, pooling: Pooling, length: int, dimensions: int | None = None) -> None:
        """Takes the model's `pooling`, with any changes that the request asks for."""
        self._pooling, self._length, self._dimensions = pooling, length, dimensions
        self.next_position = length - 1 if pooling.mode == "lasttoken" else 0
        self._total: NDArray[np.float64] | None = None
        self.result: NDArray[np.float32] | None = None

    def add(self, first: int, rows: NDArray[np.float32]) -> None:
        """Takes the rows from the position `first` on, which is `next_position`."""
        mode, self.next_position = self._pooling.mode, first + len(rows)
        terms = rows[: 1 if mode == "cls" else None].astype(np.float64)
        if mode == "weightedmean":
            terms *= np.arange(first + 1, self.next_position + 1)[:, None]
        join = np.maximum if mode == "max" else np.add
        if self._total is not None:
            terms[0] = join(self._total, terms[0])
        if mode != "cls" or not first:
            self._total = join.reduce(terms, axis=0)  # NumPy takes this axis row by row.
        if self.next_position == self._length and self._total is not None:
            finish = self._classification if self._pooling.labels else self._embedding
            with np.errstate(all="ignore"):  # The caller reports a result that is not finite.
                self.result = finish(self._total).astype(np.float32)

    def _classification(self, row: NDArray[np.float64]) -> NDArray[np.float64]:
        logits, sigmoids = np.split(row, 2)
        if self._pooling.activation != "softmax":
            return sigmoids if self._pooling.activation == "sigmoid" else logits
        exact = Context(prec=24, traps=[])  # The C library's exp() varies in the last bit.
        weights = [float(exact.exp(Decimal(each))) for each in (logits - logits.max()).tolist()]
        total = math.fsum(weights)
        return np.array([each / total for each in weights])

    def _embedding(self, total: NDArray[np.float64]) -> NDArray[np.float64]:
        pooling, count, total = self._pooling, self._length, total[: self._dimensions]
        if pooling.normalizes:
            divisor = max(math.sqrt(math.fsum((total * total).tolist())), 1e-12)
        else:
            divisors = {
                "mean": count,
                "mean_sqrt_len_tokens": math.sqrt(count),
                "weightedmean": count * (count + 1) / 2,
            }
            divisor = divisors.get(pooling.mode, 1)
        return (total / divisor)[: self._dimensions or pooling.truncate_dim or None]
