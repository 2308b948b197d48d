"""Defines how a drafter or a trainer gets the states inside the model, for every token."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.cache.memory import SequenceMemory


class LayerStates(NamedTuple):
    """Holds what one step gave for one sequence, without the rows of a rejected draft."""

    request: Hashable
    memory: SequenceMemory
    tokens: Sequence[int]  # all of the sequence's, with those that the step added
    start: int  # the first row's position
    rows: NDArray[np.float32]  # [token, the layers' inputs side by side]


class StateReader(Protocol):
    """A StateReader is given the inputs of some layers after each step, unless it declines."""

    @property
    def layers(self) -> tuple[int, ...]: ...

    def wants(self, memory: SequenceMemory, rows: int, num_tokens: int, num_left: int) -> bool:
        """Says whether it needs the next rows of a sequence that has `num_left` tokens to go."""

    def read(self, states: Sequence[LayerStates]) -> None:
        """Takes a step's states. The sequences still hold their pages, even those that ended."""
