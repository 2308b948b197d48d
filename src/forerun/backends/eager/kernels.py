"""What the eager backend asks of a set of kernels, and the names by which users choose ops."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.step import Step
from forerun.graph import ops
from forerun.graph.ops import Graph, Op
from forerun.layout import Activation

Tensor = Any  # [rows, width], of whatever kind its space has
Kernel = Callable[..., Tensor]  # Takes the step's Rows, then the op's inputs.
GATED_NAMES = {Activation.SILU: "SiluAndMul", Activation.GELU_TANH: "GeluAndMul"}


@dataclass(eq=False)
class Gated(Op):
    """activation(gate) * up"""

    gate: Op
    up: Op
    activation: Activation


def pair_gates(graph: Graph) -> Graph:
    def rule(_: Op, op: Op) -> Op:
        match op:
            case ops.Multiply(x=ops.Activate() as gate) if gate.activation in GATED_NAMES:
                return Gated(gate.x, op.y, gate.activation)
        return op

    return graph.rewritten(rule)


def name_of(op: Op) -> str:
    """One of config.devices.OP_NAMES, but for AllReduce, which leaves no choice."""
    match op:
        case ops.Embed():
            return "Embedding"
        case ops.RmsNorm() | ops.Normalize():
            return "RMSNorm"
        case ops.Linear() | ops.Attention() | ops.AllReduce():
            return type(op).__name__
        case ops.Angles() | ops.Rope():
            return "RotaryEmbedding"
        case Gated():
            return GATED_NAMES[op.activation]
    return "Elementwise"


class Rows:
    """A step, with what kernels derive from it once for all layers."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._derived: dict[object, Any] = {}

    @cached_property
    def tokens(self) -> NDArray[np.int64]:
        return np.array([token for span in self.step.spans for token in span.tokens], np.int64)

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        return np.concatenate([s.start + np.arange(len(s.tokens)) for s in self.step.spans])

    @cached_property
    def rope_sets(self) -> NDArray[np.int64]:
        """For each row, 1 if it takes LongRoPE's long factors, and otherwise 0."""
        return np.array([s.uses_long_rope for s in self.step.spans for _ in s.tokens], np.int64)

    @cached_property
    def selected(self) -> NDArray[np.int64]:
        ends = np.cumsum([len(span.tokens) for span in self.step.spans])
        pairs = zip(self.step.spans, ends, strict=True)
        return np.concatenate([np.arange(end - span.num_outputs, end) for span, end in pairs])

    def once(self, key: object, derive: Callable[[], Any]) -> Any:
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]


class Space(Protocol):
    """Where tensors live. They pass between spaces through the host."""

    name: str
    held_bytes: int  # of weights and cache

    def upload(self, rows: NDArray[np.float32]) -> Tensor: ...

    def download(self, tensor: Tensor) -> NDArray[np.float32]: ...


class Kernels(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def space(self) -> Space: ...

    def bind(self, op: Op) -> Kernel | None:
        """A kernel that holds the op's weights or cache, or None if this set has none for it."""
