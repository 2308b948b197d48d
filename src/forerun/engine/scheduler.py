"""Decides which rows of which sequences make up the next step. It holds no tensors.

A caller is one call of `generate`, or one HTTP request. Its sequences run in order, and callers
share the batch evenly. docs/architecture.md gives the rules and their reasons.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from forerun.arithmetic import ceil_div
from forerun.backends.step import PageCopy
from forerun.engine.sequence import Sequence
from forerun.engine.waiting import WaitingQueue

SHORT_ANSWER = 32  # tokens


class Batch(NamedTuple):
    """A Batch is the scheduler's choice of rows, and of pages to copy, for one step."""

    rows: dict[Sequence, int]  # how many of each sequence's uncached tokens to run
    page_copies: list[PageCopy]


class Scheduler:
    """Admits and preempts sequences, and shares each step's rows among those that run."""

    def __init__(self, max_sequences: int, max_rows: int) -> None:
        self._slots, self._max_rows = min(max_sequences, max_rows), max_rows
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # oldest first
        self._shares: Counter[Hashable] = Counter()  # the running sequences, by caller
        self.num_preemptions = 0

    def choose_sequences(self) -> list[PageCopy]:
        """Settles which sequences run, and returns the pages that the next step must copy."""
        preemptions, copies = self.num_preemptions, list[PageCopy]()
        for sequence in [each for each in reversed(self.running) if each.must_switch_rope()]:
            self._stop(sequence)
            self.waiting.put_back(sequence)
        for sequence in self.running:  # Preemption shortens the list, from its end.
            while not sequence.memory.reserve(len(sequence.tokens)):
                if self.preempt(self.running[-1]) is sequence:
                    break
        if self.waiting and preemptions == self.num_preemptions:
            self._admit(copies)
        return copies

    def preempt(self, sequence: Sequence) -> Sequence:
        """Frees a sequence's memory and requeues it. Recomputing its tokens gives the same bits."""
        self._stop(sequence)
        self.waiting.put_back(sequence)
        self.num_preemptions += 1
        return sequence

    def retire(self, sequence: Sequence) -> None:
        """Frees a running sequence that has finished."""
        if sequence.request.is_beam:
            sequence.memory.publish_tail(sequence.tokens)
        self._stop(sequence)

    def drop_finished(self) -> None:
        for sequence in [each for each in self.running if each.completion.finish_reason]:
            self.retire(sequence)
        self.waiting.drop_finished()

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._shares[sequence.request.caller] -= 1
        if not self._shares[sequence.request.caller]:
            del self._shares[sequence.request.caller]
        sequence.memory.release()

    def share_rows(self, limits: Mapping[Sequence, int]) -> dict[Sequence, int]:
        """Gives a row to each decoding sequence, half the rest to the oldest prompt, so that it
        ends, and all that is left to the prompts that are nearest their ends. A bidirectional span
        is never cut.

        A sequence in `limits` can run only the rows before that position, for now.
        """
        pending = {sequence: sequence.num_pending() for sequence in self.running}
        for sequence, limit in limits.items():
            ready = min(pending[sequence], limit - sequence.memory.num_cached)
            if ready <= 0 or (ready < pending[sequence] and sequence.is_at_bidirectional_span()):
                del pending[sequence]
            else:
                pending[sequence] = ready
        if sum(pending.values()) <= self._max_rows:
            return pending
        rows = {sequence: int(count == 1) for sequence, count in pending.items()}
        prompts = [sequence for sequence, count in pending.items() if count > 1]
        budget = self._max_rows - sum(rows.values())
        oldest = prompts[0]
        if not oldest.is_at_bidirectional_span():
            rows[oldest] = min(pending[oldest], ceil_div(budget, 2))
        elif pending[oldest] <= budget:
            rows[oldest] = pending[oldest]
        budget -= rows[oldest]
        for sequence in sorted(prompts, key=lambda each: pending[each] - rows[each]):
            more = min(pending[sequence] - rows[sequence], budget)
            if more == pending[sequence] or not sequence.is_at_bidirectional_span():
                rows[sequence] += more
                budget -= more
        return {sequence: count for sequence, count in rows.items() if count}

    def _admit(self, copies: list[PageCopy]) -> None:
        spare_rows = self._max_rows - sum(each.num_pending() for each in self.running)
        prompts = [each for each in self.running if each.num_pending() > 1]
        reading = {each.request.caller for each in prompts}
        coming = {each.memory.next_key(each.tokens) for each in prompts}
        scoring = {each.request for each in self.running if each.is_scoring}
        passed: set[Hashable] = set()
        while sequence := self._next(passed if spare_rows > 0 else passed | reading):
            tokens, memory, request = sequence.tokens, sequence.memory, sequence.request
            if len(self.running) == self._slots and not self._victim_of(sequence):
                return
            if sequence.must_switch_rope():
                memory.switch_to_long_rope()
            memory.restore(tokens, sequence.first_wanted())
            prefix = memory.find_prefix(tokens, sequence.first_wanted())
            # It waits for a page that it will share, and for the scores that its first output has.
            if (prefix.next_key and prefix.next_key in coming) or request in scoring:
                passed.add(request.caller)
                continue
            while len(self.running) == self._slots or not memory.open(prefix, len(tokens)):
                if not (victim := self._victim_of(sequence)):
                    return
                victim.safe_until = len(victim.tokens) + SHORT_ANSWER
                passed.add(self.preempt(victim).request.caller)
            if request.is_beam and not sequence.ends_in_image:  # Its row must run with the copies.
                copies += memory.fork_tail(tokens, len(tokens) - 1)
            if request.num_cached_tokens is None:
                request.num_cached_tokens = memory.num_cached
            self.waiting.remove_head(sequence)
            self.running.append(sequence)
            self._shares[request.caller] += 1
            spare_rows -= sequence.num_pending()
            reading.add(request.caller)
            coming.add(prefix.next_key)
            if sequence.is_scoring:
                scoring.add(request)

    def _next(self, passed: set[Hashable]) -> Sequence | None:
        """Returns the sequence whose caller has the fewest running, and came first."""
        heads = [each for each in self.waiting.heads() if each.request.caller not in passed]
        if len(heads) > 1 and self._has_express_slot():
            heads.sort(key=lambda each: (each.is_safe, self._is_short(each)), reverse=True)
        return min(heads, key=lambda each: self._shares[each.request.caller], default=None)

    def _victim_of(self, newcomer: Sequence) -> Sequence | None:
        """Returns the running sequence that must make way for a waiting one, if any must."""
        own = self._shares[newcomer.request.caller]
        most = max(self._shares.values(), default=0)
        largest = [s for s in reversed(self.running) if self._shares[s.request.caller] == most]
        if most > own + 1:
            return largest[0]
        if not own and self._is_short(newcomer) and self._has_express_slot():
            return next((each for each in largest if not each.is_safe and self.running[1:]), None)
        return None

    def _has_express_slot(self) -> bool:
        """Says whether a short request may pass the others. One at a time may, so none starves."""
        return bool(self.running) and not any(map(self._is_short, self.running))

    def _is_short(self, sequence: Sequence) -> bool:
        has_short_prompt = len(sequence.request.prompt.tokens) <= self._max_rows
        return has_short_prompt and sequence.completion.max_tokens <= SHORT_ANSWER
