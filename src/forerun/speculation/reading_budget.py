"""Decides when a draft model reads a sequence, and how much of it.

No one knows how long an answer will be. So reading may take only a small share of the time that the
sequence has had so far, and even an answer that ends at once loses no more than that.
"""

from collections.abc import Callable
from typing import Protocol

from forerun.speculation.protocol import Context

READING_SHARE = 0.03
FREE_ROWS = 16  # So many cost little more than the draft's first token, and go with that.
SHORTEST_END, LONGEST_END = 24, 1024  # in tokens, where only a sequence's end is read
TIMED_TOKENS = 64  # Fewer say little about the price of one.
DOUBLING_LENGTH = 2048  # Attention doubles the cost of reading a text that is about this long.
SHORTEST_ANSWER = 4  # that may repay any reading
HOPED_SAVING = 0.3  # of the steps that are left


class Reader(Protocol):
    """A Reader is a proposer that must run a sequence's tokens before it can draft."""

    longest: int  # text that it can hold

    def seconds_per_token(self, clock: Callable[[], float]) -> float: ...

    def backlog(self, context: Context) -> tuple[int, int]:
        """Returns how many tokens it has yet to read, and how many others it has skipped."""

    def read(self, context: Context, skipped: int) -> bool:
        """Reads a sequence without so many tokens after its first few, if it has the room."""


class ReadingBudget:
    """Has a reader read all of a sequence, or its end, once the sequence can afford that."""

    def __init__(self, reader: Reader, clock: Callable[[], float]) -> None:
        self._reader, self._clock = reader, clock
        self._price = reader.seconds_per_token(clock)
        self._spent: dict[Context, float] = {}

    def is_ready(self, context: Context, step_seconds: float) -> bool:
        """Reads what can be afforded now, and says whether the reader can draft."""
        (unread, skipped), length = self._reader.backlog(context), len(context.tokens)
        if unread <= FREE_ROWS and not skipped:
            return True
        if (left := context._max_length - length) < SHORTEST_ANSWER:
            return unread <= FREE_ROWS
        credit = READING_SHARE * context._seconds - self._spent.get(context, 0)
        credit = min(credit, HOPED_SAVING * step_seconds * left)
        whole = length if skipped else unread  # Without the gap, every position is another.
        if length < self._reader.longest and self._cost(whole, length) <= credit:
            return self._read(context, 0, whole)
        if unread <= FREE_ROWS:
            return True
        if skipped and self._cost(unread, length - skipped) <= credit:
            return self._read(context, skipped, unread)
        end = int(credit / self._cost(1, min(length, LONGEST_END) // 2))
        end = min(end, LONGEST_END, self._reader.longest // 2)
        return SHORTEST_END <= end < unread and self._read(context, length - end, end)

    def release(self, context: Context) -> None:
        self._spent.pop(context, None)

    def _cost(self, tokens: int, length: int) -> float:
        return self._price * tokens * (1 + length / DOUBLING_LENGTH)

    def _read(self, context: Context, skipped: int, tokens: int) -> bool:
        began = self._clock()
        if not self._reader.read(context, skipped):
            return False
        seconds = self._clock() - began
        self._spent[context] = self._spent.get(context, 0) + seconds
        if tokens >= TIMED_TOKENS:
            ratio = seconds / self._cost(tokens, len(context.tokens) - skipped)
            self._price *= min(max(ratio, 0.5), 2) ** 0.5
        return True
