"""Decides when a draft model prefills a sequence, and how much of it.

No one knows how long an answer will be. So prefill may take only a small share of the time that the
sequence has had so far, and part of what its drafts have saved. Even an answer that ends at once
then loses no more than that share.
"""

from collections.abc import Callable
from typing import Protocol

from forerun.speculation.protocol import Context

PREFILL_SHARE = 0.03
REINVESTED_SHARE = 0.5  # of the time that a sequence's drafts have saved
FREE_ROWS = 16  # A backlog this short runs with the draft's first token, at little extra cost.
SHORTEST_END, LONGEST_END = 8, 1024  # in tokens, where only a sequence's end is prefilled
TIMED_TOKENS = 64  # A shorter prefill is too noisy to price a token by.
DOUBLING_LENGTH = 2048  # Attention doubles the cost of prefill for a text that is about this long.
SHORTEST_ANSWER = 4  # With fewer tokens left, no prefill can pay for itself.
# These shares of the remaining steps are expected to be saved: by drafting at all, and by drafting
# from the whole text in place of its end.
HOPED_SAVING, HOPED_REFINEMENT = 0.3, 0.08


class Prefiller(Protocol):
    """A Prefiller is a proposer that must run a sequence's tokens before it can draft."""

    longest: int  # text that it can hold

    def seconds_per_token(self, rows: int, clock: Callable[[], float]) -> float:
        """Times a step of up to so many rows."""

    def backlog(self, context: Context) -> tuple[int, int]:
        """Returns how many tokens it has yet to prefill, and how many others it has skipped."""

    def prefill(self, context: Context, skipped: int) -> bool:
        """Prefills a sequence, less `skipped` tokens after its first few, if it has the room."""


class PrefillBudget:
    """Has a draft model prefill a sequence, or its end, once the sequence can afford that."""

    def __init__(self, model: Prefiller, clock: Callable[[], float]) -> None:
        self._model, self._clock = model, clock
        self._price = model.seconds_per_token(TIMED_TOKENS, clock)
        self.pass_seconds = model.seconds_per_token(1, clock)
        self._spent: dict[Context, float] = {}

    def is_ready(self, context: Context, step_seconds: float) -> bool:
        """Prefills what can be afforded now, and says whether the model can draft."""
        (pending, skipped), length = self._model.backlog(context), len(context.tokens)
        if pending <= FREE_ROWS and not skipped:
            return True
        if (left := context._max_length - length) < SHORTEST_ANSWER:
            return pending <= FREE_ROWS
        credit = PREFILL_SHARE * context._seconds - self._spent.get(context, 0)
        credit += REINVESTED_SHARE * max(0, context._saved_seconds)
        hoped = HOPED_SAVING if pending > FREE_ROWS else HOPED_REFINEMENT
        credit = min(credit, hoped * step_seconds * left)
        whole = length if skipped else pending  # Closing a gap moves every later position.
        if length < self._model.longest and self._cost(whole, length) <= credit:
            return self._prefill(context, 0, whole)
        if pending <= FREE_ROWS:
            return True
        if skipped and self._cost(pending, length - skipped) <= credit:
            return self._prefill(context, skipped, pending)
        end = int(credit / self._cost(1, min(length, LONGEST_END) // 2))
        end = min(end, LONGEST_END, self._model.longest // 2)
        return SHORTEST_END <= end < pending and self._prefill(context, length - end, end)

    def release(self, context: Context) -> None:
        self._spent.pop(context, None)

    def _cost(self, tokens: int, length: int) -> float:
        return self._price * tokens * (1 + length / DOUBLING_LENGTH)

    def _prefill(self, context: Context, skipped: int, tokens: int) -> bool:
        began = self._clock()
        if not self._model.prefill(context, skipped):
            return False
        seconds = self._clock() - began
        self._spent[context] = self._spent.get(context, 0) + seconds
        if tokens >= TIMED_TOKENS:
            ratio = seconds / self._cost(tokens, len(context.tokens) - skipped)
            self._price *= min(max(ratio, 0.5), 2) ** 0.5
        return True
