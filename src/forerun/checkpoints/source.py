"""Defines what the rest of Forerun sees of a model's files, whatever their format."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from forerun.checkpoints.model_file import ModelFile
from forerun.graph.weights import Weight
from forerun.model_config import ModelConfig
from forerun.quantization.blocks import Rows

RowReader = Callable[[int, int], Rows]  # It takes a range of a weight's rows.


class Checkpoint(Protocol):
    """A Checkpoint gives a model's config and tensors, under Hugging Face's names."""

    path: Path
    config: ModelConfig
    generation_config: dict[str, Any]

    @property
    def names(self) -> Collection[str]: ...

    @property
    def files(self) -> list[ModelFile]:
        """Returns the files that hold the tensors, as they were when it was opened."""

    def stored_format(self, weight: Weight) -> str:
        """Returns a weight's stored format, and raises if it is missing or has another shape."""

    def check_unused(self, used: Collection[Weight]) -> None:
        """Refuses tensors that the model has no place for, unless they are harmless."""

    def reading(self, weight: Weight) -> AbstractContextManager[RowReader]:
        """Opens a reader of the rows of one of a weight's `parts`.

        What it has read leaves memory once it is closed.
        """


def has_shape(found: tuple[int, ...], shape: tuple[int, ...], is_reshaped: bool = False) -> bool:
    """Says whether a tensor can stand for one of this shape. A vector may be stored as a table, and
    a matrix of one row as a vector.
    """
    if is_reshaped:
        return math.prod(found) == math.prod(shape)
    return shape in (found, (1, *found), (math.prod(found),))


def expert_count_fault(weight: Weight, found: tuple[int, ...]) -> str:
    """Returns the end of a message about a wrong shape, if the number of experts is its cause."""
    wanted = weight.experts if len(found) > len(weight.shape) else 0
    wanted = weight.shape[0] if weight.name.endswith(".mlp.gate.weight") else wanted
    if not wanted or found[:1] in ((), (wanted,)):
        return ""
    return f": it has {found[0]} experts, and not {wanted}"
