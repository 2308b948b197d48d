"""Defines the ops of a mixture of experts: choosing some for each row, running and adding them.

A row's results from its experts lie side by side in one wide row, by rising id, each padded to
whole panels. So the ops between two products need not know of experts.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from forerun.graph.op import Call, Kernel, Narrow, Op, ReferenceContext, RowUse, Tensor, cast
from forerun.graph.weights import Range, Weight
from forerun.layout import PANEL_CHANNELS, Opcode


def padded(channels: int) -> int:
    return channels + -channels % PANEL_CHANNELS


@dataclass(eq=False)
class Route(Op):
    """Gives the ids of each row's top scores, and then their weights, all in float32."""

    scores: Op
    choices: int
    normalizes: bool  # The softmax is over the chosen experts, and not over all.

    row_use, custom_op = RowUse.OWN, "Linear"

    def result_width(self) -> int:
        return 2 * self.choices

    def reference(self, on: ReferenceContext) -> Kernel:
        def route(_: object, tensor: Tensor) -> Tensor:
            scores = np.array(tensor.tolist(), np.float32)
            ids = np.sort(np.argsort(-scores, axis=1, kind="stable")[:, : self.choices], axis=1)
            powers = np.exp(scores - scores.max(axis=1, keepdims=True))
            chosen = np.take_along_axis(powers, ids, axis=1)
            weights = chosen / (chosen if self.normalizes else powers).sum(axis=1, keepdims=True)
            return on.put(np.concatenate([ids, weights], axis=1, dtype=np.float32))

        return route

    def lower(self) -> Call:
        return Call(Opcode.ROUTE, input=self.scores, size=int(self.normalizes))


@dataclass(eq=False)
class ExpertLinear(Op):
    """Computes weight @ x + bias with each expert that a row has chosen."""

    x: Op
    routes: Op
    weight: Weight
    bias: Weight | None = None
    has_input_per_choice: bool = False  # `x` comes from the same experts, and is not one for all.

    row_use, custom_op = RowUse.OWN, "Linear"

    @property
    def choices(self) -> int:
        return self.routes.width // 2

    def result_width(self) -> int:
        return self.choices * padded(self.weight.shape[0])

    def expected_share(self, rows: float) -> float:
        """Returns the share of the experts that so many rows choose, if they choose at random."""
        return 1 - math.pow(1 - self.choices / self.weight.whole.experts, rows)

    def reference(self, on: ReferenceContext) -> Kernel:
        (channels, columns), count = self.weight.shape, self.weight.experts
        matrices = [on.matrix(part) for part in self.weight.parts()]
        biases = on.vector(self.bias).reshape(count, -1) if self.bias else None

        def multiply(_: object, x: Tensor, routes: Tensor) -> Tensor:
            ids = np.array(routes[:, : self.choices].tolist(), int) - first_expert(self.weight)
            result = on.xp.zeros((*ids.shape, padded(channels)), dtype=x.dtype, device=x.device)
            inputs = x.reshape(*ids.shape, -1) if self.has_input_per_choice else None
            for expert in np.intersect1d(ids, range(count)).tolist():
                rows, places = (on.put(each.copy()) for each in np.nonzero(ids == expert))
                own = matrices[expert].times(
                    x[rows] if inputs is None else inputs[rows, places, :columns]
                )
                own = own if biases is None else own + cast(biases[expert], x.dtype)
                result[rows, places, :channels] = own
            return result.reshape(len(x), -1)

        return multiply

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        """Returns the op that computes these columns of each expert's result."""
        bias = self.bias and self.bias.sliced(columns)
        return replace(self, weight=self.weight.sliced(columns), bias=bias)


def first_expert(weight: Weight) -> int:
    return weight.shard.first_expert if weight.shard else 0


@dataclass(eq=False)
class Combine(Op):
    """Adds up the results of each row's experts, by rising id, each times its weight."""

    x: Op
    routes: Op
    size: int
    # Fusion has it multiply the sum by a factor, and add a residual.
    factor: float = 1
    residual: Op | None = None

    row_use, custom_op = RowUse.OWN, "Linear"

    def result_width(self) -> int:
        return self.size

    def reference(self, on: ReferenceContext) -> Kernel:
        choices = self.routes.width // 2

        def combine(_: object, x: Tensor, routes: Tensor) -> Tensor:
            parts = x.reshape(len(x), choices, -1)[:, :, : self.size]
            return cast((parts * routes[:, choices:, None]).sum(axis=1), x.dtype)

        return combine

    def lower(self) -> Call:
        return Call(
            Opcode.COMBINE,
            input=self.x,
            routes=self.routes,
            second=self.residual,
            scalar=self.factor,
        )
