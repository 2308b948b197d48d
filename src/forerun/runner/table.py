"""One sequence's pages, and its use of the prefix cache."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.runner.pages import PagePool, long_rope_key, page_key, salt_key


class Prefix(NamedTuple):
    """What the prefix cache has of a sequence."""

    pages: list[int]
    next_key: bytes | None  # of the first whole page that it lacks


class PageTable:
    def __init__(self, pool: PagePool, shares_prefixes: bool, salt: str | None = None) -> None:
        self._root = salt_key(salt) if salt else bytes(16)
        self._pool, self._shares = pool, shares_prefixes
        self.pages: tuple[int, ...] = ()
        self.num_cached = 0  # the tokens whose keys and values are in the pages
        self._keys: list[bytes] = []  # of whole pages; kept through a release, as the tokens are
        self._num_published = 0
        self.uses_long_rope = False

    def switch_to_long_rope(self) -> None:
        """Releases the pages, whose keys were turned by the short factors, and starts anew."""
        self.release()
        self._root, self._keys, self.uses_long_rope = long_rope_key(self._root), [], True

    @property
    def capacity(self) -> int:
        return len(self.pages) * self._pool.page_size

    def find_prefix(self, tokens: Sequence[int], limit: int) -> Prefix:
        """Looks at whole pages within the first `limit` tokens."""
        pages: list[int] = []
        for index in range(limit // self._pool.page_size if self._shares else 0):
            key = self._key(tokens, index)
            page = self._pool.find(key)
            if page is None:
                return Prefix(pages, key)
            pages.append(page)
        return Prefix(pages, None)

    def open(self, prefix: Prefix, length: int) -> bool:
        """Takes the prefix's pages and room for `length` tokens in all, or else nothing."""
        pool = self._pool
        already_held = sum(map(pool.is_held, prefix.pages))
        if -(-length // pool.page_size) - already_held > pool.num_free:
            return False
        for page in prefix.pages:
            pool.share(page)
        self.pages = tuple(prefix.pages)
        self._num_published = len(self.pages)
        self.num_cached = len(self.pages) * pool.page_size
        return self.grow(length)

    def grow(self, length: int) -> bool:
        """Makes room for `length` tokens, or else changes nothing."""
        missing = -(-length // self._pool.page_size) - len(self.pages)
        if missing > 0:
            if missing > self._pool.num_free:
                return False
            self.pages += tuple(self._pool.allocate() for _ in range(missing))
        return True

    def advance(self, tokens: Sequence[int], num_cached: int) -> None:
        """Records that so many tokens are cached, and offers the pages that they fill."""
        self.num_cached = num_cached
        while self._shares and self._num_published < num_cached // self._pool.page_size:
            index = self._num_published
            self._pool.publish(self.pages[index], self._key(tokens, index))
            self._num_published += 1

    def publish_tail(self, tokens: Sequence[int]) -> None:
        """Offers the partly filled last page. Only for a table that is about to be released."""
        if self.num_cached % self._pool.page_size:
            page = self.pages[self.num_cached // self._pool.page_size]
            self._pool.publish(page, self._tail_key(tokens, self.num_cached))

    def copy_tail(self, tokens: Sequence[int], length: int) -> tuple[int, int] | None:
        """If a published tail has the rest of `length` tokens: the page copy that caches them."""
        if not 0 < length - self.num_cached < self._pool.page_size:
            return None
        source = self._pool.find(self._tail_key(tokens, length))
        if source is None:
            return None
        self.num_cached = length
        return source, self.pages[length // self._pool.page_size]

    def release(self) -> None:
        self._pool.release(reversed(self.pages))
        self.pages, self.num_cached, self._num_published = (), 0, 0

    def _key(self, tokens: Sequence[int], index: int) -> bytes:
        size = self._pool.page_size
        while len(self._keys) <= index:
            begin = len(self._keys) * size
            previous = self._keys[-1] if self._keys else self._root
            self._keys.append(page_key(previous, tokens[begin : begin + size]))
        return self._keys[index]

    def _tail_key(self, tokens: Sequence[int], length: int) -> bytes:
        whole = length // self._pool.page_size
        previous = self._key(tokens, whole - 1) if whole else self._root
        return page_key(previous, tokens[whole * self._pool.page_size : length])
