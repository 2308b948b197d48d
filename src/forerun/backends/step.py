"""What the engine asks of a backend, and what it gets back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.graph.ops import CacheShape, Graph, Weight
from forerun.quantization.formats import Format


class Span(NamedTuple):
    """Consecutive tokens of one sequence, whose earlier tokens are in `pages` already."""

    tokens: tuple[int, ...]
    start: int  # the first token's position
    pages: tuple[int, ...]  # the sequence's page table, with room for these tokens
    num_outputs: int  # results are wanted for this many rows, the last ones
    uses_long_rope: bool = False  # LongRoPE's long factors, which `pages` were filled with too


class Lookup(NamedTuple):
    """Prompt lookup, as speculation/ngram.py does it."""

    shortest: int
    longest: int
    length: int  # of a draft
    takes_only_free_rows: bool = False


class Ahead(NamedTuple):
    """Lets spans of one token go on greedily until one of them ends. By span:"""

    histories: Sequence[Sequence[int]]  # its last tokens, as many as lookup is to see
    limits: Sequence[int]  # the most new tokens; its pages have room for them
    stops: Sequence[Collection[int]]
    lookup: Lookup | None


class Round(NamedTuple):
    """One sequence's part in one pass of a step that ran ahead."""

    num_drafted: int
    tokens: list[int]  # those of the draft that were right, and one pick more


class Step(NamedTuple):
    spans: tuple[Span, ...]
    wants_logits: bool = False
    page_copies: tuple[tuple[int, int], ...] = ()  # (from, to), made in order before all else
    inputs: Sequence[NDArray[np.float32]] = ()  # [row, feature], for each of the graph's
    ahead: Ahead | None = None  # only for a backend that `runs_ahead`


class StepResult(NamedTuple):
    """One entry for each output row, in the order of the spans."""

    picks: list[int]  # the argmax, or -1 where the logits hold NaN or have no finite peak
    logits: NDArray[np.float32] | None  # [outputs, vocabulary]; the next step may overwrite them
    states: Sequence[NDArray[np.float32]] = ()  # the graph's, likewise
    rounds: Sequence[Sequence[Round]] = ()  # by span, in place of all else, if it ran ahead


class Ranks(Protocol):
    """Those that hold the other parts of a sharded graph."""

    @property
    def native_gather(self) -> tuple[int, int, int, int]: ...

    def all_reduce(self, tensor: Any) -> Any:
        """Of an array of NumPy's or PyTorch's."""


@dataclass(frozen=True)
class Setup:
    """All that a backend is made from."""

    graph: Graph
    formats: Mapping[Weight, Format]
    weights: Mapping[Weight, NDArray[np.uint8]]  # packed
    num_pages: int
    page_size: int
    max_rows: int
    num_threads: int
    plan_folder: Path | None = None  # where to write each plan as JSON
    ranks: Ranks | None = None


def position_bytes(cache: CacheShape) -> int:
    """The cache memory that one token takes: keys and values in float16, in whole vectors."""
    return cache.layers * cache.heads * 2 * (cache.head_dim + -cache.head_dim % 16) * 2


class Backend(Protocol):
    runs_ahead: bool
    device_bytes: int  # that it holds on a device

    def prepare(self, rows: int) -> None:
        """Does ahead whatever the first step of so many rows would, so that `run` can be timed."""

    def run(self, step: Step) -> StepResult: ...
