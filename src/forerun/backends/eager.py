"""The oracle: the unfused graph, op by op, on NumPy in float32.

It keeps activations unquantized and uses BLAS, so it agrees with the kernels within a tolerance
and makes no promise about bits.
"""

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from forerun.backends.step import Setup, Span, Step, StepResult
from forerun.graph import ops
from forerun.graph.ops import CacheShape, Op, Weight
from forerun.layout import Activation
from forerun.machine import reserve_memory
from forerun.quantization.formats import unpack_matrix

Rows = NDArray[np.float32]

LARGEST_HALF = float(np.finfo(np.float16).max)
ACTIVATIONS = {
    Activation.SILU: lambda x: x / (1 + np.exp(np.minimum(-x, 88))),
    Activation.GELU_TANH: lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    Activation.GELU: lambda x: x / 2 * np.vectorize(math.erfc, [np.float32])(-x / math.sqrt(2)),
    Activation.SIGMOID: lambda x: 1 / (1 + np.exp(np.minimum(-x, 88))),
}


class EagerBackend:
    def __init__(self, setup: Setup) -> None:
        self._graph, self._page_size = setup.graph, setup.page_size
        self._weights: dict[Weight, Rows] = {
            weight: unpack_matrix(setup.formats[weight], data, *weight.shape)
            if weight in setup.formats
            else data.view(np.float32)
            for weight, data in setup.weights.items()
        }
        layers, heads, head_dim = shape = setup.graph.cache
        memory = reserve_memory(setup.num_pages * setup.page_size * self.position_bytes(shape))
        self.cache = memory.view(np.float16).reshape(
            -1, setup.page_size, layers, 2, heads, head_dim
        )
        self._last_reader = {x: op for op in self._graph.ops for x in op.inputs().values()}

    @staticmethod
    def position_bytes(cache: CacheShape) -> int:
        return cache.layers * cache.heads * 2 * cache.head_dim * 2

    def prepare(self, rows: int) -> None:
        pass

    def run(self, step: Step) -> StepResult:
        for original, copy in step.page_copies:
            self.cache[copy] = self.cache[original]
        values: dict[Op, Rows] = {}
        with np.errstate(all="ignore"):  # NaN logits are reported through the picks.
            for op in self._graph.ops:
                sources = op.inputs().values()
                values[op] = self._evaluate(op, step, [values[source] for source in sources])
                for source in sources:
                    if self._last_reader[source] is op and source not in self._graph.states:
                        values.pop(source, None)
        logits = np.ascontiguousarray(values[self._graph.logits])
        picks = np.where(np.isfinite(logits.max(axis=1)), logits.argmax(axis=1), -1)
        states = [values[op] for op in self._graph.states]
        return StepResult(picks.tolist(), logits if step.wants_logits else None, states)

    def _evaluate(self, op: Op, step: Step, inputs: list[Rows]) -> Rows:
        result: Rows
        match op:
            case ops.Embed():
                result = self._weights[op.table][[t for span in step.spans for t in span.tokens]]
            case ops.Angles():
                positions = np.concatenate([_positions(span) for span in step.spans])
                angles = positions.astype(np.float32)[:, None] * np.array(
                    op.frequencies, np.float32
                )
                result = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * op.amplitude
            case ops.RmsNorm():
                groups = _normalized(inputs[0].reshape(-1, *op.gains.shape), op.epsilon)
                groups = groups * self._weights[op.gains] + (
                    self._weights[op.bias] if op.bias else 0
                )
                result = groups.reshape(inputs[0].shape)
            case ops.Normalize():
                result = _normalized(inputs[0], op.epsilon) * op.gain
            case ops.Input():
                result = step.inputs[self._graph.inputs.index(op)]
            case ops.Linear():
                result = inputs[0] @ self._weights[op.weight].T
                if op.bias:
                    result += self._weights[op.bias]
            case ops.Rope():
                result = _rotate(inputs[0], inputs[1], self._graph.cache.head_dim)
            case ops.Attention():
                parts = [
                    self._attend(op, span, *(x[rows] for x in inputs)) for span, rows in _rows(step)
                ]
                result = np.concatenate(parts)
            case ops.Activate():
                result = ACTIVATIONS[op.activation](inputs[0])
            case ops.Add():
                result = inputs[0] + inputs[1]
            case ops.Multiply():
                result = inputs[0] * inputs[1]
            case ops.Scale():
                result = inputs[0] * op.factor
            case ops.Select():
                wanted = [range(r.stop - span.num_outputs, r.stop) for span, r in _rows(step)]
                result = inputs[0][[row for rows in wanted for row in rows]]
            case _:
                raise TypeError(f"the eager backend has no {type(op).__name__}")
        return result

    def _attend(self, op: ops.Attention, span: Span, *new: Rows) -> Rows:
        """`new` is the span's queries, keys and values."""
        _, heads, head_dim = self._graph.cache
        rows = len(span.tokens)
        seen = np.arange(span.start + rows)
        pages, slots = np.array(span.pages)[seen // self._page_size], seen % self._page_size
        entries = np.stack(new[1:], axis=1).reshape(rows, 2, heads, head_dim)
        self.cache[pages[-rows:], slots[-rows:], op.layer] = entries.clip(
            -LARGEST_HALF, LARGEST_HALF
        )

        # keys and values are [head, position, feature]; queries [group, head, row, feature]
        keys, values = self.cache[pages, slots, op.layer].astype(np.float32).transpose(1, 2, 0, 3)
        queries = new[0].reshape(rows, heads, -1, head_dim).transpose(2, 1, 0, 3)
        distance = _positions(span)[:, None] - seen
        visible = (distance >= 0) & (distance < (op.window or len(seen)))
        scores = np.where(visible, queries @ keys.transpose(0, 2, 1) * op.scale, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed: Rows = weights @ values / weights.sum(axis=-1, keepdims=True)
        return mixed.transpose(2, 1, 0, 3).reshape(rows, -1)


def _normalized(x: Rows, epsilon: float) -> Rows:
    result: Rows = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + epsilon)
    return result


def _positions(span: Span) -> NDArray[np.int64]:
    return np.arange(span.start, span.start + len(span.tokens))


def _rows(step: Step) -> Iterator[tuple[Span, slice]]:
    for span, end in zip(step.spans, accumulate(len(s.tokens) for s in step.spans), strict=True):
        yield span, slice(end - len(span.tokens), end)


def _rotate(x: Rows, angles: Rows, head_dim: int) -> Rows:
    cos, sin = np.split(angles[:, None, :], 2, axis=2)
    half = cos.shape[2]
    first, second, rest = np.split(x.reshape(len(x), -1, head_dim), [half, 2 * half], axis=2)
    turned = np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)
    return turned.reshape(x.shape)
