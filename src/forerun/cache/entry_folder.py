"""Keeps entries as files in a folder of limited size, which several processes may share.

No process ever waits for another, so one that is suspended or killed holds up nothing. Each entry
ends in a hash, and one that is half written is dropped like any that is damaged. Writers learn of
each other's entries from a journal, so that none has to list the folder for each write.
"""

import heapq
import os
import re
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

from xxhash import xxh3_128

from forerun.errors import logger
from forerun.files import open_to_read
from forerun.system import system

SUFFIX, JOURNAL = ".prefix", ".prefix-journal"
# Only files with such a name and the suffix are entries. No other is ever counted or removed.
NAME = re.compile(r"[0-9a-f]{32}")
CHECK_BYTES = 16
LINE_BYTES = 50  # A line of the journal has an entry's name, a space, a random mark and its end.
SPARE_LINES = 4096  # The journal is emptied once it has two lines an entry, and these.
_owner_only = partial(system.open_shared, mode=0o600)


def _check(name: str, data: bytes | memoryview) -> bytes:
    """Returns the hash that ends a file. It covers the name, so no file can stand for another."""
    digest = xxh3_128(name.encode())
    digest.update(data)
    return digest.digest()


class _Journal:
    """Tells a writer which entries have been written since it last asked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # These are the last line that was read, which is like no other, and its place.
        self._last_line, self._offset = b"", 0

    @property
    def lines(self) -> int:
        return self._offset // LINE_BYTES

    def add(self, name: str) -> bytes:
        line = f"{name:32} {secrets.token_hex(8)}\n".encode()
        with open(self._path, "ab", opener=_owner_only) as file:
            file.write(line)
        return line

    def news(self) -> list[str] | None:
        """Returns the new names, or None if the journal has been emptied or removed meanwhile."""
        with suppress(FileNotFoundError), open_to_read(self._path) as file:
            file.seek(self._offset)
            if self._last_line and (text := file.read()).startswith(self._last_line):
                names = NAME.findall(text[len(self._last_line) :].decode("latin-1"))
                self._offset += len(text) - LINE_BYTES
                self._last_line = text[-LINE_BYTES:]
                return names
        return None

    def follow(self) -> None:
        """Makes `news` tell of all that is written from now on."""
        self._last_line = self.add("")
        with open_to_read(self._path) as file:
            self._offset = max(0, file.read().find(self._last_line))

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)


class EntryFolder:
    """An EntryFolder drops the entries with the earliest stamps, which are their files' times.

    Any thread may read, and one at a time may write. No failure of the disk is raised. Processes
    that write at the same moment may pass the limit by an entry each, until the next write.
    """

    def __init__(self, path: Path, limit: int) -> None:
        path = system.any_length(path)
        self._path, self._limit, self._journal = path, limit, _Journal(path / JOURNAL)
        self._entries: list[tuple[int, str]] = []  # a heap by stamp
        self._sizes: dict[str, int] = {}
        self._total, self._has_warned = 0, False
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            self._catch_up()
            self._make_room(0, 1 << 63)  # The limit may be lower than it was.
        except (FileExistsError, NotADirectoryError):
            raise ValueError(f"prefix_cache_dir {path} is no folder") from None
        except OSError as error:
            self._warn(error)

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._file(name))

    def read(self, name: str, size: int) -> memoryview | None:
        """Returns an entry's bytes. If it is damaged or another user's, it is removed."""
        with suppress(OSError), open(self._file(name), "rb", 0, opener=_owner_only) as file:
            data = memoryview(file.read(size + CHECK_BYTES + 1))
            if system.is_own(file.fileno()) and data[size:] == _check(name, data[:size]):
                return data[:size]
        self._remove(name)
        return None

    def touch(self, name: str, stamp: int) -> None:
        with suppress(OSError):
            if os.stat(self._file(name)).st_mtime_ns < stamp:
                os.utime(self._file(name), ns=(stamp, stamp))

    def write(self, name: str, data: memoryview, stamp: int) -> None:
        """Stores an entry under a `NAME`, if earlier ones can make room for it."""
        try:
            self._catch_up()
            if self._make_room(len(data) + CHECK_BYTES, stamp):
                self._store(name, data, stamp)
        except OSError as error:
            self._warn(error)

    def _store(self, name: str, data: memoryview, stamp: int) -> None:
        self._remove(name)
        try:
            with open(self._file(name), "xb", opener=_owner_only) as file:
                file.write(data)
                file.write(_check(name, data))
            os.utime(self._file(name), ns=(stamp, stamp))
            self._journal.add(name)
        except (FileExistsError, FileNotFoundError):  # Another process has taken it over.
            pass
        except OSError:
            self._remove(name)
            raise

    def _catch_up(self) -> None:
        """Notes the entries that any process has written since the last call."""
        if self._journal.lines > 2 * len(self._sizes) + SPARE_LINES:
            self._journal.clear()
        if (names := self._journal.news()) is None:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            self._journal.follow()
            self._entries, self._sizes, self._total = [], {}, 0
            files = filter(lambda file: file.endswith(SUFFIX), os.listdir(self._path))
            names = [file.removesuffix(SUFFIX) for file in files]
        for name in filter(NAME.fullmatch, names):
            with suppress(FileNotFoundError):
                self._note(name, os.stat(self._file(name)))

    def _note(self, name: str, status: os.stat_result) -> None:
        if name not in self._sizes:
            heapq.heappush(self._entries, (status.st_mtime_ns, name))
        self._total += status.st_size - self._sizes.get(name, 0)
        self._sizes[name] = status.st_size

    def _make_room(self, size: int, stamp: int) -> bool:
        while size <= self._limit < self._total + size and self._entries[0][0] < stamp:
            noted, name = self._entries[0]
            with suppress(FileNotFoundError):
                if (latest := os.stat(self._file(name)).st_mtime_ns) > noted:  # It was used since.
                    heapq.heapreplace(self._entries, (latest, name))
                    continue
                os.unlink(self._file(name))
            heapq.heappop(self._entries)
            self._total -= self._sizes.pop(name)
        return self._total + size <= self._limit

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self._file(name))

    def _file(self, name: str) -> str:
        return f"{self._path}{os.sep}{name}{SUFFIX}"

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "prefixes cannot be saved in %s, and will be read again: %s", self._path, error
            )
