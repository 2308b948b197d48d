"""Reads the parts of a stored tensor that are asked for, and no others."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.model_file import ModelFile


@dataclass(frozen=True)
class FileArray:
    """A FileArray is an array that lies in a file. Indexing it reads the rows that are needed."""

    file: ModelFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None = None  # in bytes, if its values do not lie in order

    def __len__(self) -> int:
        return self.shape[0]

    def read(self) -> NDArray[Any]:
        """Returns all of it."""
        if not all(self.shape):
            return np.empty(self.shape, self.dtype)
        size = math.prod(self.shape) * self.dtype.itemsize
        if self.strides:
            last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
            size = last + self.dtype.itemsize
        data = self.file.read(self.offset, size)
        return np.ndarray(self.shape, self.dtype, data, strides=self.strides)

    def __getitem__(self, rows: slice | NDArray[np.intp] | tuple[Any, ...]) -> NDArray[Any]:
        """Returns a range of its rows, or those with these numbers. Indices for `at` may lead."""
        if isinstance(rows, tuple):
            return self.at(*rows[:-1])[rows[-1]]
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        first, end = (int(numbers.min()), int(numbers.max()) + 1) if numbers.size else (0, 0)
        if first < 0 or end > len(self):
            raise IndexError(f"rows {first} to {end} are not among {len(self)}")
        shape = end - first, *self.shape[1:]
        values = replace(self, offset=self._offset_of(first), shape=shape).read()
        is_in_order = np.array_equal(numbers, np.arange(first, end))
        return values if is_in_order else values[numbers - first]

    def scattered(self, numbers: NDArray[np.int64]) -> NDArray[Any]:
        """Returns these rows, and reads none between them. Its values must be in order."""
        assert not self.strides
        size = self._offset_of(1) - self.offset
        data = self.file.gather((self.offset + size * numbers).tolist(), size)
        return data.view(self.dtype).reshape(-1, *self.shape[1:])

    def at(self, *indices: int) -> "FileArray":
        """Returns one entry of its first axes, such as an expert's matrix, without reading it."""
        part = self
        for index in indices:
            offset, strides = part._offset_of(index), part.strides and part.strides[1:]
            part = replace(part, offset=offset, shape=part.shape[1:], strides=strides)
        return part

    def reshape(self, *shape: int) -> "FileArray":
        """Returns it in another shape, in which one size may be -1. Its values must be in order."""
        assert not self.strides
        return replace(self, shape=np.broadcast_to(0, self.shape).reshape(shape).shape)

    def transposed(self) -> "FileArray":
        """Returns a matrix with its rows as columns, without reading it."""
        strides = self.strides or (self.shape[1] * self.dtype.itemsize, self.dtype.itemsize)
        return replace(self, shape=self.shape[::-1], strides=strides[::-1])

    def _offset_of(self, row: int) -> int:
        in_order = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self.offset + row * (self.strides[0] if self.strides else in_order)
