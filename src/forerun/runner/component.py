"""Defines what a model, an image encoder and a drafter share before any weight is read."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.dummy import random_weights
from forerun.checkpoints.packed import PackedLayout, WeightFile
from forerun.checkpoints.slices import stored_format
from forerun.checkpoints.source import Checkpoint
from forerun.graph.weights import Weight
from forerun.quantization.choice import choose_format


@dataclass(frozen=True)
class Component:
    """A Component is a checkpoint, and the layout that its graphs' weights are packed in."""

    name: str
    checkpoint: Checkpoint
    layout: PackedLayout
    is_dummy: bool  # Its weights are random, and only its config is read.

    @property
    def format_name(self) -> str:
        """Returns the format of most matrices."""
        formats = self.layout.formats.items()
        names = (each.name for weight, each in formats if not weight.is_sensitive)
        return Counter(names).most_common(1)[0][0]

    def packed_weights(self, threads: int, is_paged: bool = False) -> NDArray[np.uint8]:
        if self.is_dummy:
            return random_weights(self.layout)
        label = f"{Path(self.name).resolve().name}-{self.format_name}"
        return WeightFile(label, self.checkpoint, self.layout).map(threads, is_paged)


def stored_formats(checkpoint: Checkpoint, weights: Iterable[Weight]) -> dict[Weight, str]:
    """Returns each weight's format in a checkpoint, and raises if one is missing or misshapen."""
    return {weight: stored_format(checkpoint, weight) for weight in weights}


def choose_layout(
    stored: dict[Weight, str], dtype: str, quantization: str | None, head: Weight | None = None
) -> PackedLayout:
    """Lays weights out in the order of `stored`, and chooses a format for each matrix.

    Vectors stay float32.
    """
    formats = {
        w: choose_format(
            format, dtype, None if w.is_sensitive else quantization, w.shape[1], w == head
        )
        for w, format in stored.items()
        if len(w.shape) == 2
    }
    return PackedLayout.of(list(stored), formats)
