"""Keeps a drafter's cache in step with the target's, from the states that the target's steps give.

The drafter uses the target's page numbers, so prefix hits and preemption cover its cache too.
If it has no entries for a page, as for one from the disk, it attends only to the later pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.backends.step import Span
from forerun.cache.memory import SequenceMemory
from forerun.graph.fusion import select_early
from forerun.graph.graph import LAYER_STATES, Graph
from forerun.graph.ops.experts import ExpertLinear
from forerun.graph.ops.linear import Linear
from forerun.runner.layer_states import LayerStates
from forerun.runner.runner import Runner
from forerun.speculation.drafters.runner import DrafterRunner, Work
from forerun.speculation.prefill_budget import PREFILL_SHARE, SHORTEST_ANSWER


@dataclass
class DrafterProgress:
    """A DrafterProgress says which positions of one sequence a drafter's cache has."""

    first: int  # the first position that has an entry
    written: int  # The entries up to here are made from the target's own states.
    states: NDArray[np.float32]  # for the entries from there on
    num_listed: int = 0  # of the sequence's tokens, which the shortlist has been given


def _work_per_token(graph: Graph) -> int:
    """Returns the multiplications that each token of a prompt takes."""
    return sum(
        op.weight.shape[1] * op.width
        for op in select_early(graph, knows_places=True).ops
        if isinstance(op, Linear | ExpertLinear) and not op.selected
    )


class DrafterCache:
    """Reads the target's states for a drafter, and makes the spans of its passes."""

    def __init__(self, runner: DrafterRunner, target: Runner, is_adaptive: bool) -> None:
        self._runner, self._pool, self.layers = runner, target.pools[0], runner.graphs.layers
        self._lag = 0 if runner.graphs.block else 1  # of an entry's state, behind its token
        graph = target.model.graph
        work = _work_per_token(graph.with_layer_outputs(self.layers))
        cost = (work + _work_per_token(runner.graphs.filling)) / _work_per_token(graph) - 1
        # A step's states are gone after it, so the cache is filled at once or never. If that would
        # slow prefill by more than PREFILL_SHARE, only the last share of a prompt is taken in.
        self._share = PREFILL_SHARE / cost if is_adaptive else 1

    def wants(self, memory: SequenceMemory, rows: int, num_tokens: int, num_left: int) -> bool:
        if memory.drafter_progress or self._share >= 1:  # Later requests may draft from its pages.
            return True
        is_near_end = num_tokens - memory.num_cached - rows < num_tokens * self._share
        return is_near_end and num_left >= SHORTEST_ANSWER

    def read(self, states: Sequence[LayerStates]) -> None:
        """Notes the rows. They are run once they fill a page, or with the next draft."""
        size, work = self._pool.page_size, []
        for _, memory, tokens, start, rows in states:
            progress = self._ending_at(memory, start) or self._begin(memory, start, rows[:0])
            progress.states = np.concatenate([progress.states, rows])
            ends = range(start + size - start % size, memory.num_cached + 1, size)
            while ends and (pending := self.pending(memory, tokens, memory.num_cached, 0)):
                work.append(pending)
            for end in ends:
                if progress.first <= max(self._lag, end - size):
                    page = memory.page_tables[0][end // size - 1]
                    self._pool.last_states[page] = rows[end - start - 1 :][: self._lag].copy()
        list(self._runner.run(self._runner.graphs.filling, work))

    def is_current(self, memory: SequenceMemory, tokens: Sequence[int]) -> bool:
        """Says whether the target has given the states of all tokens but the newest."""
        return self._ending_at(memory, len(tokens) - 1) is not None

    def pending(
        self, memory: SequenceMemory, tokens: Sequence[int], end: int, num_outputs: int
    ) -> Work | None:
        """Returns the work that makes the entries before position `end`, or as many of them as a
        pass holds. It must then be run.
        """
        progress, size = memory.drafter_progress, self._pool.page_size
        # The target gives up the pages that lie behind its window.
        first_kept = self._pool.first_needed(memory.num_cached // size) * size
        progress.first = max(progress.first, first_kept)
        start = max(progress.first, progress.written)
        if start >= (end := min(end, start + self._runner.max_rows)):
            return None
        states = progress.states[start - progress.written : end - progress.written]
        progress.states, progress.written = progress.states[end - progress.written :].copy(), end
        return Work(
            self.span(memory, tokens[start:end], start, num_outputs), {LAYER_STATES: states}
        )

    def span(
        self, memory: SequenceMemory, tokens: Sequence[int], start: int, num_outputs: int
    ) -> Span:
        pages = memory.page_tables[0]
        pages = [max(page, 0) for page in pages] if self._pool.group.window else pages
        first = memory.drafter_progress.first
        span = Span(tuple(tokens), start, [pages], num_outputs)
        return span._replace(first_seen=first, is_bidirectional=True)

    def _ending_at(self, memory: SequenceMemory, end: int) -> DrafterProgress | None:
        progress: DrafterProgress | None = memory.drafter_progress
        reached = progress and progress.written - self._lag + len(progress.states)
        return progress if reached == end else None

    def _begin(
        self, memory: SequenceMemory, start: int, no_rows: NDArray[np.float32]
    ) -> DrafterProgress:
        """Begins a sequence, after as many pages of a prefix hit as the drafter has entries for."""
        size, pages, known = self._pool.page_size, memory.page_tables[0], self._pool.last_states
        first = last = 0 if start % size else start // size
        while first and pages[first - 1] in known:
            first -= 1
        if first < last:
            progress = DrafterProgress(max(self._lag, first * size), start, known[pages[last - 1]])
        else:
            progress = DrafterProgress(start + self._lag, start + self._lag, no_rows)
        memory.drafter_progress = progress
        return progress
