"""Decides which rows of which sequences make up the next step. It holds no tensors."""

from collections import deque
from typing import NamedTuple

from forerun.engine.request import Sequence


class Batch(NamedTuple):
    rows: dict[Sequence, int]  # how many of each sequence's uncached tokens to run
    page_copies: list[tuple[int, int]]


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives up its own."""

    def __init__(self, max_sequences: int, max_rows: int) -> None:
        self.max_sequences, self._max_rows = max_sequences, max_rows
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0

    def schedule(self) -> Batch:
        batch = Batch({}, [])
        budget = self._max_rows
        preemptions = self.num_preemptions
        for sequence in [each for each in reversed(self.running) if each.must_switch_rope()]:
            self.running.remove(sequence)
            sequence.table.release()
            self.waiting.appendleft(sequence)
        for sequence in self.running:  # Preemption shortens the list, from its end.
            if not budget or not self._make_room(sequence):
                break
            batch.rows[sequence] = min(sequence.num_pending(), budget)
            budget -= batch.rows[sequence]
        if self.waiting and preemptions == self.num_preemptions:
            self._admit(batch, budget)
        return batch

    def _make_room(self, sequence: Sequence) -> bool:
        while not sequence.table.grow(len(sequence.tokens)):
            if self.preempt_newest() is sequence:
                return False
        return True

    def preempt_newest(self) -> Sequence:
        """It keeps its tokens, and runs them again later to the same bits."""
        sequence = self.running.pop()
        sequence.table.release()
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1
        return sequence

    def _admit(self, batch: Batch, budget: int) -> None:
        coming: set[bytes] = set()  # the pages that this step's newcomers begin with
        while self.waiting and budget and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            tokens, table, request = sequence.tokens, sequence.table, sequence.request
            if sequence.must_switch_rope():
                table.switch_to_long_rope()
            prefix = table.find_prefix(tokens, sequence.first_wanted())
            # Rather than compute the same page twice, wait one step and share it.
            if prefix.next_key in coming or not table.open(prefix, len(tokens)):
                return
            if prefix.next_key:
                coming.add(prefix.next_key)
            if request.is_beam and (copy := table.copy_tail(tokens, len(tokens) - 1)):
                batch.page_copies.append(copy)
            if request.num_cached_tokens is None:
                request.num_cached_tokens = table.num_cached
            self.running.append(self.waiting.popleft())
            batch.rows[sequence] = min(sequence.num_pending(), budget)
            budget -= batch.rows[sequence]

    def retire(self, sequence: Sequence) -> None:
        """For a running sequence that has finished."""
        self.running.remove(sequence)
        if sequence.request.is_beam:
            sequence.table.publish_tail(sequence.tokens)
        sequence.table.release()

    def drop_aborted(self) -> None:
        for sequence in [each for each in self.running if each.completion.finish_reason]:
            self.retire(sequence)
        self.waiting = deque(each for each in self.waiting if not each.completion.finish_reason)
