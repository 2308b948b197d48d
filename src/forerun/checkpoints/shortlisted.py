"""Reads a speculator's folder, and cuts its heads down to any shortlist of tokens that it has."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.folder import Folder
from forerun.checkpoints.source import RowReader
from forerun.errors import ModelError
from forerun.graph.weights import Weight
from forerun.quantization.blocks import floats_of

SHORTLIST = "shortlist"


class ShortlistedFolder(Folder):
    def __init__(self, folder: Path, vocabulary: int) -> None:
        super().__init__(folder)
        self.shortlist: NDArray[np.int64] | None = None
        if SHORTLIST in self.names:
            ids = self.whole(SHORTLIST)
            is_list = ids.ndim == 1 and ids.size and ids.dtype.kind in "iu"
            if not is_list or ids.min() < 0 or ids.max() >= vocabulary:
                raise ModelError(f"{folder}: {SHORTLIST} must be a list of ids below {vocabulary}")
            self.shortlist = np.unique(ids).astype(np.int64)

    @contextmanager
    def reading(self, weight: Weight) -> Iterator[RowReader]:
        with super().reading(weight) as read:
            ids = self.shortlist
            if ids is None or not weight.name.startswith("head."):
                yield read
            else:
                yield lambda begin, end: np.concatenate(
                    [floats_of(read(row, row + 1)) for row in ids[begin:end].tolist()]
                )
