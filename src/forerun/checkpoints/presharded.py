"""Reads a folder of model{rank}-mp{world}.safetensors as if its tensors were whole."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from forerun.arithmetic import ceil_div
from forerun.checkpoints.folder import ConfigOnly, Folder
from forerun.checkpoints.source import RowReader
from forerun.errors import ModelError
from forerun.graph.weights import Weight
from forerun.models.family import Naming
from forerun.quantization.blocks import Rows, floats_of


def rank_files(folder: Path) -> tuple[int, dict[int, Path]]:
    """Returns the world size and the files by rank, of the set with the fewest files missing."""
    sets: defaultdict[int, dict[int, Path]] = defaultdict(dict)
    for file in sorted(folder.glob("model*-mp*.safetensors")):
        match = re.fullmatch(r"model(\d+)-mp(\d+)", file.stem)
        if match and int(match[1]) < int(match[2]):
            sets[int(match[2])][int(match[1])] = file
    return min(sets.items(), key=lambda each: each[0] - len(each[1]), default=(0, {}))


class Presharded(ConfigOnly):
    """Reads a presharded folder for any number of ranks. A file that nothing is read from need not
    be there.
    """

    def __init__(self, folder: Path, naming: Naming) -> None:
        super().__init__(folder)
        self._world, files = rank_files(folder)
        self._ranks = {rank: Folder(folder, naming, [file]) for rank, file in files.items()}
        self.files = [file for each in self._ranks.values() for file in each.files]
        self._any = next(iter(self._ranks.values()))

    @property
    def names(self) -> Collection[str]:
        return self._any.names

    def check_unused(self, used: Collection[Weight]) -> None:
        self._any.config = self.config  # Only this one has the user's overrides.
        self._any.check_unused(used)

    def stored_format(self, weight: Weight) -> str:
        piece = self._piece(weight)
        return [each.stored_format(piece) for each in self._ranks.values()][-1]

    @contextmanager
    def reading(self, weight: Weight) -> Iterator[RowReader]:
        """Yields a reader of a weight's rows. With a `shard`, the rows are still those of the
        whole, and columns outside the shard may be zeros.
        """
        whole, piece = weight.whole, self._piece(weight.whole)
        first_column = weight.shard.first_column if weight.shard else 0
        first_row = weight.shard.first_row if weight.shard else 0
        axis = int(piece.shape[1:] != whole.shape[1:])
        size, begin = piece.shape[axis], (first_row, first_column)[axis]
        needed = range(begin // size, ceil_div(begin + weight.shape[axis], size))
        with ExitStack() as stack:
            if piece == whole:
                yield stack.enter_context(self._any.reading(whole))
                return
            if missing := [rank for rank in needed if rank not in self._ranks]:
                name = f"model{missing[0]}-mp{self._world}.safetensors"
                raise ModelError(f"{self.path} lacks {name}, which has a part of {weight.name}")
            readers = {r: stack.enter_context(self._ranks[r].reading(piece)) for r in needed}

            def read(top: int, bottom: int) -> Rows:
                rows = np.zeros((bottom - top, *whole.shape[1:]), np.float32)
                for rank, reader in readers.items():
                    at = rank * size
                    if axis:
                        rows[:, at : at + size] = floats_of(reader(top, bottom))
                    elif (low := max(top, at)) < (high := min(bottom, at + size)):
                        rows[low - top : high - top] = floats_of(reader(low - at, high - at))
                return rows

            yield read

    def _piece(self, weight: Weight) -> Weight:
        """Returns a weight as one file has it. Of a stacked tensor, a file has its slice of each
        matrix in turn.
        """
        if weight.experts or weight.is_sensitive or weight.run:
            raise ModelError(
                f"{self.path}: a pre-sharded folder cannot hold experts or recurrent layers"
            )
        world, (rows, *columns) = self._world, weight.shape
        stored = self._any.stored_shape(weight)
        if stored == weight.stored_shape:
            return weight
        if columns and stored == (rows, columns[0] / world):
            return weight._replace(shape=stored)
        if rows % world or stored != (weight.stored_shape[0] / world, *columns):
            raise ModelError(
                f"{self._any.files[0]}: {weight.name} has the shape {list(stored)}, which is not "
                f"one of {world} equal slices of {list(weight.stored_shape)}"
            )
        return weight._replace(
            shape=(rows // world, *columns),
            first_row=weight.first_row // world,
            stacked_rows=weight.stacked_rows // world,
        )
