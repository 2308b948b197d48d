"""Defines how a graph names the tensors of a checkpoint."""

from __future__ import annotations

from typing import NamedTuple

Range = tuple[int, int]  # from the first, up to and without the second


class Shard(NamedTuple):
    """A Shard says where one rank's slice lies in a weight."""

    whole_shape: tuple[int, ...]
    first_row: int
    first_column: int


class Weight(NamedTuple):
    """A Weight names a tensor of the checkpoint: a matrix [channels, inputs] or a vector."""

    name: str
    shape: tuple[int, ...]
    # If it is only some rows of the tensor: its first, and the rows of the whole.
    first_row: int = 0
    stacked_rows: int = 0
    zero_centered: bool = False  # Hugging Face's checkpoints store it with 1 taken off.
    shard: Shard | None = None

    @property
    def whole(self) -> Weight:
        return self._replace(shape=self.shard.whole_shape, shard=None) if self.shard else self

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.stacked_rows or self.shape[0], *self.shape[1:]

    def sliced(self, rows: Range, columns: Range | None = None) -> Weight:
        """Returns one rank's slice of it."""
        sizes = [end - begin for begin, end in filter(None, (rows, columns))]
        shard = Shard(self.shape, rows[0], columns[0] if columns else 0)
        return self._replace(shape=(*sizes, *self.shape[len(sizes) :]), shard=shard)


# What an instruction reads besides buffers: a weight, or constants that the graph carries.
Operand = Weight | tuple[float, ...]
