"""Keeps entries as files in a folder of limited size, which several processes may share."""

import fcntl
import heapq
import logging
import os
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

from xxhash import xxh3_128

SUFFIX = ".prefix"  # No other file of the folder is ever touched.
CHECK_BYTES = 16
_owner_only = partial(os.open, mode=0o600)


def _check(name: str, data: bytes | memoryview) -> bytes:
    """Returns the hash that ends a file. It covers the name, so no file can stand for another."""
    digest = xxh3_128(name.encode())
    digest.update(data)
    return digest.digest()


class EntryFolder:
    """An EntryFolder drops the entries with the earliest stamps, which are their files' times.

    Any thread may read, and one at a time may write. No failure of the disk is raised.
    """

    def __init__(self, path: Path, limit: int) -> None:
        self._path, self._limit = path, limit
        self._entries: list[tuple[int, str]] = []  # a heap by stamp
        self._sizes: dict[str, int] = {}
        self._total, self._has_warned = 0, False
        self._last_write = b"none"
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise ValueError(f"prefix_cache_dir {path} is no folder") from None
        except OSError as error:
            self._warn(error)
        self.write("", None, 1 << 63)  # The limit may be lower than it was.

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._file(name))

    def read(self, name: str, size: int) -> memoryview | None:
        """Returns an entry's bytes. If it is damaged or another user's, it is removed."""
        with suppress(OSError), open(self._file(name), "rb", buffering=0) as file:
            data = memoryview(file.read(size + CHECK_BYTES + 1))
            is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
            if is_own and data[size:] == _check(name, data[:size]):
                return data[:size]
        with suppress(OSError):
            os.unlink(self._file(name))
        return None

    def touch(self, name: str, stamp: int) -> None:
        with suppress(OSError):
            if os.stat(self._file(name)).st_mtime_ns < stamp:
                os.utime(self._file(name), ns=(stamp, stamp))

    def write(self, name: str, data: memoryview | None, stamp: int) -> None:
        """Stores an entry, if earlier ones can make room for it. With None it only makes room."""
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            lock = _owner_only(self._path / f"{SUFFIX}-lock", os.O_RDWR | os.O_CREAT)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if os.pread(lock, 64, 0) != self._last_write:  # Another process has written.
                    self._scan()
                self._last_write = secrets.token_bytes(16)
                os.pwrite(lock, self._last_write, 0)
                size = 0 if data is None else len(data) + CHECK_BYTES
                if self._make_room(size, stamp) and data is not None:
                    self._store(name, data, stamp)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
                os.close(lock)
        except OSError as error:
            self._warn(error)

    def _store(self, name: str, data: memoryview, stamp: int) -> None:
        """Writes a file under another name first. Its check makes syncing it needless."""
        unfinished = self._path / f"{SUFFIX}-partial"
        try:
            unfinished.unlink(missing_ok=True)
            with open(unfinished, "xb", opener=_owner_only) as file:
                file.write(data)
                file.write(_check(name, data))
            os.utime(unfinished, ns=(stamp, stamp))
            unfinished.replace(self._file(name))
        finally:
            unfinished.unlink(missing_ok=True)
        self._note(name, len(data) + CHECK_BYTES, stamp)

    def _scan(self) -> None:
        self._entries, self._sizes, self._total = [], {}, 0
        for file in self._path.glob(f"*{SUFFIX}"):
            with suppress(FileNotFoundError):
                found = file.stat()
                self._note(file.stem, found.st_size, found.st_mtime_ns)

    def _note(self, name: str, size: int, stamp: int) -> None:
        if name not in self._sizes:
            heapq.heappush(self._entries, (stamp, name))
        self._total += size - self._sizes.get(name, 0)
        self._sizes[name] = size

    def _make_room(self, size: int, stamp: int) -> bool:
        while size <= self._limit < self._total + size and self._entries[0][0] < stamp:
            noted, name = heapq.heappop(self._entries)
            with suppress(FileNotFoundError):
                if (latest := os.stat(self._file(name)).st_mtime_ns) > noted:  # It was used since.
                    heapq.heappush(self._entries, (latest, name))
                    continue
                os.unlink(self._file(name))
            self._total -= self._sizes.pop(name)
        return self._total + size <= self._limit

    def _file(self, name: str) -> str:
        return f"{self._path}/{name}{SUFFIX}"

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("forerun").warning(
                "prefixes cannot be saved in %s, and will be read again: %s", self._path, error
            )
