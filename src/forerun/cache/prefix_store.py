"""Saves pages and recurrent states in a folder, so that prefixes outlive the process."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import partial

from forerun.backends.backend import Backend
from forerun.cache.backlog import Backlog
from forerun.cache.entry_folder import EntryFolder
from forerun.cache.pages import Pool

MOST_PENDING_BYTES = 256 << 20  # Beyond these, pages go unsaved until the disk has caught up.
TOUCH_BYTES = 512  # that a pending note of an entry's use counts as
STAMP_STEP = 1000  # nanoseconds between one page's stamp and the next one's


class PrefixStore:
    """Copies what pools publish to the folder on a thread of its own, and reads it back into them.

    A later page has an earlier stamp, so the folder drops a prefix from its end.
    """

    def __init__(
        self,
        folder: EntryFolder,
        identity: bytes,
        backend: Backend,
        groups: Mapping[Pool, int | None],
    ) -> None:
        """`groups` has each pool's cache group, or None for that of recurrent states."""
        self._folder, self._backend, self._groups = folder, backend, groups
        self._tags = {pool: identity + bytes([number]) for number, pool in enumerate(groups)}
        self._backlog: Backlog | None = None

    def has(self, pool: Pool, key: bytes) -> bool:
        return self._name(pool, key) in self._folder

    def save(self, pool: Pool, key: bytes, index: int, began: int, is_hit: bool) -> None:
        """Saves what a pool has under a key. Of a hit that is saved already, it notes only the use.
        Whatever had to be computed is written anew, since its entry may be damaged.

        `index` is the page's place in its sequence, and `began` the time, in nanoseconds, at
        which that began to run.
        """
        name, stamp = self._name(pool, key), began - index * STAMP_STEP
        backlog = self._own_backlog()
        if backlog.is_full:
            return
        if name in backlog or (is_hit and name in self._folder):
            backlog.add(partial(self._folder.touch, name, stamp), "", TOUCH_BYTES)
        elif (page := pool.find(key)) is not None:
            data = self._backend.read(self._groups[pool], page).data
            backlog.add(partial(self._folder.write, name, data, stamp), name, len(data))

    def restore(self, entries: Mapping[Pool, Sequence[bytes]]) -> tuple[Pool, bytes] | None:
        """Gives each pool those of the keys that it lacks, unless one has no room for them all.

        It returns the first entry that turns out to be damaged or gone.
        """
        held = {
            pool: [p for p in map(pool.find, keys) if p is not None]
            for pool, keys in entries.items()
        }
        for pool, keys in entries.items():
            if len(keys) - sum(map(pool.is_held, held[pool])) > pool.num_free:
                return None
        if all(len(held[pool]) == len(keys) for pool, keys in entries.items()):
            return None
        for pool, pages in held.items():
            for page in pages:
                pool.share(page)  # It must not make way for the others.
        try:
            for pool, keys in entries.items():
                for key in [key for key in keys if key not in pool]:
                    held[pool].append(pool.allocate())
                    if not self._load(pool, key, held[pool][-1]):
                        return pool, key
                    pool.publish(held[pool][-1], key)
        finally:
            for pool, pages in held.items():
                pool.release(reversed(pages))
        return None

    def _load(self, pool: Pool, key: bytes, page: int) -> bool:
        """Fills a page that the caller holds, and says whether its entry was sound."""
        size = self._backend.size_of(self._groups[pool])
        if (data := self._folder.read(self._name(pool, key), size)) is not None:
            self._backend.write(self._groups[pool], page, data)
        return data is not None

    def flush(self) -> None:
        """Waits until all that is pending has been written."""
        self._own_backlog().wait()

    def _name(self, pool: Pool, key: bytes) -> str:
        return hashlib.blake2b(self._tags[pool] + key, digest_size=16).hexdigest()

    def _own_backlog(self) -> Backlog:
        if self._backlog is None or self._backlog.process != os.getpid():
            self._backlog = Backlog("forerun-prefixes", MOST_PENDING_BYTES)
        return self._backlog
