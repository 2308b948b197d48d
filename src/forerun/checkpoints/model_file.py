"""Ties the bytes that are read from a model's file to the identity that it had when first opened.

Caches are keyed by that identity, so bytes of any other version of the file must never be taken.
"""

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.files import open_to_read
from forerun.system import system

SAMPLES, SAMPLE_BYTES = 8, 4096


class Version(NamedTuple):
    """A Version is what the file system tells of a file's contents.

    Nix, Bazel and container images give all files one modification time, but no program can set
    the time of the last change. The numbers of the device and the inode are left out, since they
    vary between mounts, and on FAT and FUSE even within one.
    """

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: int | str | Path) -> "Version":
        """Returns the version of the file with this descriptor or path."""
        return cls(*system.status(file))


class Identity(NamedTuple):
    """An Identity tells one version of a file from all others, without a read of all of it."""

    path: str  # with all links resolved
    version: Version
    samples: int  # a checksum of a few blocks, for file systems that keep no time of change


def _identity(path: str, handle: BinaryIO) -> Identity:
    version, checksum = Version.of(handle.fileno()), 0
    for number in range(SAMPLES):
        handle.seek(version.size * number // SAMPLES)
        checksum = zlib.crc32(handle.read(SAMPLE_BYTES), checksum)
    return Identity(path, version, checksum)


class ModelFile:
    """A ModelFile is one version of a file. A read gives that version's bytes, or raises.

    It has a handle only while it is in use, so a model may have more files than a process may open,
    and a file that is deleted frees its space. It is read and not mapped, because a process dies if
    its mapped file is cut short. Any thread may read it.
    """

    def __init__(self, path: Path) -> None:
        self.path, resolved = path, str(path.resolve())
        with open_to_read(path) as handle:
            self.identity = _identity(resolved, handle)
        self._handle: BinaryIO | None = None
        self._users, self._lock = 0, threading.Lock()

    def __str__(self) -> str:
        return str(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        return self.identity.version.size

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Keeps one handle open for all reads within the block, and checks it at both ends.

        Whoever reads from the handle itself must be the file's only user.
        """
        with self._lock:
            handle = self._handle = self._handle or self._reopened()
            self._users += 1
        try:
            yield handle
            self._check(handle)
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._handle = None
                    handle.close()

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """Returns these bytes, or fewer if the file ends before them."""
        data = np.empty(max(0, min(size, self.size - offset)), np.uint8)
        with self.opened() as handle, self._lock:
            handle.seek(offset)
            if handle.readinto(data.data) != data.size:  # type: ignore[attr-defined]
                raise self._changed()
        return data

    def gather(self, offsets: Sequence[int], size: int) -> NDArray[np.uint8]:
        """Returns `size` bytes from each of these places: [place, byte]."""
        data = np.empty((len(offsets), size), np.uint8)
        with self.opened() as handle, self._lock:
            for offset, target in zip(offsets, data, strict=True):
                handle.seek(offset)
                if handle.readinto(target.data) != size:  # type: ignore[attr-defined]
                    raise self._changed()
        return data

    def require_current(self) -> None:
        """Raises if the path no longer leads to this version of the file."""
        try:
            found = str(self.path.resolve()), Version.of(self.path)
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed() from None
        if found != (self.identity.path, self.identity.version):
            raise self._changed()

    def _reopened(self) -> BinaryIO:
        try:
            handle = open_to_read(self.identity.path)  # `opened` closes it.
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed() from None
        if _identity(self.identity.path, handle) != self.identity:
            handle.close()
            raise self._changed()
        return handle

    def _check(self, handle: BinaryIO) -> None:
        if Version.of(handle.fileno()) != self.identity.version:
            raise self._changed()

    def _changed(self) -> ModelError:
        return ModelError(
            f"{self.path} was changed, moved or removed after it was opened. Load the model again."
        )
