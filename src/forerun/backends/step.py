"""What the engine asks of a backend, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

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


class Step(NamedTuple):
    spans: tuple[Span, ...]
    wants_logits: bool = False
    page_copies: tuple[tuple[int, int], ...] = ()  # (from, to), made in order before all else
    inputs: Sequence[NDArray[np.float32]] = ()  # [row, feature], for each of the graph's


class StepResult(NamedTuple):
    """One entry for each output row, in the order of the spans."""

    picks: list[int]  # the argmax, or -1 where the logits hold NaN or have no finite peak
    logits: NDArray[np.float32] | None  # [outputs, vocabulary]; the next step may overwrite them
    states: Sequence[NDArray[np.float32]] = ()  # the graph's, likewise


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


class Backend(Protocol):
    def __init__(self, setup: Setup) -> None: ...

    @staticmethod
    def position_bytes(cache: CacheShape) -> int:
        """The cache memory that one token takes."""

    def prepare(self, rows: int) -> None:
        """Does ahead whatever the first step of so many rows would, so that `run` can be timed."""

    def run(self, step: Step) -> StepResult: ...
