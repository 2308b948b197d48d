"""Says how a token is picked from a row of logits, so that a sampler or a backend can do it."""

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from forerun._core import Isa

NO_TOKEN = -1  # The logits hold NaN, or have no finite peak.
RULED_OUT = -2  # A backend gives this if they had one before a Pick's mask and edits.


class Change(Enum):
    KEEP_ONLY = 0
    BAN = 1
    ADD = 2
    PENALIZE = 3  # It divides a positive logit by the value, and multiplies any other.


class Edit(NamedTuple):
    """An Edit changes the logits of some tokens. One that is listed twice is changed once."""

    change: Change
    tokens: NDArray[np.integer]
    values: ArrayLike = 0  # in float32, for each token or for all


class Pick(NamedTuple):
    """A Pick is a request's sampling parameters, as they apply at one position."""

    seed: int = 0
    sample: int = 0
    position: int = 0  # of the token. The noise follows from these three.
    temperature: float = 0  # 0 is greedy.
    min_p: float = 0
    top_k: int = 0
    top_p: float = 1
    edits: Sequence[Edit] = ()  # in order
    allowed: NDArray[np.bool_] | None = None  # by token
    wants_chance: bool = False  # the token's probability, at temperature 1

    def token_of(self, raw: NDArray[np.float32], kernels: "Isa") -> int:
        """Picks on the CPU, and returns NO_TOKEN where that fails. The logits stay as they are."""
        logits = self._edited(raw)
        if not self.temperature:
            return kernels.argmax(logits)
        filters = self.min_p, min(self.top_k, len(logits)), self.top_p
        return kernels.sample(logits, self.temperature, *filters, *self[:3])

    def _edited(self, raw: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the logits that it picks from. Each step is one IEEE operation, and so has the
        same bits everywhere.
        """
        if self.allowed is not None:
            logits = np.where(self.allowed, raw, -np.inf)
        else:
            logits = raw.copy() if self.edits else raw
        for change, tokens, values in self.edits:
            own = logits[tokens]
            if change is Change.KEEP_ONLY:
                logits.fill(-np.inf)
            elif change is Change.BAN:
                own.fill(-np.inf)
            elif change is Change.ADD:
                own += values
            else:
                own = np.where(own > 0, own / values, own * values)
            logits[tokens] = own
        return logits
