"""Defines what an op declares about itself, so that no pass or backend has to guess it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.errors import ModelError
from forerun.graph.caches import KvCache
from forerun.graph.weights import Operand, Range, Weight
from forerun.layout import Opcode

Tensor = Any  # [rows, width], as an array of NumPy's or PyTorch's, or a plug-in's tensor
Kernel = Callable[..., Tensor]  # Takes the step's rows, then the op's inputs.
Narrow = Callable[["Op", Range], "Op"]  # Gives the op that computes some columns of another.


class UnsupportedOpError(ModelError):
    """An op lacks something that a pass or a backend needs. The message names both."""


class RowUse(Enum):
    """Says which rows of its inputs an op needs."""

    OWN = auto()  # A result row comes from the same input row alone, so any rows will do.
    OWN_PLACE = auto()  # The same, but it may use that row's position and its sequence's cache.
    EVERY_TOKEN = auto()  # It uses other rows, or writes a cache, so it needs them all.


class ReferenceContext(Protocol):
    """Provides what an op's reference computes with."""

    xp: Any  # NumPy or PyTorch. Use only calls that mean the same in both.

    def erf(self, x: Tensor) -> Tensor: ...

    def put(self, array: NDArray[Any]) -> Tensor:
        """Returns the array on the device, in the type that it has."""

    def vector(self, weight: Weight) -> Tensor:
        """Returns a vector of the checkpoint, in float32."""

    def matrix(self, weight: Weight) -> Any:
        """Returns a matrix of the checkpoint, which has `times(x)` and `rows(indices)`."""

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Returns the function as one kernel where the device can fuse it, or else as it is."""


@runtime_checkable
class CachingKernel(Protocol):
    """A CachingKernel keeps something of a sequence from step to step."""

    def cache_parts(self, group: int | None, index: int) -> list[Tensor]:
        """Returns views of its part of a page of a cache group, or for None of a state's slot."""


class Call:
    """A Call is an instruction whose fields still hold ops, weights and caches, not indices."""

    def __init__(self, opcode: Opcode, **fields: Op | Operand | KvCache | float | None) -> None:
        self.opcode, self.fields = opcode, fields


@dataclass(eq=False)
class Op:
    """An op stands for its result, float32 [rows, width]. docs/kernels.md shows how to add one.

    Ops compare by identity and never change: a pass makes new ones. The fields that hold ops,
    weights and caches are its inputs, weights and caches.
    """

    row_use: ClassVar[RowUse]
    custom_op = "Elementwise"  # the name by which users choose its kernel

    width: int = field(init=False)  # 0 if its result is only what it writes to a cache
    selected: bool = field(init=False)  # It has only the rows that the step wants results for.

    def __post_init__(self) -> None:
        self._inputs = {name: value for name, value in vars(self).items() if isinstance(value, Op)}
        self.width = self.result_width()
        self.selected = any(op.selected for op in self._inputs.values())

    def result_width(self) -> int:
        return next(iter(self._inputs.values())).width

    def inputs(self) -> dict[str, Op]:
        return self._inputs

    def weights(self) -> list[Weight]:
        return [value for value in vars(self).values() if isinstance(value, Weight)]

    def caches(self) -> list[KvCache]:
        return [value for value in vars(self).values() if isinstance(value, KvCache)]

    def with_inputs(self, change: Callable[[Op], Op]) -> Self:
        """Returns the op that reads change(x) for each input x. If none changes, that is itself."""
        inputs: dict[str, Any] = {name: change(x) for name, x in self._inputs.items()}
        return self if inputs == self._inputs else replace(self, **inputs)

    def needs_every_token(self, knows_places: bool = False) -> bool:
        """`knows_places` says that the backend can tell the position of a selected row."""
        if not hasattr(self, "row_use"):
            raise self.lacks("row_use")
        is_placed = knows_places and self.row_use is RowUse.OWN_PLACE
        return self.row_use is not RowUse.OWN and not is_placed

    def reference(self, on: ReferenceContext) -> Kernel:
        """Returns its definition, which the eager backend runs and the kernels are tested by."""
        raise self.lacks("reference")

    def lower(self) -> Call | None:
        """Returns the instruction that computes it, or None if it takes none."""
        raise self.lacks("lowering")

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        """Returns the op that computes only these columns of its result, for one rank."""
        raise self.lacks("sharding rule")

    def split(self, ranks: int, *units: int) -> list[Range]:
        """Returns each rank's columns, in the first of the units of which there are enough."""
        if ranks > self.width:
            raise ValueError(f"a layer of {self.width} channels is too small for {ranks} ranks")
        return shares(self.width, ranks, *units)

    def lacks(self, what: str) -> UnsupportedOpError:
        return UnsupportedOpError(f"the op {type(self).__name__} declares no {what}")


def shares(total: int, count: int, *units: int) -> list[Range]:
    """Returns nearly equal ranges, in the first of the units of which there are enough."""
    unit = next((each for each in units if total > each * (count - 1)), 1)
    pieces = ceil_div(total, unit)
    return list(pairwise(min(ceil_div(pieces * i, count) * unit, total) for i in range(count + 1)))


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x.astype(dtype, copy=False) if isinstance(x, np.ndarray) else x.to(dtype)


def with_bias(kernel: Kernel, bias: Weight | None, on: ReferenceContext) -> Kernel:
    """Returns a reference that adds any bias to each run of len(bias) columns of another's."""
    if bias is None:
        return kernel
    values = on.vector(bias)

    def biased(rows: Any, x: Tensor) -> Tensor:
        result = kernel(rows, x)
        return (result.reshape(-1, len(values)) + cast(values, result.dtype)).reshape(result.shape)

    return biased
