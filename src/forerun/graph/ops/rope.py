"""Defines the ops of rotary position embeddings."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forerun.graph.op import Call, Kernel, Narrow, Op, ReferenceContext, RowUse, Tensor, cast
from forerun.graph.ops.rows import Input
from forerun.graph.weights import Range
from forerun.layout import Opcode


def rotate(xp: Any, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
    half = angles.shape[1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    heads = cast(x, xp.float32).reshape(x.shape[0], -1, head_dim)
    first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    turned = xp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)
    return cast(turned.reshape(x.shape), x.dtype)


@dataclass(eq=False)
class RopeCosSin(Op):
    """Computes amplitude * (cos | sin)(position * frequencies)."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    # LongRoPE: a span that `uses_long_rope` takes these, as one past `short_limit` tokens must.
    long_frequencies: tuple[float, ...] = ()
    short_limit: int = 0
    # With these, a row has a position on each of several axes, and each pair turns by one axis.
    positions: Op | None = None
    axes: tuple[int, ...] = ()
    # The amplitude is also multiplied by 1 + growth * ln(1 + position // growth_period).
    growth: float = 0.0
    growth_period: int = 0

    row_use, custom_op = RowUse.EVERY_TOKEN, "RotaryEmbedding"

    def result_width(self) -> int:
        return 2 * len(self.frequencies)

    def reference(self, on: ReferenceContext) -> Kernel:
        xp, sets = on.xp, on.put(np.array(self._both_sets(), np.float32).reshape(2, -1))

        def angles(rows: Any, *_: Tensor) -> Tensor:
            places = rows.positions.astype(np.float32)[:, None]
            if self.positions:  # A device's 16-bit copy of them would be rounded.
                assert isinstance(self.positions, Input)
                named = rows.step.input(self.positions.name, self.positions.width)
                places = named[: len(places), list(self.axes)]
            turns = on.put(places) * sets[on.put(rows.rope_sets)]
            result = xp.concatenate([xp.cos(turns), xp.sin(turns)], axis=1) * self.amplitude
            if not self.growth_period:
                return result
            gains = 1 + self.growth * np.log1p(rows.positions // self.growth_period)
            return result * on.put(gains.astype(np.float32)[:, None])

        return angles

    def lower(self) -> Call:
        return Call(
            Opcode.ROPE_COS_SIN,
            input=self.positions,
            weight=self._both_sets(),
            table=self.axes or None,
            scalar=self.amplitude,
            bias=(self.growth,) if self.growth_period else None,
            size=self.growth_period,
        )

    def _both_sets(self) -> tuple[float, ...]:
        return self.frequencies + (self.long_frequencies or self.frequencies)


@dataclass(eq=False)
class Rope(Op):
    """Rotates the feature pairs (i, i + angles.width / 2) of each head of `x`."""

    x: Op
    angles: Op
    head_dim: int

    row_use, custom_op = RowUse.OWN_PLACE, "RotaryEmbedding"

    def reference(self, on: ReferenceContext) -> Kernel:
        turn = on.compiled(rotate)
        return lambda _, x, angles: turn(on.xp, x, angles, self.head_dim)

    def lower(self) -> Call:
        return Call(Opcode.ROPE, input=self.x, angles=self.angles, size=self.head_dim)

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        if any(bound % self.head_dim for bound in columns):
            raise self.lacks("sharding rule for a cut inside a head")
        return replace(self, x=narrow(self.x, columns))
