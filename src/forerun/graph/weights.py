"""Defines how a graph names the tensors of a checkpoint."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

Range = tuple[int, int]  # from the first, up to and without the second


class Shard(NamedTuple):
    """A Shard says where one rank's slice lies in a weight."""

    whole_shape: tuple[int, ...]
    first_row: int
    first_column: int
    whole_experts: int = 0
    first_expert: int = 0


class Cut(NamedTuple):
    """A Cut says where each head's matrix lies in a larger one, which has a run of rows a head."""

    name: str
    shape: tuple[int, int]
    first_row: int  # within a head's run
    is_transposed: bool = False


class Weight(NamedTuple):
    """A Weight names a tensor of the checkpoint: a matrix [channels, inputs] or a vector."""

    name: str
    shape: tuple[int, ...]
    # If it is only some rows of the tensor: its first, and the rows of the whole.
    first_row: int = 0
    stacked_rows: int = 0
    zero_centered: bool = False  # Hugging Face's checkpoints store it with 1 taken off.
    shard: Shard | None = None
    experts: int = 0  # If not 0, it is a tensor of this shape for each of these experts.
    expert: int | None = None  # It is only this one of them.
    is_sensitive: bool = False  # It is never quantized: it is small, and routes or gates much.
    is_rate: bool = False  # Hugging Face's checkpoints store the logarithm of its negation.
    run: int = 0  # GGUF files store this vector as a table, whose rows have this length.
    is_sorted: bool = False  # Its columns are in the order of their groups, which act-order mixes.
    is_reshaped: bool = False  # Files store its values in this order, but in another shape.
    is_bound: bool = False  # It may be infinite, and then the largest float stands for that.
    cut: Cut | None = None  # if the checkpoint has no tensor of its name

    @property
    def source(self) -> Weight:
        """Returns the weight that the checkpoint has for it."""
        return Weight(self.cut.name, self.cut.shape) if self.cut else self

    @property
    def whole(self) -> Weight:
        if self.shard is None:
            return self
        shape, _, _, experts, first = self.shard
        expert = None if self.expert is None else first + self.expert
        return self._replace(shape=shape, shard=None, experts=experts, expert=expert)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.stacked_rows or self.shape[0], *self.shape[1:]
        return (self.experts, *shape) if self.experts else shape

    @property
    def num_values(self) -> int:
        return prod(self.shape) * max(1, self.experts)

    def parts(self) -> list[Weight]:
        """Returns each expert's tensor, or else the weight itself."""
        return [self._replace(expert=index) for index in range(self.experts)] or [self]

    def sliced(self, rows: Range, columns: Range | None = None) -> Weight:
        """Returns one rank's slice of it, or of each of its experts."""
        sizes = [end - begin for begin, end in filter(None, (rows, columns))]
        shard = Shard(self.shape, rows[0], columns[0] if columns else 0, self.experts)
        return self._replace(shape=(*sizes, *self.shape[len(sizes) :]), shard=shard)

    def of_experts(self, experts: Range) -> Weight:
        """Returns one rank's experts, whole."""
        shard = Shard(self.shape, 0, 0, self.experts, experts[0])
        return self._replace(experts=experts[1] - experts[0], shard=shard)


# What an instruction reads besides buffers: a weight, or constants that the graph carries.
Operand = Weight | tuple[float, ...]
