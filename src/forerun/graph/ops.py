"""The ops that models are made of. An op stands for its result: float32 [rows, width]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from forerun.layout import Activation


class Part(NamedTuple):
    """Where one rank's slice lies in a weight."""

    whole_shape: tuple[int, ...]
    first_row: int
    first_column: int


class Weight(NamedTuple):
    """A tensor of the checkpoint: a matrix [channels, inputs] or a vector."""

    name: str
    shape: tuple[int, ...]
    # If it is only some rows of the tensor: its first, and the rows of the whole.
    first_row: int = 0
    stacked_rows: int = 0
    less_one: bool = False  # Hugging Face's checkpoints store it with 1 taken off.
    part: Part | None = None

    @property
    def whole(self) -> Weight:
        return self._replace(shape=self.part.whole_shape, part=None) if self.part else self

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.stacked_rows or self.shape[0], *self.shape[1:]


@dataclass(eq=False)
class Op:
    """Ops compare by identity and never change: a pass makes new ones."""

    width: int = field(init=False)
    selected: bool = field(init=False)  # has only the rows that the step wants results for

    def __post_init__(self) -> None:
        self._inputs = {name: value for name, value in vars(self).items() if isinstance(value, Op)}
        inputs = self._inputs.values()
        self.width = self.result_width()
        self.selected = isinstance(self, Select) or any(op.selected for op in inputs)

    def result_width(self) -> int:
        return next(iter(self.inputs().values())).width

    def inputs(self) -> dict[str, Op]:
        return self._inputs

    def weights(self) -> list[Weight]:
        return [value for value in vars(self).values() if isinstance(value, Weight)]


@dataclass(eq=False)
class Input(Op):
    """Rows that come with the step."""

    size: int

    def result_width(self) -> int:
        return self.size


@dataclass(eq=False)
class Embed(Op):
    table: Weight

    def result_width(self) -> int:
        return self.table.shape[1]


@dataclass(eq=False)
class Angles(Op):
    """amplitude * (cos | sin)(position * frequencies), for Rope."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    # LongRoPE: a span that `uses_long_rope` takes these, as one past `short_limit` tokens must.
    long_frequencies: tuple[float, ...] = ()
    short_limit: int = 0

    def result_width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(eq=False)
class RmsNorm(Op):
    """Each run of len(gains) columns is normed by itself."""

    x: Op
    gains: Weight
    epsilon: float
    bias: Weight | None = None


@dataclass(eq=False)
class Normalize(Op):
    """An RmsNorm with one constant for a gain."""

    x: Op
    epsilon: float
    gain: float


@dataclass(eq=False)
class Linear(Op):
    x: Op
    weight: Weight
    bias: Weight | None = None

    def result_width(self) -> int:
        return self.weight.shape[0]


@dataclass(eq=False)
class Rope(Op):
    """Turns the feature pairs (i, i + angles.width / 2) of each head."""

    x: Op
    angles: Op


@dataclass(eq=False)
class Attention(Op):
    """Adds the step's keys and values to the cache, then attends causally over it."""

    queries: Op
    keys: Op
    values: Op
    layer: int
    scale: float
    window: int = 0  # positions that a query sees, itself included; 0 for all


@dataclass(eq=False)
class Activate(Op):
    x: Op
    activation: Activation


@dataclass(eq=False)
class Add(Op):
    x: Op
    y: Op


@dataclass(eq=False)
class Multiply(Op):
    x: Op
    y: Op


@dataclass(eq=False)
class Scale(Op):
    x: Op
    factor: float


@dataclass(eq=False)
class Select(Op):
    """Keeps the rows that the step wants results for."""

    x: Op


@dataclass(eq=False)
class Pad(Op):
    """`size` columns of zeros, with `x` in them from column `before` on."""

    x: Op
    before: int
    size: int

    def result_width(self) -> int:
        return self.size


@dataclass(eq=False)
class AllReduce(Op):
    """The sum of every rank's `x`, in rank order."""

    x: Op


class CacheShape(NamedTuple):
    layers: int
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Graph:
    logits: Op
    cache: CacheShape
    states: tuple[Op, ...] = ()  # Further results. A decoder's is its hidden state, after the norm.
    inputs: tuple[Op, ...] = ()
    picks_tokens: bool = True  # If not, `logits` is just its result, and no argmax is taken.

    @cached_property
    def ops(self) -> list[Op]:
        """Each op after its inputs. Iterative, since models are deeper than Python's stack."""
        ordered: dict[Op, None] = {}
        stack = [self.logits, *self.states]
        while stack:
            missing = [op for op in stack[-1].inputs().values() if op not in ordered]
            if missing:
                stack.extend(reversed(missing))
            else:
                ordered[stack.pop()] = None
        return list(ordered)

    @cached_property
    def weights(self) -> list[Weight]:
        """In the order of their last use, which is the order in which a step streams them."""
        backwards = (weight for op in reversed(self.ops) for weight in reversed(op.weights()))
        return list(dict.fromkeys(backwards))[::-1]

    @cached_property
    def short_rope_limit(self) -> int | None:
        """The most tokens that LongRoPE's short factors serve, or None if there is one set."""
        angles = (op for op in self.ops if isinstance(op, Angles))
        switching = (op for op in angles if op.long_frequencies not in ((), op.frequencies))
        return next((op.short_limit for op in switching), None)

    def rewritten(self, rule: Callable[[Op, Op], Op]) -> Graph:
        """Replaces each op by rule(the op, a copy of it that reads the replaced inputs)."""
        replaced: dict[Op, Op] = {}
        for op in self.ops:
            inputs = {name: replaced[source] for name, source in op.inputs().items()}
            is_same = inputs == op.inputs()
            replaced[op] = rule(op, op if is_same else replace(op, **inputs))  # type: ignore[arg-type]
        states, given = (tuple(replaced[op] for op in each) for each in (self.states, self.inputs))
        return replace(self, logits=replaced[self.logits], states=states, inputs=given)
