"""Who holds each page of the KV cache, and which pages can be found again by their tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Stands for a page's tokens and, through `previous`, all before them."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


def salt_key(salt: str) -> bytes:
    """Stands before a sequence's first page. It is another hash, so no salt can pose as a page."""
    return hashlib.blake2b(
        salt.encode(errors="surrogatepass"), digest_size=16, person=b"salt"
    ).digest()


def long_rope_key(root: bytes) -> bytes:
    """Returns the root for pages that are filled with LongRoPE's long factors."""
    return hashlib.blake2b(root, digest_size=16, person=b"long rope").digest()


class PagePool:
    """Each page is in one state: held, reusable (idle, but it has a key), blank or untouched."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self._holders: dict[int, int] = {}
        self._reusable: OrderedDict[int, None] = OrderedDict()  # idle the longest first
        self._blank: list[int] = []
        self._touched = 0
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._reusable) + self.num_pages - self._touched

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.num_pages:
            page = self._touched
            self._touched += 1
        else:
            page, _ = self._reusable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def share(self, page: int) -> None:
        self._reusable.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page whose contents are final to later sequences."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Iterable[int]) -> None:
        """Pass a sequence's last page first: a page is of no use once its parent is evicted."""
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._reusable[page] = None
            else:
                self._blank.append(page)

    def forget_contents(self) -> None:
        self._blank += self._reusable
        self._reusable.clear()
        self._page_of.clear()
        self._key_of.clear()
