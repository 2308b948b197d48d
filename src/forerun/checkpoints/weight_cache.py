"""Keeps the weight cache's folder in order: lists its files, and removes those that must go.

The folder may hold a user's files too. One is Forerun's only if its name and its first bytes agree.
"""

import os
import re
import shutil
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.model_file import Version
from forerun.checkpoints.weight_file_header import LAYOUT_VERSION, MAGIC, WeightFileHeader
from forerun.errors import ParameterError
from forerun.files import claim, open_to_read
from forerun.machine import cache_folder
from forerun.system import system

SUFFIX = ".weights"
OWN_NAME = re.compile(r".*-[0-9a-f]{16}\.weights(?P<unfinished>(\.\w+\.forerun)?\.partial)?")
LIMIT_VARIABLE, SHARE_OF_DISK = "FORERUN_CACHE_GB", 0.25
SOUND, BUSY = "", "being written"


class CachedFile(NamedTuple):
    """A CachedFile is a file that Forerun has written, or begun to write, in the weight cache."""

    path: Path
    size: int
    last_used: int  # Each load sets the file's time of change.
    header: WeightFileHeader | None  # unless it is unfinished or damaged

    @property
    def state(self) -> str:
        """Returns SOUND, BUSY, or else why no model can use it."""
        if self.path.suffix != SUFFIX:
            with suppress(OSError), open_to_read(self.path) as file:
                return "unfinished" if claim(file, self.path) else BUSY
            return BUSY
        if self.header is None:
            return "damaged"
        if self.header.layout_version != LAYOUT_VERSION:
            return "from another version"
        if not self.header.source:
            return SOUND
        with suppress(OSError, ValueError):
            if list(Version.of(self.source)) == self.header.source[1:]:
                return SOUND
        return "its model is gone or changed"

    @property
    def source(self) -> str:
        """Returns the resolved path of its checkpoint's first file, if that is known."""
        return str(self.header.source[0]) if self.header and self.header.source else ""

    def remove(self) -> int:
        """Removes it, and returns its size. A process that has it mapped keeps it until it ends."""
        system.remove(self.path)
        with suppress(OSError):
            if not (lock := Path(f"{self.path}.lock")).stat().st_size:
                lock.unlink()
        return self.size


def cached_files() -> list[CachedFile]:
    folder, names, found = cache_folder(), [], []
    with suppress(OSError):
        names = [e.name for e in os.scandir(folder) if e.is_file(follow_symlinks=False)]
    for own in filter(None, map(OWN_NAME.fullmatch, sorted(names))):
        path = folder / own[0]
        with suppress(OSError), open_to_read(path) as file:
            head, version = file.read(len(MAGIC)), Version.of(file.fileno())
            # The header is written last, so an unfinished file may still have zeros there.
            if head == MAGIC or (own["unfinished"] and head == bytes(len(MAGIC))):
                header = None if own["unfinished"] else WeightFileHeader.read(file)
                found.append(CachedFile(path, version.size, version.changed, header))
    return found


def size_limit() -> float:
    """Returns the bytes that the cache may hold: by default, a share of its disk."""
    if not (stated := os.environ.get(LIMIT_VARIABLE)):
        folder = cache_folder().absolute()
        existing = next(filter(os.path.exists, (folder, *folder.parents)))
        return shutil.disk_usage(existing).total * SHARE_OF_DISK
    with suppress(ValueError):
        if float(stated) >= 0:
            return float(stated) * 1e9
    raise ParameterError(f"{LIMIT_VARIABLE} must be a number of gigabytes, got {stated!r:.40}")


def remove_useless() -> None:
    """Removes the files that no model can use.

    It leaves those that another machine has written, whose models this one may not see.
    """
    host = socket.gethostname()
    for file in cached_files():
        is_of_this_host = not file.header or file.header.host in (host, "")
        if is_of_this_host and file.state not in (SOUND, BUSY):
            with suppress(OSError):
                file.remove()


def make_room(size: int, source: str, mapped: Collection[Path]) -> None:
    """Removes files, the longest unused first, until `size` more bytes fit the limit and the disk.

    Those that are `mapped`, or are made from the same `source`, may be parts of the model that is
    being loaded. They stay, so that a model larger than the limit is not packed at every start.
    """
    files = cached_files()
    spare = [f for f in files if f.header and f.source != source and f.path not in mapped]
    lacking = size - shutil.disk_usage(cache_folder()).free
    if lacking > sum(file.size for file in spare):  # It will not be written in any case.
        return
    excess = max(lacking, sum(file.size for file in files) + size - size_limit())
    for file in sorted(spare, key=lambda each: each.last_used):
        if excess <= 0:
            return
        with suppress(OSError):
            excess -= file.remove()


def remove_copies_of(sources: Collection[str]) -> int:
    """Removes what is made from the files with these resolved paths, and returns its bytes."""
    return sum(file.remove() for file in cached_files() if file.source in sources)
