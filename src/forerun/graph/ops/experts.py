"""Defines the ops of a mixture of experts: choosing some for each row, running and adding them.

A row's results from its experts lie side by side in one wide row, by rising id, each padded to
whole panels. So the ops between two products need not know of experts.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from forerun.graph.op import Call, Kernel, Narrow, Op, ReferenceContext, RowUse, Tensor, cast
from forerun.graph.weights import Range, Weight
from forerun.layout import PANEL_CHANNELS, Activation, Opcode


def padded(channels: int) -> int:
    return channels + -channels % PANEL_CHANNELS


@dataclass(eq=False)
class Route(Op):
    """Gives the ids of each row's top scores, and then their weights, all in float32."""

    scores: Op
    choices: int
    normalizes: bool  # The chosen experts' weights add up to 1. If not, a softmax is over all.
    is_sigmoid: bool = False  # A weight is its score's sigmoid, and no softmax.
    correction: Weight | None = None  # It is added to the sigmoids, for the choice alone.
    epsilon: float = 0.0  # It is added to the sum that normalizes.
    factor: float = 1.0
    expert_factors: Weight | None = None
    # With groups, only the experts of the best few may be chosen. A group's score is its best
    # expert's or, with sigmoids, the sum for its best two.
    groups: int = 0
    kept_groups: int = 0

    row_use, custom_op = RowUse.OWN, "Linear"

    def result_width(self) -> int:
        return 2 * self.choices

    def reference(self, on: ReferenceContext) -> Kernel:
        correction, factors = (
            np.array(on.vector(weight).tolist()) if weight else np.full(self.scores.width, neutral)
            for weight, neutral in ((self.correction, 0.0), (self.expert_factors, 1.0))
        )

        def route(_: object, tensor: Tensor) -> Tensor:
            scores = np.array(tensor.tolist())
            powers = np.exp(scores - scores.max(axis=1, keepdims=True))
            powers /= powers.sum(axis=1, keepdims=True)
            if self.is_sigmoid:
                powers = scores = 1 / (1 + np.exp(-scores))
            best = np.argsort(-self._in_best_groups(scores + correction), axis=1, kind="stable")
            ids = np.sort(best[:, : self.choices], axis=1)
            weights = np.take_along_axis(powers, ids, axis=1)
            if self.normalizes:
                weights /= weights.sum(axis=1, keepdims=True) + self.epsilon
            weights *= self.factor * factors[ids]
            return on.put(np.concatenate([ids, weights], axis=1, dtype=np.float32))

        return route

    def _in_best_groups(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        if not self.groups:
            return scores
        by_group = scores.reshape(len(scores), self.groups, -1)
        of_groups = np.sort(by_group)[..., -1 - self.is_sigmoid :].sum(axis=2)
        ranks = np.argsort(np.argsort(-of_groups, kind="stable"))[..., None]
        return np.where(ranks < self.kept_groups, by_group, -np.inf).reshape(scores.shape)

    def lower(self) -> Call:
        return Call(
            Opcode.ROUTE,
            input=self.scores,
            size=int(self.normalizes),
            activation=Activation.SIGMOID if self.is_sigmoid else None,
            bias=self.correction,
            weight=self.expert_factors,
            epsilon=self.epsilon,
            scalar=self.factor,
            depth=self.groups,
            first=self.kept_groups,
        )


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
        """Returns the share of the experts that `rows` rows choose, if they choose at random."""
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
                chosen = x[rows] if inputs is None else inputs[rows, places, :columns]
                own = matrices[expert].times(chosen)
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
