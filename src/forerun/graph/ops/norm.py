"""Defines the ops that normalize rows: RMSNorm in its forms, and LayerNorm."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forerun.graph import op
from forerun.graph.ops.elementwise import Pad, Slice
from forerun.graph.ops.rows import AllReduce
from forerun.graph.weights import Range, Weight
from forerun.layout import Opcode


def rms_norm(xp: Any, x: op.Tensor, weight: op.Tensor, epsilon: float) -> op.Tensor:
    groups = op.cast(x, xp.float32).reshape(-1, weight.shape[0])
    groups = groups / xp.sqrt((groups * groups).mean(axis=1, keepdims=True) + epsilon) * weight
    return op.cast(groups.reshape(x.shape), x.dtype)


def _reference(on: op.ReferenceContext, weight: op.Tensor, epsilon: float) -> op.Kernel:
    norm = on.compiled(rms_norm)
    return lambda _, x: norm(on.xp, x, weight, epsilon)


@dataclass(eq=False)
class RmsNorm(op.Op):
    """Applies RMSNorm to each run of len(weight) columns by itself."""

    x: op.Op
    weight: Weight
    epsilon: float
    bias: Weight | None = None

    row_use, custom_op = op.RowUse.OWN, "RMSNorm"

    def reference(self, on: op.ReferenceContext) -> op.Kernel:
        return op.with_bias(_reference(on, on.vector(self.weight), self.epsilon), self.bias, on)

    def lower(self) -> op.Call:
        return op.Call(
            Opcode.NORM, input=self.x, weight=self.weight, bias=self.bias, scalar=self.epsilon
        )

    def split(self, ranks: int, *units: int) -> list[Range]:
        return self.x.split(ranks, *units)

    def sharded(self, columns: Range, narrow: op.Narrow) -> op.Op:
        if any(bound % self.weight.shape[0] for bound in columns):
            raise self.lacks("sharding rule for a cut inside the columns that it norms together")
        return replace(self, x=narrow(self.x, columns))


@dataclass(eq=False)
class Normalize(op.Op):
    """Applies RMSNorm with one constant for its weight."""

    x: op.Op
    epsilon: float
    gain: float
    size: int = 0  # of each run of columns that is normed by itself, if that is not all

    row_use, custom_op = op.RowUse.OWN, "RMSNorm"

    def reference(self, on: op.ReferenceContext) -> op.Kernel:
        gains = np.full(self.size or self.width, self.gain, np.float32)
        return _reference(on, on.put(gains), self.epsilon)

    def lower(self) -> op.Call:
        weight = (self.gain,) * (self.size or self.width)
        return op.Call(Opcode.NORM, input=self.x, weight=weight, scalar=self.epsilon)

    def sharded(self, columns: Range, narrow: op.Narrow) -> op.Op:
        if any(bound % (self.size or self.width) for bound in columns):
            raise self.lacks("sharding rule for a cut inside the columns that it norms together")
        return replace(self, x=narrow(self.x, columns))


@dataclass(eq=False)
class GroupRmsNorm(op.Op):
    """Applies RMSNorm to each run of `size` columns, with a weight that differs between them."""

    x: op.Op
    weight: Weight
    epsilon: float
    size: int

    row_use, custom_op = op.RowUse.OWN, "RMSNorm"

    def reference(self, on: op.ReferenceContext) -> op.Kernel:
        norm = _reference(on, on.put(np.ones(self.size, np.float32)), self.epsilon)
        weight = on.vector(self.weight)
        return lambda rows, x: op.cast(norm(rows, x) * weight, x.dtype)

    def lower(self) -> op.Call:
        return op.Call(
            Opcode.NORM, input=self.x, weight=self.weight, size=self.size, scalar=self.epsilon
        )

    def split(self, ranks: int, *units: int) -> list[Range]:
        return self.x.split(ranks, *units)

    def sharded(self, columns: Range, narrow: op.Narrow) -> op.Op:
        """Gathers the columns of all ranks first, since a group may span several of them."""
        gathered = AllReduce(Pad(narrow(self.x, columns), columns[0], self.width))
        return Slice(replace(self, x=gathered), columns[0], columns[1] - columns[0])


@dataclass(eq=False)
class LayerNorm(op.Op):
    """Takes each row's mean off it, and then applies RMSNorm with any bias."""

    x: op.Op
    weight: Weight
    bias: Weight | None
    epsilon: float

    row_use = op.RowUse.OWN

    def reference(self, on: op.ReferenceContext) -> op.Kernel:
        norm = op.with_bias(_reference(on, on.vector(self.weight), self.epsilon), self.bias, on)
        return lambda rows, x: norm(rows, x - x.mean(axis=1, keepdims=True))

    def lower(self) -> op.Call:
        bias = self.bias or (0.0,) * self.width
        return op.Call(
            Opcode.LAYER_NORM, input=self.x, weight=self.weight, bias=bias, scalar=self.epsilon
        )
