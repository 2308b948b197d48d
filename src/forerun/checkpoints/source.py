"""What the rest of Forerun sees of a model's files, whatever their format."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from forerun.graph.weights import Weight
from forerun.quantization.blocks import Rows
from forerun.settings import ModelConfig

RowReader = Callable[[int, int], Rows]  # Takes a range of a weight's rows.


class Checkpoint(Protocol):
    """Configs and tensors go by Hugging Face's names."""

    path: Path
    config: ModelConfig
    generation_config: dict[str, Any]

    @property
    def names(self) -> Collection[str]: ...

    @property
    def files(self) -> list[Path]:
        """Those that hold the tensors."""

    def stored_format(self, weight: Weight) -> str:
        """Raises unless the checkpoint has this weight, in its shape."""

    def check_unused(self, used: Collection[Weight]) -> None:
        """Warns of, or refuses, tensors that the model has no place for."""

    def reading(self, weight: Weight) -> AbstractContextManager[RowReader]:
        """What it has read does not stay in memory once it is closed."""


def fingerprint_of(file: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    return str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns
