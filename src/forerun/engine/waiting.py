"""Queues the sequences that wait for a place in the batch, in one line for each caller."""

from collections import deque
from collections.abc import Hashable, Iterable

from forerun.engine.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._lines: dict[Hashable, deque[Sequence]] = {}  # in the order in which they came
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def heads(self) -> list[Sequence]:
        """Returns each caller's next sequence."""
        return [line[0] for line in self._lines.values()]

    def extend(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._lines.setdefault(sequence.request.caller, deque()).append(sequence)
            self._size += 1

    def put_back(self, sequence: Sequence) -> None:
        """Puts a sequence that has run at the head of its line, and that line first."""
        caller = sequence.request.caller
        self._lines = {caller: deque(), **self._lines}
        self._lines[caller].appendleft(sequence)
        self._size += 1

    def remove_head(self, sequence: Sequence) -> None:
        line = self._lines[sequence.request.caller]
        line.popleft()
        self._size -= 1
        if not line:
            del self._lines[sequence.request.caller]

    def drop_finished(self) -> None:
        lines, self._lines, self._size = self._lines.values(), {}, 0
        self.extend(each for line in lines for each in line if not each.completion.finish_reason)
