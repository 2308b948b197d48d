"""Gives Linux's and macOS's ways with files, memory, processes and the console."""

import sys

assert sys.platform != "win32"

import fcntl
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

HAS_RANKS = HAS_GPU_EMULATOR = True
CHARGES_UNTOUCHED_MEMORY = False
NVIDIA_DRIVERS: tuple[str, ...] = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
# Python has this constant only from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def default_cache_folder() -> Path:
    return Path.home() / ".cache" / "forerun"


def any_length(path: Path) -> Path:
    """Returns a form of the path that the system takes however long it is, or what lies in it."""
    return path


def open_shared(path: str | Path, flags: int, mode: int = 0o666) -> int:
    """Opens a file as `os.open` does, so that anyone may rename or remove it meanwhile."""
    return os.open(path, flags, mode)


def try_lock(descriptor: int) -> bool:
    """Locks a file until it is closed, unless another has. It raises where there are no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def replace(source: Path, target: Path) -> None:
    """Puts a file in another's place. Whoever has the old one open or mapped keeps its bytes."""
    source.replace(target)


def remove(path: Path) -> None:
    """Removes a file if it is there. Whoever has it open or mapped keeps its bytes."""
    path.unlink(missing_ok=True)


def status(file: int | str | Path) -> tuple[int, int, int]:
    """Returns a file's size, and in nanoseconds its times of modification and of any change."""
    found = os.stat(file)
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def set_modified(descriptor: int, seconds: int) -> None:
    os.utime(descriptor, (seconds, seconds))


def is_own(descriptor: int) -> bool:
    """Says whether a file belongs to this process's user."""
    return os.fstat(descriptor).st_uid == os.geteuid()


def reserve(size: int, huge_pages: bool) -> NDArray[np.uint8]:
    """Returns page-aligned zeros, of which a part may be used once it is committed."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    if huge_pages:
        ask_for_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)


def commit(part: NDArray[Any]) -> None:
    """Makes a contiguous part of reserved memory usable. Here its first use does that."""


def ask_for_huge_pages(mapping: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # Only some systems have them.
        mapping.madvise(mmap.MADV_HUGEPAGE)


def performance_cores() -> int | None:
    """Counts the usable physical performance cores, where one call of the system tells them."""
    return None


def around_fork(before: Callable[[], None], after: Callable[[], None]) -> None:
    os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def prepare_console() -> None:
    """Makes a command's standard streams, colours and interruptions those of a POSIX system."""


def is_reader_gone(error: BaseException) -> bool:
    """Says whether an error came of writing to a pipe that its reader has closed."""
    return isinstance(error, BrokenPipeError)
