"""Defines what the eager backend asks of a set of kernels, and what it gives them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.step import Step
from forerun.graph.op import Kernel, Op, Tensor


class Rows:
    """Holds a step, with what kernels derive from it once for all layers."""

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
        """Returns, for each row, 1 if it takes LongRoPE's long factors, and otherwise 0."""
        return np.array([s.uses_long_rope for s in self.step.spans for _ in s.tokens], np.int64)

    @cached_property
    def selected(self) -> NDArray[np.int64]:
        ends = np.cumsum([len(span.tokens) for span in self.step.spans])
        pairs = zip(self.step.spans, ends, strict=True)
        return np.concatenate([np.arange(end - span.num_outputs, end) for span, end in pairs])

    def page_copies(self, group: int) -> list[tuple[int, int]]:
        return [(source, target) for own, source, target in self.step.page_copies if own == group]

    def once(self, key: object, derive: Callable[[], Any]) -> Any:
        """Returns `derive()`, which runs only once a step for each key."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]


class Space(Protocol):
    """A Space is where tensors live. They pass between spaces through the host."""

    name: str
    held_bytes: int  # of weights and cache

    def upload(self, rows: NDArray[np.float32]) -> Tensor: ...

    def download(self, tensor: Tensor) -> NDArray[np.float32]: ...


class Kernels(Protocol):
    """A set of kernels runs some ops on the tensors of one space."""

    @property
    def label(self) -> str: ...

    @property
    def space(self) -> Space: ...

    def bind(self, op: Op) -> Kernel | None:
        """Returns a kernel that holds the op's weights or cache, or None if this set has none."""
