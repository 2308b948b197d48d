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
from forerun.models.family import Naming
from forerun.quantization.blocks import floats_of

SHORTLIST = "shortlist"


def token_ids(folder: Folder, name: str, vocabulary: int) -> NDArray[np.int64] | None:
    """Returns the tensor that is a list of token ids, if the folder has it."""
    if name not in folder.names:
        return None
    ids = folder.whole(name)
    is_list = ids.ndim == 1 and ids.size and ids.dtype.kind in "iu"
    if not is_list or ids.min() < 0 or ids.max() >= vocabulary:
        raise ModelError(f"{folder.path}: {name} must be a list of ids below {vocabulary}")
    return ids.astype(np.int64)


class ShortlistedFolder(Folder):
    def __init__(self, folder: Path, vocabulary: int) -> None:
        super().__init__(folder, Naming())
        ids = token_ids(self, SHORTLIST, vocabulary)
        self.shortlist = None if ids is None else np.unique(ids)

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
