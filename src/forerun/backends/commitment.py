"""Commits a reserved cache as it fills, on a system that charges for memory that is never touched.

A cache is sized for the longest context, and most runs use little of it. Pools hand out their
lowest pages first, so all that is in use lies below one mark for each pool.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from forerun.backends.step import Step
from forerun.machine import commit_memory

# Each head of each layer takes a call, so a mark moves by a share of itself, and these pages.
GROWTH, LEAST_PAGES = 1 / 4, 16


class Commitment:
    """A Commitment holds each pool's arrays as [head, page, word]. None is the pool of states."""

    def __init__(self, pools: Mapping[int | None, Sequence[NDArray[Any]]]) -> None:
        self._pools, self._marks = pools, dict.fromkeys(pools, 0)

    def reach(self, group: int | None, index: int) -> None:
        """Makes a page, or a slot of recurrent state, usable with all before it."""
        if index < (mark := self._marks[group]):
            return
        end = index + 1 + (0 if group is None else max(LEAST_PAGES, int(index * GROWTH)))
        for array in self._pools[group]:
            for head in array:
                commit_memory(head[mark:end])
        self._marks[group] = end

    def reach_all_of(self, step: Step) -> None:
        for group, source, target in step.page_copies:
            self.reach(group, max(source, target))
        for span in step.spans:
            # The core refuses a span with too many tables or too few.
            for group, table in enumerate(span.page_tables[: len(self._marks) - 1]):
                self.reach(group, max(table, default=-1))
            if use := span.state:
                self.reach(None, max(use.source, use.target, *(slot for _, slot in use.snapshots)))
