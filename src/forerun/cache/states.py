"""Keeps a sequence's recurrent state, and decides where to leave snapshots of it.

A state cannot be wound back, so a later prompt can begin only at a snapshot. Each is taken at the
end of a page, and published under that page's key. docs/kinds.md explains the places.
"""

from collections.abc import Callable

from forerun.arithmetic import ceil_div
from forerun.backends.step import StateUse
from forerun.cache.pages import Pool
from forerun.layout import ABSENT

SNAPSHOT_TOKENS = 256  # between a prompt's snapshots, if the pool has room for them all
PROMPT_END_TOKENS = 8  # A chat's next turn may differ in these, such as an opening <think>.


class SequenceState:
    """Holds a sequence's own slot, and the snapshots that its next step reads or writes."""

    def __init__(self, pool: Pool, page_size: int, source: int, position: int) -> None:
        """Begins at the snapshot in `source`, or at ABSENT. The pool must have room for both."""
        self._pool, self._page_size = pool, page_size
        self._source, self.position = source, position
        if source != ABSENT:
            pool.share(source)
        self._slot = pool.allocate()
        self._under_way: StateUse | None = None
        self._prompt_length: int | None = None  # None if it leaves no snapshots
        self._anchors: set[int] = set()  # positions at which later prompts are likely to branch
        self._regular: set[int] = set()
        self.newest_key: bytes | None = None  # of its one snapshot past the prompt

    def leave_snapshots(self, prompt_length: int, branch: int) -> None:
        """Chooses the places for a prompt that parts from an earlier one at `branch`."""
        ends = (branch, prompt_length - 1, prompt_length - 1 - PROMPT_END_TOKENS)
        self._prompt_length, self._anchors = prompt_length, set(map(self._boundary, ends))
        places = range(SNAPSHOT_TOKENS, prompt_length, SNAPSHOT_TOKENS)
        step = ceil_div(len(places), max(1, self._pool.num_pages // 2 - 2)) or 1
        self._regular = set(map(self._boundary, [*places[step - 1 :: step], *places[-2:]]))

    def move_to(self, source: int, position: int) -> None:
        """Begins at a later snapshot instead."""
        self._drop_source()
        self._pool.share(source)
        self._source, self.position = source, position

    def use(self, committed: int) -> StateUse:
        """Returns what a step must do to commit the state to the tokens before `committed`."""
        places = set()
        if self._prompt_length is not None:
            places = self._anchors | self._regular if self.position < self._prompt_length else set()
            if committed >= self._prompt_length:
                places = places | {self._boundary(committed)}
        due = sorted(place for place in places if self.position < place <= committed)
        due = due[max(0, len(due) - self._pool.num_free) :]
        snapshots = [(place, self._pool.allocate()) for place in due]
        self._under_way = StateUse(self._source, self._slot, self.position, committed, snapshots)
        return self._under_way

    def finish_step(self, key_at: Callable[[int], bytes]) -> list[int]:
        """Records that the step has run, and publishes its snapshots.

        It returns the places of those within the prompt. A later one soon gives way to the next.
        """
        if (use := self._under_way) is None:
            return []
        self._drop_source()
        self._source, self.position, self._under_way = self._slot, use.target_position, None
        for place, slot in use.snapshots:
            self._pool.publish(slot, key_at(place))
            self._pool.release([slot], is_cold=place in self._regular - self._anchors)
            if place >= (self._prompt_length or 0):
                if self.newest_key:
                    self._pool.discard(self.newest_key)
                self.newest_key = key_at(place)
        return [place for place, _ in use.snapshots if place < (self._prompt_length or 0)]

    def release(self, key: bytes | None = None) -> None:
        """Frees its slots. With a key, its own stays as a snapshot."""
        self._drop_source()
        if key:
            self._pool.publish(self._slot, key)
        self._pool.release([self._slot], is_cold=True)
        if self._under_way:
            self._pool.release(slot for _, slot in self._under_way.snapshots)

    def _drop_source(self) -> None:
        if self._source not in (ABSENT, self._slot):
            self._pool.release([self._source])

    def _boundary(self, position: int) -> int:
        return position - position % self._page_size
