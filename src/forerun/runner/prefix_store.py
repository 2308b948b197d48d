"""Saves pages and recurrent states in a folder, so that prefixes outlive the process."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import forerun
from forerun import native
from forerun.checkpoints.digest import file_digest
from forerun.config.engine import EngineConfig
from forerun.config.significant import significant_settings
from forerun.runner.backlog import Backlog
from forerun.runner.entry_folder import EntryFolder
from forerun.runner.model import Model
from forerun.runner.pages import Pool

Views = Callable[[int], Sequence[NDArray[Any]]]  # It gives the memory of a page or a slot.
MOST_PENDING_BYTES = 256 << 20  # Beyond so many, pages go unsaved until the disk has caught up.
TOUCH_BYTES = 512  # that a pending note of an entry's use counts as
STAMP_STEP = 1000  # nanoseconds between one page's stamp and the next one's


@cache
def _code_digest() -> str:
    """Hashes Forerun's own code, since a change of it may change bits while the version stays."""
    files = [
        *sorted(Path(forerun.__file__).parent.rglob("*.py")),
        Path(str(native.core().__file__)),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def identity_of(model: Model, config: EngineConfig) -> bytes:
    """Hashes all that decides a page's bits, beside the tokens, salt and adapter in its key."""
    # A GGUF file's config is a part of the file, and so of that file's digest.
    values = model.config.values if model.checkpoint.path.is_dir() else {}
    facts = [
        _code_digest(),
        list(map(file_digest, model.checkpoint.files)),
        {key: value for key, value in values.items() if key[:1] != "_"},
        [format.name for format in model.layout.formats.values()],
        [model.is_dummy, config.block_size],
        significant_settings(config),
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).digest()


class PrefixStore:
    """Copies what pools publish to the folder on a thread of its own, and reads it back into them.

    A later page has an earlier stamp, so the folder drops a prefix from its end.
    """

    def __init__(self, folder: EntryFolder, identity: bytes, views: Mapping[Pool, Views]) -> None:
        self._folder, self._views = folder, views
        self._tags = {pool: identity + bytes([number]) for number, pool in enumerate(views)}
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
            parts = [view.view(np.uint8) for view in self._views[pool](page)]
            data = np.concatenate(parts, axis=None).data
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
        data = self._folder.read(self._name(pool, key), pool.page_bytes)
        if data is None:
            return False
        offset = 0
        for view in self._views[pool](page):
            view[...] = np.frombuffer(data, view.dtype, view.size, offset).reshape(view.shape)
            offset += view.nbytes
        return True

    def flush(self) -> None:
        """Waits until all that is pending has been written."""
        self._own_backlog().wait()

    def _name(self, pool: Pool, key: bytes) -> str:
        return hashlib.blake2b(self._tags[pool] + key, digest_size=16).hexdigest()

    def _own_backlog(self) -> Backlog:
        if self._backlog is None or self._backlog.process != os.getpid():
            self._backlog = Backlog("forerun-prefixes", MOST_PENDING_BYTES)
        return self._backlog
