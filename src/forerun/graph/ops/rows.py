"""Defines the ops that bring rows into a graph, choose among them, or join those of all ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from forerun.graph.op import Call, Kernel, Op, ReferenceContext, RowUse, Tensor
from forerun.graph.weights import Weight
from forerun.layout import Opcode


@dataclass(eq=False)
class Input(Op):
    """Stands for the rows that come with the step, under this name."""

    name: str
    size: int

    row_use = RowUse.EVERY_TOKEN

    def result_width(self) -> int:
        return self.size

    def lower(self) -> None:
        return None


@dataclass(eq=False)
class NgramRows(Input):
    """Stands for the rows of a table that hashes of each token and those before it name.

    The table is too large to pack or to upload, so the host reads those rows from its file. Its
    `name` is that of the module that holds it.
    """

    longest: int  # It hashes the last 2 tokens, the last 3, and so on up to so many.
    heads: int  # the rows that each of those hashes names
    filler: int  # This token ends a text, and stands for all that come before one.


@dataclass(eq=False)
class Constant(Op):
    """Gives every row these values."""

    values: tuple[float, ...]

    row_use = RowUse.EVERY_TOKEN

    def result_width(self) -> int:
        return len(self.values)

    def lower(self) -> Call:
        return Call(Opcode.CONSTANT, weight=self.values)


@dataclass(eq=False)
class Embed(Op):
    """Looks up each token's row of the table."""

    table: Weight

    row_use, custom_op = RowUse.EVERY_TOKEN, "Embedding"

    def result_width(self) -> int:
        return self.table.shape[1]

    def reference(self, on: ReferenceContext) -> Kernel:
        table = on.matrix(self.table)
        return lambda rows: table.rows(rows.tokens)

    def lower(self) -> Call:
        return Call(Opcode.EMBED, weight=self.table)


@dataclass(eq=False)
class Lookup(Op):
    """Looks up the row of the table that one column of `indices` names, counting from `first`."""

    table: Weight
    indices: Op
    column: int = 0
    first: int = 0

    row_use = RowUse.EVERY_TOKEN

    def result_width(self) -> int:
        return self.table.shape[1]

    def reference(self, on: ReferenceContext) -> Kernel:
        table, last = on.matrix(self.table), self.table.shape[0] - 1

        def look_up(rows: Any, _: Tensor) -> Tensor:
            assert isinstance(self.indices, Input)  # A device's 16-bit copy would be rounded.
            indices = rows.step.input(self.indices.name, self.indices.width)
            named = indices[: len(rows.tokens), self.column]
            return table.rows((named.astype(np.int64) + self.first).clip(self.first, last))

        return look_up

    def lower(self) -> Call:
        return Call(
            Opcode.LOOKUP, input=self.indices, weight=self.table, size=self.column, first=self.first
        )


@dataclass(eq=False)
class Select(Op):
    """Keeps the rows of `x` that the step wants results for."""

    x: Op

    row_use = RowUse.EVERY_TOKEN

    def __post_init__(self) -> None:
        super().__post_init__()
        self.selected = True

    def reference(self, on: ReferenceContext) -> Kernel:
        return lambda rows, x: x[on.put(rows.selected)]

    def lower(self) -> Call:
        return Call(Opcode.SELECT, input=self.x)


@dataclass(eq=False)
class AllReduce(Op):
    """Adds up every rank's `x`, in rank order."""

    x: Op

    row_use, custom_op = RowUse.OWN, "AllReduce"

    def lower(self) -> Call:
        return Call(Opcode.ALL_REDUCE, input=self.x)
