"""Defines what a backend is made from, and all that its callers may ask of it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.backends.picks import Pick
from forerun.backends.profile import Profile
from forerun.backends.step import NamedRows, Step, StepResult
from forerun.graph.graph import Graph
from forerun.graph.images import ImageRules
from forerun.graph.op import Tensor
from forerun.graph.splitting import WHOLE, Split
from forerun.graph.weights import Weight
from forerun.quantization.formats import Format

Result = TypeVar("Result")


class Ranks(Protocol):
    """Stands for the processes that hold the other parts of a sharded graph."""

    rank: int
    size: int

    @property
    def native_gather(self) -> tuple[int, int, int, int]: ...

    def gathered(self, value: Result) -> list[Result]: ...

    def all_reduce(self, tensor: Any) -> Any:
        """Returns the sum of an array of NumPy's or PyTorch's over all ranks, in rank order."""


@dataclass(frozen=True)
class BackendConfig:
    """Holds all that a backend is made from."""

    graph: Graph
    formats: Mapping[Weight, Format]
    weights: Mapping[Weight, NDArray[np.uint8]]  # packed
    num_pages: tuple[int, ...]  # for each of the graph's cache groups
    page_size: int
    max_rows: int
    num_threads: int
    plan_folder: Path | None = None  # where to write each plan as JSON
    ranks: Ranks | None = None
    num_states: int = 0  # slots of recurrent state
    pages_experts: bool = False  # They do not all fit in memory, and are read as they are chosen.
    takes_adapters: bool = False
    image_rules: ImageRules | None = None  # of any images that steps will have
    split: Split = WHOLE
    head_tokens: NDArray[np.int32] | None = None  # of the logits, if the head has only some
    # It shares the weights that this one has too, if both are on one device, and perhaps its cache.
    lender: "Backend | None" = None
    shares_cache: bool = False
    # These give the inputs that follow from a step's tokens, by name.
    tables: Mapping[str, Callable[[Step], NDArray[np.float32]]] = field(default_factory=dict)

    def input(self, step: Step, name: str, width: int) -> NDArray[np.float32]:
        """Returns the rows of one of the graph's inputs."""
        return self.tables[name](step) if name in self.tables else step.input(name, width)


class EarlierRows(NamedTuple):
    """Names an output row of an earlier link for each of a step's spans, which have one token."""

    link: int
    rows: Sequence[int]


class Link(NamedTuple):
    """A Link is one step of a chain, whose tokens and inputs may be unknown to the host."""

    backend: "Backend"
    step: Step
    tokens: EarlierRows | None = None  # whose picks it runs
    inputs: EarlierRows | None = None  # whose outputs are its inputs, by their names


class Backend:
    """A Backend holds a graph's weights and caches, and runs its steps.

    It raises for a step that has something which its platform `lacks`.
    """

    runs_multi_step = looks_up = has_plans = is_sharded = False
    # It follows any Pick, and runs chains. One that only `runs_multi_step` draws with no filter.
    picks = False
    kept_rows = 0  # If a step has no more output rows, they stay there for `pick` or for a Link.
    device_bytes = 0  # that it holds on a device
    native_seconds = 0.0  # that it has spent in the native core
    profile: Profile | None = None  # One that `has_plans` records each task's times there.

    def prepare(self, rows: int) -> None:
        """Does ahead whatever the first step with `rows` rows would, so that `run` can be timed."""

    def run(self, step: Step) -> StepResult:
        raise NotImplementedError

    def run_chain(self, links: Sequence[Link]) -> list[StepResult]:
        """Runs steps of backends on its device, up to the first that picks a stop."""
        raise NotImplementedError

    def pick(self, row: int, pick: Pick) -> int:
        """Picks from an output row of the last step, for which that had no Pick."""
        raise NotImplementedError

    def refresh(self, array: NDArray[Any], begin: int = 0, end: int | None = None) -> None:
        """Takes note that some bytes of a weight, or of the head's tokens, have changed."""

    def cache_parts(self, group: int | None, index: int) -> list[Tensor]:
        """Returns views of a page of a cache group, or for None of a slot of recurrent state."""
        raise NotImplementedError

    def size_of(self, group: int | None) -> int:
        """Returns the bytes that `read` gives."""
        return sum(part.nbytes for part in self.cache_parts(group, 0))

    def read(self, group: int | None, index: int) -> NDArray[np.uint8]:
        """Returns a copy of a page or a slot."""
        parts = map(_on_host, self.cache_parts(group, index))
        return np.concatenate([part.ravel().view(np.uint8) for part in parts])

    def write(self, group: int | None, index: int, data: memoryview) -> None:
        """Fills a page or a slot with what `read` gave."""
        for part in self.cache_parts(group, index):
            values = np.frombuffer(data[: part.nbytes], _on_host(part).dtype).reshape(part.shape)
            part[...] = values if isinstance(part, np.ndarray) else part.new_tensor(values)
            data = data[part.nbytes :]

    def on_ranks(self, action: Callable[["Backend"], Result]) -> list[Result]:
        """Calls `action` with each rank's own backend, and returns what it gave on each."""
        return [action(self)]

    def rates(self) -> tuple[float, float, float] | None:
        """Returns its device's best rates, if it has kernels that measure them: of reading bytes,
        and of multiply-adds in int8 and in float32.
        """
        return None

    def check(self) -> None:
        """Raises if it can no longer run. It is for a caller that may be idle for long."""

    def close(self) -> None:
        """Lets go of its memory, threads and files, even if something still refers to it."""
        vars(self).clear()


class Encoder(Backend):
    """An Encoder runs one long step in slices, so that other steps can run between them."""

    config: BackendConfig

    def encode(self, inputs: NamedRows) -> Generator[None, None, NDArray[np.float32]]:
        """Yields after each slice, and returns the rows of the graph's outputs, side by side."""
        raise NotImplementedError


def _on_host(tensor: Tensor) -> NDArray[Any]:
    return tensor if isinstance(tensor, np.ndarray) else tensor.cpu().numpy()
