"""Defines the one owner of a sequence's pages, in every cache group and in the prefix cache."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forerun.arithmetic import ceil_div
from forerun.backends.step import PageCopy, Span
from forerun.cache.pages import (
    PagePool,
    Pool,
    adapter_key,
    image_key,
    long_rope_key,
    page_key,
    salt_key,
)
from forerun.cache.prefix_store import PrefixStore
from forerun.cache.states import SequenceState
from forerun.layout import ABSENT, MAX_LOGGED, MAX_NGRAM
from forerun.model_config import LARGEST_SIZE

# A chat's next turn may differ from this one a little before its prompt's end.
ANCHOR_SLACK_PAGES = 4


class Prefix(NamedTuple):
    """A Prefix is what the prefix cache has of a sequence, counted in pages."""

    length: int  # that every group can restore
    matched: int  # that the groups without a window have, which is where another prompt branched
    next_key: bytes | None  # of the first whole page that it lacks


class ImageMark(NamedTuple):
    """Says which image's rows stand at the positions from `begin` up to `end`."""

    begin: int
    end: int
    digest: bytes


class SequenceMemory:
    """Matches a prefix, reserves, commits and releases, in all groups or in none.

    A group with a window holds only what the last whole page of committed tokens still sees. So a
    rejected draft loses nothing, and a released sequence can be resumed from that page.
    """

    def __init__(
        self,
        pools: Sequence[PagePool],
        state_pool: Pool | None,
        shares_prefixes: bool,
        salt: str | None = None,
        adapter: bytes | None = None,
        store: PrefixStore | None = None,
        images: Sequence[ImageMark] = (),
    ) -> None:
        self._images = images
        self._store, self._began = store, 0
        self._state_pool = state_pool
        # A recurrent layer can undo only its logged rows, among them a draft model's last token.
        self.longest_draft = MAX_LOGGED - 1 if state_pool else LARGEST_SIZE
        self._pools, self._page_size, self._shares = pools, pools[0].page_size, shares_prefixes
        self._root = salt_key(salt) if salt else bytes(16)
        self._root = adapter_key(self._root, adapter) if adapter else self._root
        self._adapter = adapter
        self._keys: list[bytes] = []  # of whole pages; kept through a release, as the tokens are
        self.uses_long_rope = False
        self._clear()

    def _clear(self) -> None:
        self.page_tables: tuple[list[int], ...] = tuple([] for _ in self._pools)
        self.num_cached = 0  # the tokens whose keys and values are in the pages
        self.capacity = 0  # the tokens that the tables have room for
        self._num_whole = 0  # the pages that those tokens fill
        self._anchors: set[int] = set()  # lengths in pages, at which later prompts may branch
        self._state: SequenceState | None = None
        self.drafter_progress: Any = None  # what a drafter has read of these pages

    def switch_to_long_rope(self) -> None:
        """Releases the pages, whose keys were turned by the short factors, and starts anew."""
        self.release()
        self._root, self._keys, self.uses_long_rope = long_rope_key(self._root), [], True

    def restore(self, tokens: Sequence[int], limit: int) -> None:
        """Reads into the prefix cache any longer prefix that the store has, if there is room."""
        if not (store := self._store):
            return
        damaged: set[tuple[Pool, bytes]] = set()

        def has(pool: Pool, key: bytes) -> bool:
            return key in pool or ((pool, key) not in damaged and store.has(pool, key))

        while failed := store.restore(self._entries(self.find_prefix(tokens, limit, has).length)):
            damaged.add(failed)

    def find_prefix(
        self,
        tokens: Sequence[int],
        limit: int,
        has: Callable[[Pool, bytes], bool] = Pool.__contains__,
    ) -> Prefix:
        """Returns the longest hit among the whole pages within the first `limit` tokens."""
        most = matched = limit // self._page_size if self._shares else 0
        for pool in self._pools:
            if not pool.group.window:
                missing = (i for i in range(matched) if not has(pool, self._key(tokens, i)))
                matched = next(missing, matched)
        length = index = matched
        windowed = [pool for pool in self._pools if pool.group.window]
        while needing := [
            *(pool for pool in windowed if index > pool.first_needed(length)),
            *(pool for pool in [self._state_pool] if pool and index == length > 0),
        ]:
            index -= 1
            if not all(has(pool, self._key(tokens, index)) for pool in needing):
                length = index
        lacking = matched if self._state_pool else length
        return Prefix(length, matched, self._key(tokens, lacking) if lacking < most else None)

    def next_key(self, tokens: Sequence[int]) -> bytes | None:
        """Returns the key of the next page that it will publish, if the tokens fill that."""
        is_whole = self._shares and self._num_whole < len(tokens) // self._page_size
        return self._key(tokens, self._num_whole) if is_whole else None

    def open(self, prefix: Prefix, length: int) -> bool:
        """Takes the prefix's pages and reserves for `length` tokens, or else takes nothing."""
        hits = []
        for pool in self._pools:
            first = pool.first_needed(prefix.length)
            found = map(pool.find, self._keys[first : prefix.length])
            hits.append([page for page in found if page is not None])
            wanted = min(ceil_div(length, self._page_size) - first, pool.most_held)
            if wanted - sum(map(pool.is_held, hits[-1])) > pool.num_free:
                return False
        if self._state_pool and not self._open_state(self._state_pool, prefix, length):
            return False
        for pool, table, pages in zip(self._pools, self.page_tables, hits, strict=True):
            for page in pages:
                pool.share(page)
            table += [ABSENT] * (prefix.length - len(pages)) + pages
        self._num_whole = prefix.length
        self.num_cached = self.capacity = prefix.length * self._page_size
        self._anchors = {prefix.length, prefix.matched, length // self._page_size}
        if self._store:
            self._began = time.time_ns()
            for owner, keys in self._entries(prefix.length).items():
                for index, key in enumerate(keys, prefix.length - len(keys)):
                    self._save(owner, key, index, is_hit=True)
        return self.reserve(length)

    def _entries(self, length: int) -> dict[Pool, list[bytes]]:
        """Returns the keys that each pool must have for a prefix of `length` pages."""
        entries: dict[Pool, list[bytes]] = {
            pool: self._keys[pool.first_needed(length) : length] for pool in self._pools
        }
        if self._state_pool and length:
            entries[self._state_pool] = [self._keys[length - 1]]
        return entries

    def _save(self, pool: Pool | None, key: bytes, index: int, is_hit: bool = False) -> None:
        if self._store and pool:
            self._store.save(pool, key, index, self._began, is_hit)

    def _open_state(self, pool: Pool, prefix: Prefix, length: int) -> bool:
        found = pool.find(self._keys[prefix.length - 1]) if prefix.length else None
        if pool.num_free < 1 + (found is not None and not pool.is_held(found)):
            return False
        size = self._page_size
        slot = ABSENT if found is None else found
        self._state = SequenceState(pool, size, slot, prefix.length * size)
        if self._shares:
            self._state.leave_snapshots(length, prefix.matched * size)
        return True

    def span(
        self,
        known: Sequence[int],
        tokens: tuple[int, ...],
        start: int,
        num_outputs: int,
        sure: int,
        num_drafted: int = 0,
    ) -> Span:
        """Returns the sequence's next span. Its tokens before position `sure` are no guesses, and
        `known` has at least those before `start`.

        Once it has run, `commit` must come before the next.
        """
        state = self._state.use(sure) if self._state else None
        own = self.page_tables, num_outputs, self.uses_long_rope, num_drafted, state, self._adapter
        return Span(tokens, start, *own, history=known[max(0, start + 1 - MAX_NGRAM) : start])

    def reserve(self, length: int) -> bool:
        """Makes room for `length` tokens, or else changes nothing.

        A group with a window reserves only so far ahead that the largest step fits.
        """
        if length <= self.capacity:
            return True
        missing, pages = [], ceil_div(length, self._page_size)
        for pool, table in zip(self._pools, self.page_tables, strict=True):
            end = min(pages, pool.first_needed(self._num_whole) + pool.most_held)
            missing.append(end - len(table))
            if missing[-1] > pool.num_free:
                return False
        for pool, table, count in zip(self._pools, self.page_tables, missing, strict=True):
            table += [pool.allocate() for _ in range(count)]
        self.capacity = min(map(len, self.page_tables)) * self._page_size
        return True

    def commit(self, tokens: Sequence[int], num_cached: int) -> None:
        """Records that the first `num_cached` tokens are cached for good.

        It publishes the pages that they fill, and frees those that no window reaches any more.
        """
        self.num_cached = num_cached
        if self._state:
            size = self._page_size
            for end in self._state.finish_step(lambda end: self._key(tokens, end // size - 1)):
                self._save(self._state_pool, self._keys[end // size - 1], end // size - 1)
        before, after = self._num_whole, num_cached // self._page_size
        if after <= before:
            return
        self._num_whole = after
        for pool, table in zip(self._pools, self.page_tables, strict=True):
            for index in range(before, after) if self._shares else ():
                pool.publish(table[index], self._key(tokens, index))
                self._save(pool, self._keys[index], index)
            for index in range(pool.first_needed(before), pool.first_needed(after)):
                is_anchored = any(
                    pool.first_needed(anchor - ANCHOR_SLACK_PAGES) <= index < anchor
                    for anchor in self._anchors
                )
                pool.release([table[index]], is_cold=not is_anchored)
                table[index] = ABSENT

    def publish_tail(self, tokens: Sequence[int]) -> None:
        """Offers the partly filled last page. Only a sequence that is ending may do so."""
        if self.num_cached % self._page_size:
            key = self._tail_key(tokens, self.num_cached)
            for pool, table in zip(self._pools, self.page_tables, strict=True):
                pool.publish(table[self._num_whole], key)
            if self._state and self._state.position == self.num_cached:
                self._state.release(key)
                self._state = None

    def fork_tail(self, tokens: Sequence[int], length: int) -> list[PageCopy]:
        """Returns the copies that cache the rest of `length` tokens, if a published tail has it."""
        if not 0 < length - self.num_cached < self._page_size:
            return []
        key, copies = self._tail_key(tokens, length), []
        for group, (pool, table) in enumerate(zip(self._pools, self.page_tables, strict=True)):
            if (source := pool.find(key)) is None:
                return []
            copies.append(PageCopy(group, source, table[self._num_whole]))
        if self._state and self._state_pool:
            if (slot := self._state_pool.find(key)) is None:
                return []
            self._state.move_to(slot, length)
        self.num_cached = length
        return copies

    def release(self) -> None:
        for pool, table in zip(self._pools, self.page_tables, strict=True):
            pool.release(reversed(table[pool.first_needed(self._num_whole) :]))
        if self._state:
            if self._state.newest_key:
                self._save(self._state_pool, self._state.newest_key, self._num_whole - 1)
            self._state.release()
        self._clear()

    def _key(self, tokens: Sequence[int], index: int) -> bytes:
        size = self._page_size
        while len(self._keys) <= index:
            begin = len(self._keys) * size
            previous = self._keys[-1] if self._keys else self._root
            self._keys.append(self._chained(previous, tokens, begin, begin + size))
        return self._keys[index]

    def _tail_key(self, tokens: Sequence[int], length: int) -> bytes:
        whole = length // self._page_size
        previous = self._key(tokens, whole - 1) if whole else self._root
        return self._chained(previous, tokens, whole * self._page_size, length)

    def _chained(self, previous: bytes, tokens: Sequence[int], begin: int, end: int) -> bytes:
        for image in self._images:
            if image.begin < end and begin < image.end:
                previous = image_key(previous, image.digest, image.begin)
        return page_key(previous, tokens[begin:end])
