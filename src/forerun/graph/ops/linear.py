"""Defines the product with a checkpoint's matrix, and the ops that passes turn it into."""

from dataclasses import dataclass

from forerun.graph.op import (
    Call,
    Kernel,
    Narrow,
    Op,
    ReferenceContext,
    RowUse,
    Tensor,
    shares,
    with_bias,
)
from forerun.graph.ops.experts import first_expert, padded
from forerun.graph.weights import Range, Weight
from forerun.layout import MAX_LORA_RANK, Activation, Encoding, Opcode


@dataclass(eq=False)
class Linear(Op):
    """Computes weight @ x + bias."""

    x: Op
    weight: Weight
    bias: Weight | None = None
    # Ranks each take some of its inputs, and add up their results. graph/sharding.py starts here.
    is_row_parallel: bool = False

    row_use, custom_op = RowUse.OWN, "Linear"

    def result_width(self) -> int:
        return self.weight.shape[0]

    def reference(self, on: ReferenceContext) -> Kernel:
        matrix = on.matrix(self.weight)
        return with_bias(lambda _, x: matrix.times(x), self.bias, on)

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        return Linear(self.x, self.weight.sliced(columns), self.bias and self.bias.sliced(columns))


@dataclass(eq=False)
class HeadLinear(Op):
    """Multiplies each head of `x` with a matrix of its own, whose sizes must be whole blocks.

    The weight holds those as experts, and a plan runs it as experts that every row chooses.
    """

    x: Op
    weight: Weight

    row_use, custom_op = RowUse.OWN, "Linear"

    @property
    def routes(self) -> tuple[float, ...]:
        """Returns the routes that choose every head. Nothing reads their weights."""
        first = first_expert(self.weight)
        return tuple(map(float, range(first, first + self.weight.experts))) * 2

    def result_width(self) -> int:
        return self.weight.experts * self.weight.shape[0]

    def reference(self, on: ReferenceContext) -> Kernel:
        matrices = [on.matrix(part) for part in self.weight.parts()]

        def multiply(_: object, x: Tensor) -> Tensor:
            heads = x.reshape(len(x), len(matrices), -1)
            return on.xp.concatenate([m.times(heads[:, i]) for i, m in enumerate(matrices)], axis=1)

        return multiply

    def split(self, ranks: int, *units: int) -> list[Range]:
        if ranks > (heads := self.weight.experts):
            raise ValueError(f"a model of {heads} attention heads is too small for {ranks} ranks")
        return shares(self.width, ranks, self.weight.shape[0])

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        channels, inputs = self.weight.shape
        first, end = (bound // channels for bound in columns)
        x = narrow(self.x, (first * inputs, end * inputs))
        return HeadLinear(x, self.weight.of_experts((first, end)))


@dataclass(eq=False)
class PackActivations(Op):
    """Puts `x`, normed if there is a weight for that, in the form that a FusedLinear reads."""

    x: Op
    packing: tuple[Encoding, int]  # an encoding, and the zero point of the weights that it meets
    norm_weight: Weight | None = None
    epsilon: float = 0.0

    row_use = RowUse.OWN

    def lower(self) -> Call:
        return Call(Opcode.PACK, input=self.x, weight=self.norm_weight, scalar=self.epsilon)


@dataclass(eq=False)
class Shrink(Op):
    """Computes scale * A @ x, for each row whose adapter has factors for the weight."""

    x: Op
    weight: Weight

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return MAX_LORA_RANK

    def lower(self) -> Call:
        return Call(Opcode.SHRINK, input=self.x, weight=self.weight)


@dataclass(eq=False)
class FusedLinear(Op):
    """Computes factor * activation(gate @ x) * (weight @ x + bias) + residual.

    Without a gate, any activation is applied to the bracket.
    """

    x: Op
    weight: Weight
    bias: Weight | None = None
    gate: Weight | None = None
    activation: Activation | None = None
    factor: float = 1
    residual: Op | None = None
    norm_weight: Weight | None = None  # It norms `x` itself, where that is not packed.
    epsilon: float = 0.0
    routes: Op | None = None  # With these, it stands for an ExpertLinear or a HeadLinear.
    packing: tuple[Encoding, int] = Encoding.ROWS, 0  # of its result, for the next product
    shrunk: Op | None = None  # An adapter adds B @ shrunk to the weight's product.
    shrunk_gate: Op | None = None
    splits: int = 1  # On a GPU, these tasks share its inputs, and keep their sums in its rows.

    row_use = RowUse.OWN

    def result_width(self) -> int:
        channels = self.weight.shape[0]
        return self.routes.width // 2 * padded(channels) if self.routes else channels

    def lower(self) -> Call:
        return Call(
            Opcode.EXPERTS if self.routes else Opcode.LINEAR,
            routes=self.routes,
            first=first_expert(self.weight),
            input=self.x,
            second=self.residual,
            weight=self.weight,
            gate=self.gate,
            shrunk=self.shrunk,
            shrunk_gate=self.shrunk_gate,
            bias=self.bias,
            activation=self.activation,
            scalar=self.factor,
            norm_weight=self.norm_weight,
            epsilon=self.epsilon,
        )
