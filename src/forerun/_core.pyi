"""Declares the native core. Every call checks its arguments and raises ValueError or TypeError."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

def supported_isas() -> list[str]:
    """Returns the instruction sets that this CPU runs, fastest first."""

def interleave(mapping: NDArray[np.uint8], nodes: int, /) -> bool:
    """Spreads a mapping's pages over NUMA nodes. csrc/runtime/numa.h has the details."""

class Pool:
    """A Pool holds persistent worker threads. It is crowded if they must share cores."""

    def __init__(self, size: int, is_crowded: bool, /) -> None: ...
    @property
    def size(self) -> int: ...

class Isa:
    """An Isa holds the kernels of one instruction set."""

    def __init__(self, name: str, /) -> None: ...
    def argmax(self, logits: NDArray[np.float32], /) -> int:
        """Returns the best token, or -1 if there is a NaN or no finite peak, as `sample` does."""
    def sample(
        self,
        logits: NDArray[np.float32],
        temperature: float,
        min_p: float,
        top_k: int,
        top_p: float,
        seed: int,
        index: int,
        position: int,
        /,
    ) -> int: ...
    def logprobs(
        self, logits: NDArray[np.float32], token: int, top: int, /
    ) -> list[tuple[int, float, int]]:
        """Returns (token, logprob, rank) of `token`, then of the `top` best."""
    def search_scales(
        self, values: NDArray[np.float32], least: int, most: int, scales: NDArray[np.float32], /
    ) -> None:
        """Fills `scales`, one for each equal group of the values."""
    def multiply_adds(self, pool: Pool, bits: int, pieces: int, /) -> int: ...
    def read_memory(
        self, pool: Pool, data: NDArray[np.uint8], streams: int, prefetch: bool, /
    ) -> int: ...

class SuffixIndex:
    """A SuffixIndex finds what followed earlier matches. See csrc/speculation/suffix_index.h."""

    def __len__(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    def extend(self, tokens: Sequence[int], /) -> None: ...
    def drop_oldest(self, count: int, /) -> None: ...
    def continuation(
        self, other: SuffixIndex, depth: int, length: int, factor: float, min_chance: float, /
    ) -> tuple[list[int], list[float]]: ...

class StepLimits:
    """Holds what a GPU's steps must stay within. A group is its number of pages and its window."""

    def __init__(
        self,
        rows: int,
        vocabulary: int,
        page_size: int,
        state_slots: int,
        groups: Sequence[tuple[int, int]],
        /,
    ) -> None: ...
    def lay_out(
        self, spans: tuple[Sequence[object], ...], address: int, adapters: Sequence[int], /
    ) -> bytes:
        """Checks a step, and returns its tables for that address. `adapters` are addresses too."""

class Adapter:
    """An Adapter has (A, B, rank, whether they are float16, scale) for each weight of a program."""

    def __init__(
        self, factors: Sequence[tuple[NDArray[np.uint8], NDArray[np.uint8], int, bool, float]], /
    ) -> None: ...

class Program:
    """A Program is a validated plan, bound to its weights and cache."""

    def __init__(
        self,
        isa: Isa,
        rows: int,
        scratch_bytes: int,
        buffers: bytes,
        instructions: bytes,
        tasks: bytes,
        waits: Sequence[int],
        event_sizes: Sequence[int],
        weights: Sequence[tuple[NDArray[np.uint8], str | None, int, int, NDArray[np.uint16]]],
        cache: NDArray[np.uint16],
        caches: bytes,
        page_size: int,
        ranks: tuple[int, int, int, int] | None = None,
        pages_experts: bool = False,
        states: NDArray[np.float32] | None = None,
    ) -> None:
        """Checks and binds a plan.

        A weight is (bytes, format or None for a vector, channels, columns, grid). `caches` has a
        layout.Cache for each layer's part of `cache`. `ranks` is as in csrc/runtime/plan.h; its
        address alone cannot be checked.
        """
    def run(
        self,
        pool: Pool,
        spans: tuple[Sequence[object], ...],
        scratch: NDArray[np.uint8],
        timings: NDArray[np.int64] | None = None,
        adapters: tuple[Adapter | None, ...] = (),
    ) -> list[int]:
        """Runs one step without the GIL, and returns each output row's argmax.
        `timings` gets a layout.Timing for each task. `adapters` are by span."""

class ExpertCache:
    """An ExpertCache is the policy of csrc/split/expert_cache.h, for replaying routes."""

    def __init__(self, experts: int, slots: int, half_life: float, /) -> None: ...
    def begin_step(self) -> None: ...
    def begin_token(self) -> None: ...
    def use(self, expert: int, /) -> int: ...
    def admit(self) -> int: ...
    def arrive(self, expert: int, /) -> None: ...

class Relay:
    """A Relay runs the steps of a split model, and uploads its experts in the background."""

    def __init__(self, driver: Sequence[int], device_memory: object, /) -> None:
        """`driver` has the addresses of csrc/split/driver.h, which cannot be checked."""
    def add_layer(
        self,
        choices: int,
        experts: int,
        slots: int,
        half_life: float,
        parts: Sequence[tuple[NDArray[np.uint8], int]],
        /,
    ) -> int:
        """Adds a layer's cache. A part is a weight of all experts, and the address of its slots."""
    def run(
        self,
        pool: Pool,
        actions: bytes,
        arguments: bytes,
        parts: Sequence[tuple[Program, tuple[Sequence[object], ...], tuple[Adapter | None, ...]]],
        scratch: NDArray[np.uint8],
        /,
    ) -> int:
        """Takes some layout.Action in turn, and returns 0 or the driver's code of a failure."""
    def stop(self) -> None: ...
    @property
    def counts(self) -> tuple[int, int, int]:
        """Returns the uses of experts that hit, those that missed, and the uploads."""
