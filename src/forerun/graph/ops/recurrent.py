"""Defines the ops that carry a state of fixed size from token to token.

csrc/kernels/recurrence.h says how a head's state and its log lie in a slot.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forerun.graph import op
from forerun.graph.op import Call, Kernel, Narrow, Op, ReferenceContext, RowUse, Tensor
from forerun.graph.ops.elementwise import activate
from forerun.graph.weights import Operand, Range, Weight
from forerun.layout import ABSENT, CONVOLVED_CHANNELS, MAX_LOGGED, Activation, Opcode

Rule = Callable[..., tuple[Tensor, Tensor]]  # From a state and a token's inputs, to both results.


class Recurrent(Op):
    """A Recurrent op is defined by its rule for one token, and has a part of each slot of state."""

    row_use = RowUse.EVERY_TOKEN

    @property
    def state_floats(self) -> int:
        raise NotImplementedError

    def rule(self, on: ReferenceContext) -> tuple[Tensor, Rule]:
        """Returns the state before any token, and the rule, which must leave a state as it is."""
        raise NotImplementedError

    def reference(self, on: ReferenceContext) -> Kernel:
        return _Recurrence(on.xp, *self.rule(on))


class _Recurrence:
    """Applies a rule token by token, and keeps each slot's state and log."""

    def __init__(self, xp: Any, initial: Tensor, rule: Rule) -> None:
        self._xp, self._rule = xp, rule
        self._states: dict[int, Tensor] = {ABSENT: initial}
        self._logs: dict[int, list[Any]] = {}

    def __call__(self, rows: Any, *inputs: Tensor) -> Tensor:
        tokens = zip(*(op.cast(x, self._xp.float32) * 1 for x in inputs), strict=True)
        states, outputs = self._states, []
        for span in rows.step.spans:
            source, target, first, committed, snapshots = span.state
            entries = self._logs.get(source, [])[: span.start - first]
            entries += [next(tokens) for _ in span.tokens]
            state = states[target] = states[source]
            for end, entry in enumerate(entries, first + 1):
                state, output = self._rule(state, *entry)
                if end > span.start:
                    outputs.append(output)
                states.update((s, state) for p, s in (*snapshots, (committed, target)) if p == end)
            self._logs[target] = entries[committed - first :]
        return op.cast(self._xp.stack(outputs), inputs[0].dtype)

    def cache_parts(self, group: int | None, index: int) -> list[Tensor]:
        if group is not None:
            return []
        # Slots may share one tensor, so this one gets a copy that can be written.
        self._states[index] = self._states[index if index in self._states else ABSENT] * 1
        return [self._states[index]]


@dataclass(eq=False)
class Convolve(Recurrent):
    """Convolves each channel with its own taps, of which the last meets the newest token."""

    x: Op
    weight: Operand  # [channel * tap]
    bias: Weight | None = None
    activation: Activation | None = None
    dilation: int = 1  # the distance between the tokens that two taps meet

    @property
    def taps(self) -> int:
        weight = self.weight
        return (weight.shape[0] if isinstance(weight, Weight) else len(weight)) // self.width

    @property
    def kept(self) -> int:
        """Returns how many earlier tokens its state holds."""
        return (self.taps - 1) * self.dilation

    @property
    def state_floats(self) -> int:
        return (self.width + -self.width % CONVOLVED_CHANNELS) * (self.kept + MAX_LOGGED)

    def rule(self, on: ReferenceContext) -> tuple[Tensor, Rule]:
        weight = self.weight
        values = (
            on.vector(weight)
            if isinstance(weight, Weight)
            else on.put(np.array(weight, np.float32))
        )
        taps = values.reshape(self.width, -1).T
        bias = on.vector(self.bias) if self.bias else 0

        def convolve(earlier: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            window = on.xp.concatenate([earlier, x[None]])
            total = (window[:: self.dilation] * taps).sum(axis=0) + bias
            if self.activation is not None:
                total = activate(on.xp, total, self.activation, on.erf)
            return window[1:], total

        return on.put(np.zeros((self.kept, self.width), np.float32)), convolve

    def lower(self) -> Call:
        return Call(
            Opcode.CONVOLVE,
            input=self.x,
            weight=self.weight,
            bias=self.bias,
            activation=self.activation,
            size=CONVOLVED_CHANNELS,
            depth=self.kept + 1,
            first=self.dilation - 1 if self.kept else 0,
        )

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        if not isinstance(self.weight, Weight):
            raise self.lacks("sharding rule for constant taps")
        weight = self.weight.sliced((columns[0] * self.taps, columns[1] * self.taps))
        bias = self.bias and self.bias.sliced(columns)
        return replace(self, x=narrow(self.x, columns), weight=weight, bias=bias)


@dataclass(eq=False)
class Scan(Recurrent):
    """Runs the gated delta rule or, without strengths, Mamba-2, as csrc/ops/scan.h states them."""

    values: Op
    queries: Op
    keys: Op
    steps: Op  # one for each head
    key_dim: int
    key_heads: tuple[int, ...]  # that each head takes its key and its query from
    rates: Weight  # of decay, which are negative
    step_bias: Weight
    skip: Weight | None = None  # Mamba-2's factor of a value in its own output
    step_limits: tuple[float, float] = 0.0, np.inf  # Mamba-2's
    strengths: Op | None = None

    @property
    def value_dim(self) -> int:
        return self.width // self.steps.width

    @property
    def state_floats(self) -> int:
        size, depth = self.value_dim + -self.value_dim % 32, self.key_dim + -self.key_dim % 16
        return self.steps.width * (size * depth + MAX_LOGGED * (16 + size + depth))

    def rule(self, on: ReferenceContext) -> tuple[Tensor, Rule]:
        xp, rates, bias = on.xp, on.vector(self.rates), on.vector(self.step_bias)
        heads = on.put(np.array(self.key_heads))
        skip = on.vector(self.skip)[:, None] if self.skip else 0

        def scan(state: Tensor, value: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
            value = value.reshape(-1, self.value_dim)
            query, key = (each.reshape(-1, self.key_dim, 1)[heads] for each in token[:2])
            step = xp.logaddexp(token[2] + bias, xp.zeros_like(bias)).clip(*self.step_limits)
            state = state * xp.exp(step * rates)[:, None, None]
            if self.strengths:
                query = query / xp.sqrt((query * query).sum(axis=1, keepdims=True) + 1e-6)
                key = key / xp.sqrt((key * key).sum(axis=1, keepdims=True) + 1e-6)
                strength = activate(xp, token[3], Activation.SIGMOID)[:, None]
                update = (value - (state * key).sum(axis=1)) * strength
                query, direct = query / self.key_dim**0.5, 0
            else:
                update, direct = value * step[:, None], value * skip
            state = state + key * update[:, None]
            return state, ((state * query).sum(axis=1) + direct).reshape(-1)

        return on.put(np.zeros((self.steps.width, self.key_dim, self.value_dim), np.float32)), scan

    def lower(self) -> Call:
        return Call(
            Opcode.SCAN,
            input=self.values,
            second=self.steps,
            queries=self.queries,
            keys=self.keys,
            strengths=self.strengths,
            weight=self.rates,
            bias=self.step_bias,
            gate=self.skip,
            table=tuple(float(head * self.key_dim) for head in self.key_heads),
            size=self.value_dim,
            depth=self.key_dim,
            epsilon=self.step_limits[0],
            scalar=self.step_limits[1],
        )

    def split(self, ranks: int, *units: int) -> list[Range]:
        if ranks > self.steps.width:
            raise ValueError(f"{self.steps.width} recurrent heads are too few for {ranks} ranks")
        return op.shares(self.width, ranks, self.value_dim)

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        """Returns the scan of some heads. Keys and queries, which heads share, stay whole."""
        heads = columns[0] // self.value_dim, columns[1] // self.value_dim
        return replace(
            self,
            values=narrow(self.values, columns),
            steps=narrow(self.steps, heads),
            strengths=self.strengths and narrow(self.strengths, heads),
            key_heads=self.key_heads[slice(*heads)],
            rates=self.rates.sliced(heads),
            step_bias=self.step_bias.sliced(heads),
            skip=self.skip and self.skip.sliced(heads),
        )
