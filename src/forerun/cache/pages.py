"""Tracks who holds each page of the KV cache, and which pages can be found by their tokens."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.graph.caches import CacheGroup


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Returns the key of a page's tokens and, through `previous`, of all before them."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


def salt_key(salt: str) -> bytes:
    """Returns the key before the first page. It is another hash, so no salt can pose as a page."""
    text = salt.encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=16, person=b"salt").digest()


def adapter_key(root: bytes, digest: bytes) -> bytes:
    """Returns the root for pages that are filled under the adapter that has this digest."""
    return hashlib.blake2b(root + digest, digest_size=16, person=b"adapter").digest()


def image_key(previous: bytes, digest: bytes, position: int) -> bytes:
    """Returns what stands before a page that an image touches, since placeholders look alike."""
    data = previous + digest + position.to_bytes(8, "little")
    return hashlib.blake2b(data, digest_size=16, person=b"image").digest()


def long_rope_key(root: bytes) -> bytes:
    """Returns the root for pages that are filled with LongRoPE's long factors."""
    return hashlib.blake2b(root, digest_size=16, person=b"long rope").digest()


class Pool:
    """A Pool hands out pages, or slots of recurrent state. Each is held, idle with a key, blank or
    untouched.

    An idle one is cold if it lies at a place where no prompt is likely to branch. Those are evicted
    first, and few are kept, since every page that was ever touched takes memory. For the same
    reason, no new page is touched while more than `most_idle` are idle.
    """

    def __init__(self, num_pages: int, page_bytes: int, most_cold: int) -> None:
        self.num_pages, self.page_bytes = num_pages, page_bytes
        self.most_idle = num_pages
        self._most_cold, self._clock = most_cold, itertools.count()
        self._holders: dict[int, int] = {}
        self._reusable: OrderedDict[int, int] = OrderedDict()  # with when each became idle
        self._cold: OrderedDict[int, int] = OrderedDict()
        self._blank: list[int] = []
        self.num_touched = 0
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_pages - len(self._holders)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def allocate(self) -> int:
        if not self._blank:
            num_cold, num_idle = len(self._cold), len(self._cold) + len(self._reusable)
            may_grow = num_cold <= self._most_cold and num_idle <= self.most_idle
            if may_grow and self.num_touched < self.num_pages:
                self._blank.append(self.num_touched)
                self.num_touched += 1
            else:
                self._evict(self._victim())
        page = self._blank.pop()
        self._holders[page] = 1
        return page

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def share(self, page: int) -> None:
        self._reusable.pop(page, None)
        self._cold.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page whose contents are final to later sequences, in place of any idle twin."""
        twin = self._page_of.get(key)
        if page in self._key_of or twin in self._holders:
            return
        if twin is not None:
            self._evict(twin)
        self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Iterable[int], is_cold: bool = False) -> None:
        """Drops one hold on each page.

        Pass a sequence's last page first: a page is of no use once its parent is evicted.
        """
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                (self._cold if is_cold else self._reusable)[page] = next(self._clock)
            else:
                self._blank.append(page)

    def discard(self, key: bytes) -> None:
        """Makes the page that has this key blank, if there is one and it is idle."""
        if (page := self._page_of.get(key)) is not None and page not in self._holders:
            self._evict(page)

    def forget_contents(self) -> None:
        for page in [*self._cold, *self._reusable]:
            self._evict(page)
        self._page_of.clear()
        self._key_of.clear()

    def _victim(self) -> int:
        return next(iter(self._cold or self._reusable))

    def _evict(self, page: int) -> None:
        self._reusable.pop(page, None)
        self._cold.pop(page, None)
        del self._page_of[self._key_of.pop(page)]
        self._blank.append(page)


class StatePool(Pool):
    """A StatePool holds slots of recurrent state.

    Cold slots are evicted first only while over their limit. Otherwise old chats' snapshots
    would fill the pool, and a new prompt's would only displace each other.
    """

    def _victim(self) -> int:
        if len(self._cold) > min(self._most_cold, self.most_idle // 2):
            return next(iter(self._cold))
        oldest = [next(iter(idle.items())) for idle in (self._cold, self._reusable) if idle]
        return min(oldest, key=lambda item: item[1])[0]


class PagePool(Pool):
    """A PagePool holds the pages of one cache group."""

    def __init__(
        self, group: CacheGroup, num_pages: int, page_size: int, most_held: int, most_cold: int
    ) -> None:
        super().__init__(num_pages, page_size * group.position_bytes, most_cold)
        self.group, self.page_size = group, page_size
        self.most_held = most_held  # by one sequence
        # A page is here if a drafter has read all of it, with the target's state at its end.
        self.last_states: dict[int, NDArray[np.float32]] = {}

    def allocate(self) -> int:
        page = super().allocate()
        self.last_states.pop(page, None)
        return page

    def first_needed(self, index: int) -> int:
        """Returns the first page of a table that a query at the start of page `index` sees."""
        return self.group.first_seen(index * self.page_size) // self.page_size
