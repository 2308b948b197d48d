"""Defines the ops in which each value comes from the same place of their inputs."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from forerun.graph.op import Call, Kernel, Narrow, Op, ReferenceContext, RowUse, Tensor, cast
from forerun.graph.weights import Range, Weight
from forerun.layout import Activation, Opcode


def activate(xp: Any, x: Tensor, activation: Activation, erf: Any = None) -> Tensor:
    wide = cast(x, xp.float32)
    if activation == Activation.GELU:
        result = wide / 2 * (1 + erf(wide * 0.7071067812))
    elif activation == Activation.GELU_TANH:
        result = wide / 2 * (1 + xp.tanh(0.7978845608 * (wide + 0.044715 * wide**3)))
    elif activation == Activation.TANH:
        result = xp.tanh(wide)
    elif activation == Activation.RELU_SQUARED:
        result = wide.clip(min=0) ** 2
    elif activation == Activation.RELU:
        result = wide.clip(min=0)
    else:
        result = (wide if activation == Activation.SILU else 1) / (1 + xp.exp(-wide.clip(min=-88)))
    return cast(result, x.dtype)


class Elementwise(Op):
    """An Elementwise op is sharded by taking the same columns of each of its inputs."""

    row_use = RowUse.OWN

    def split(self, ranks: int, *units: int) -> list[Range]:
        return next(iter(self.inputs().values())).split(ranks, *units)

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        return self.with_inputs(lambda x: narrow(x, columns))


@dataclass(eq=False)
class Activate(Elementwise):
    x: Op
    activation: Activation

    def reference(self, on: ReferenceContext) -> Kernel:
        return lambda _, x: activate(on.xp, x, self.activation, on.erf)

    def lower(self) -> Call:
        return Call(Opcode.ACTIVATE, input=self.x, activation=self.activation)


@dataclass(eq=False)
class Add(Elementwise):
    x: Op
    y: Op

    def reference(self, on: ReferenceContext) -> Kernel:
        return lambda _, x, y: x + y

    def lower(self) -> Call:
        return Call(Opcode.ADD, input=self.x, second=self.y)


@dataclass(eq=False)
class Multiply(Elementwise):
    x: Op
    y: Op

    def reference(self, on: ReferenceContext) -> Kernel:
        return lambda _, x, y: x * y

    def lower(self) -> Call:
        return Call(Opcode.MULTIPLY, input=self.x, second=self.y)


@dataclass(eq=False)
class Scale(Elementwise):
    x: Op
    factor: float

    def reference(self, on: ReferenceContext) -> Kernel:
        return lambda _, x: x * self.factor

    def lower(self) -> Call:
        return Call(Opcode.SCALE, input=self.x, scalar=self.factor)


@dataclass(eq=False)
class ScaleByWeight(Elementwise):
    x: Op
    factor: Weight  # of one value

    def reference(self, on: ReferenceContext) -> Kernel:
        factor = on.vector(self.factor)
        return lambda _, x: cast(x * factor, x.dtype)

    def lower(self) -> Call:
        return Call(Opcode.SCALE_BY_WEIGHT, input=self.x, weight=self.factor)


@dataclass(eq=False)
class Clamp(Elementwise):
    x: Op
    least: Weight  # of one value
    most: Weight

    def reference(self, on: ReferenceContext) -> Kernel:
        least, most = on.vector(self.least), on.vector(self.most)
        return lambda _, x: cast(x.clip(least, most), x.dtype)

    def lower(self) -> Call:
        return Call(Opcode.CLAMP, input=self.x, weight=self.least, bias=self.most)


@dataclass(eq=False)
class ClampedSwiglu(Elementwise):
    """Computes gpt-oss's gate, whose two inputs are kept within a limit."""

    gate: Op
    up: Op
    limit: float

    def reference(self, on: ReferenceContext) -> Kernel:
        def gated(_: object, gate: Tensor, up: Tensor) -> Tensor:
            gate, up = gate.clip(max=self.limit), up.clip(-self.limit, self.limit)
            return gate * activate(on.xp, gate * 1.702, Activation.SIGMOID) * (up + 1)

        return gated

    def lower(self) -> Call:
        return Call(Opcode.CLAMPED_SWIGLU, input=self.gate, second=self.up, scalar=self.limit)


@dataclass(eq=False)
class ScaleRows(Op):
    """Multiplies each row of `x` by that row's one value in `factors`."""

    x: Op
    factors: Op

    row_use = RowUse.OWN

    def reference(self, on: ReferenceContext) -> Kernel:
        return lambda _, x, factors: x * factors

    def lower(self) -> Call:
        return Call(Opcode.SCALE_ROWS, input=self.x, second=self.factors)


@dataclass(eq=False)
class Pad(Op):
    """Places `x` in `size` columns of zeros, from column `before` on."""

    x: Op
    before: int
    size: int

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.size

    def reference(self, on: ReferenceContext) -> Kernel:
        def pad(_: object, x: Tensor) -> Tensor:
            padded = on.xp.zeros((len(x), self.size), dtype=x.dtype, device=x.device)
            padded[:, self.before : self.before + self.x.width] = x
            return padded

        return pad

    def lower(self) -> Call:
        return Call(Opcode.PAD, input=self.x, size=self.before)


@dataclass(eq=False)
class Gather(Op):
    """Puts the columns of `x` in this order."""

    x: Op
    order: tuple[int, ...]

    row_use = RowUse.OWN

    def reference(self, on: ReferenceContext) -> Kernel:
        order = on.put(np.array(self.order))
        return lambda _, x: x[:, order]

    def lower(self) -> Call:
        return Call(Opcode.GATHER, input=self.x, weight=self.order)

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        own = self.order[slice(*columns)]
        if sorted(own) != list(range(*columns)):
            raise self.lacks("sharding rule for a cut inside the columns that it mixes")
        return replace(self, x=narrow(self.x, columns), order=tuple(i - columns[0] for i in own))


@dataclass(eq=False)
class Slice(Op):
    """Takes the columns [first, first + size) of `x`, or of each `period` of its columns."""

    x: Op
    first: int
    size: int
    period: int = 0

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.size * (self.x.width // self.period if self.period else 1)

    def reference(self, on: ReferenceContext) -> Kernel:
        def cut(_: object, x: Tensor) -> Tensor:
            periods = x.reshape(-1, self.period or self.x.width)
            return periods[:, self.first : self.first + self.size].reshape(len(x), -1)

        return cut

    def lower(self) -> Call:
        return Call(Opcode.SLICE, input=self.x, first=self.first, size=self.size, depth=self.period)

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        if not self.period or any(bound % self.size for bound in columns):
            raise self.lacks("sharding rule for a cut inside a period")
        begin, end = (bound // self.size * self.period for bound in columns)
        return self.with_inputs(lambda x: narrow(x, (begin, end)))


@dataclass(eq=False)
class Join(Op):
    """Puts together each of some heads, from its part of `x` and then its part of `y`."""

    x: Op
    y: Op
    heads: int = 1

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.x.width + self.y.width

    def reference(self, on: ReferenceContext) -> Kernel:
        def join(_: object, *parts: Tensor) -> Tensor:
            by_head = [part.reshape(len(part), self.heads, -1) for part in parts]
            return on.xp.concatenate(by_head, axis=2).reshape(-1, self.width)

        return join

    def lower(self) -> Call:
        return Call(Opcode.JOIN, input=self.x, second=self.y, size=self.heads)

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        first, end = (bound * self.heads // self.width for bound in columns)
        x, y = (
            narrow(part, (part.width // self.heads * first, part.width // self.heads * end))
            for part in (self.x, self.y)
        )
        return Join(x, y, end - first)


def concatenated(*parts: Op) -> Op:
    ends = list(accumulate(part.width for part in parts))
    padded: list[Op] = [Pad(x, end - x.width, ends[-1]) for x, end in zip(parts, ends, strict=True)]
    return reduce(Add, padded)
