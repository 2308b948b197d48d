"""Defines the ops of a residual that has several streams, which lie side by side in one row."""

from dataclasses import dataclass

from forerun.graph.op import Call, Kernel, Op, ReferenceContext, RowUse, Tensor, cast
from forerun.graph.ops.elementwise import activate
from forerun.layout import Activation, Opcode

LEAST_AGREEMENT = 1e-6


@dataclass(eq=False)
class Repeat(Op):
    """Copies `x` to each stream."""

    x: Op
    streams: int

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.streams * self.x.width

    def reference(self, on: ReferenceContext) -> Kernel:
        return lambda _, x: on.xp.concatenate([x] * self.streams, axis=1)

    def lower(self) -> Call:
        return Call(Opcode.SLICE, input=self.x, size=self.x.width)


@dataclass(eq=False)
class MixStreams(Op):
    """Computes the mean over the streams of x * sigmoid(gates)."""

    x: Op
    gates: Op
    streams: int

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.x.width // self.streams

    def reference(self, on: ReferenceContext) -> Kernel:
        def mix(_: object, x: Tensor, gates: Tensor) -> Tensor:
            gated = x * activate(on.xp, gates, Activation.SIGMOID)
            return gated.reshape(len(x), self.streams, -1).mean(axis=1)

        return mix

    def lower(self) -> Call:
        return Call(Opcode.MIX_STREAMS, input=self.x, second=self.gates)


@dataclass(eq=False)
class Spread(Op):
    """Gives each stream factor * sigmoid(its gate) * x, and adds any residual."""

    x: Op
    gates: Op  # one for each stream
    factor: float = 1.0
    residual: Op | None = None

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.gates.width * self.x.width

    def reference(self, on: ReferenceContext) -> Kernel:
        def spread(_: object, x: Tensor, gates: Tensor, residual: Tensor = 0) -> Tensor:
            gains = activate(on.xp, gates, Activation.SIGMOID) * self.factor
            return (gains[:, :, None] * x[:, None]).reshape(len(x), -1) + residual

        return spread

    def lower(self) -> Call:
        return Call(
            Opcode.SPREAD,
            input=self.x,
            strengths=self.gates,
            second=self.residual,
            scalar=self.factor,
        )


@dataclass(eq=False)
class Agreement(Op):
    """Gives, for each stream, the root of scale * (x . y), with that product's sign."""

    x: Op
    y: Op
    streams: int
    scale: float

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.streams

    def reference(self, on: ReferenceContext) -> Kernel:
        def agree(_: object, x: Tensor, y: Tensor) -> Tensor:
            products = (cast(x, on.xp.float32) * y).reshape(len(x), self.streams, -1)
            dots = products.sum(axis=2) * self.scale
            return cast(on.xp.sqrt(abs(dots).clip(min=LEAST_AGREEMENT)) * on.xp.sign(dots), x.dtype)

        return agree

    def lower(self) -> Call:
        return Call(
            Opcode.AGREEMENT,
            input=self.x,
            second=self.y,
            scalar=self.scale,
            epsilon=LEAST_AGREEMENT,
        )
