"""Gives Windows's ways with files, memory, processes and the console. posix.py documents them."""

import sys

assert sys.platform == "win32"

import ctypes
import errno
import io
import mmap
import msvcrt
import os
import secrets
import signal
import struct
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from ctypes import byref
from ctypes.wintypes import DWORD, LPVOID
from functools import cache
from pathlib import Path
from typing import Any

import colorama
import numpy as np
import platformdirs
import psutil
from numpy.typing import NDArray

from forerun.system import win32

HAS_RANKS = HAS_GPU_EMULATOR = False
CHARGES_UNTOUCHED_MEMORY = True  # All that is committed counts against memory and the page file.
NVIDIA_DRIVERS: tuple[str, ...] = (os.path.expandvars(r"%SystemRoot%\System32\nvcuda.dll"),)
# A path may have 259 characters, and the names that Forerun makes in a folder have up to 170.
SHORT_PATH = 88
# A lock keeps others from reading the bytes that it covers, so it covers one that no file has.
LOCKED_BYTE = 1 << 62
# Virus scanners and indexers hold each new file for a moment. These are the pauses, in seconds.
RETRIES = (0.01, 0.05, 0.2, 0.5, 1.0)
SET_ASIDE = ".forerun.partial"  # The weight cache sweeps up its files with this ending.


def default_cache_folder() -> Path:
    return platformdirs.user_cache_path("forerun", appauthor=False)


def any_length(path: Path) -> Path:
    whole = os.path.abspath(path)
    is_literal = whole.startswith(("\\\\?\\", "\\\\.\\"))
    if is_literal or len(whole) <= SHORT_PATH or win32.are_long_paths_enabled():
        return path
    return Path(rf"\\?\UNC{whole[1:]}" if whole.startswith("\\\\") else rf"\\?\{whole}")


def _opened(path: str | Path, access: int, disposition: int, flags: int) -> int:
    name, shared = str(any_length(Path(path))), win32.FILE_SHARE_ALL
    try:
        handle = win32.create_file(name, access, shared, None, disposition, 0, None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path), error.winerror) from None
    return msvcrt.open_osfhandle(handle, flags | os.O_NOINHERIT)


def open_shared(path: str | Path, flags: int, mode: int = 0o666) -> int:
    """Opens a file, which takes its permissions from its folder and not from `mode`."""
    access = 0 if flags & os.O_WRONLY else win32.GENERIC_READ
    if flags & (os.O_WRONLY | os.O_RDWR):
        # With only this right, the system itself appends, and so no two writers collide.
        appends = win32.FILE_APPEND_DATA | win32.SYNCHRONIZE
        only_appends = flags & os.O_APPEND and flags & os.O_WRONLY
        access |= win32.FILE_READ_ATTRIBUTES | (appends if only_appends else win32.GENERIC_WRITE)
    if not flags & os.O_CREAT:
        disposition = win32.OPEN_EXISTING
    elif flags & os.O_EXCL:
        disposition = win32.CREATE_NEW
    else:
        disposition = win32.CREATE_ALWAYS if flags & os.O_TRUNC else win32.OPEN_ALWAYS
    return _opened(path, access, disposition, flags & os.O_APPEND)


def try_lock(descriptor: int) -> bool:
    how = win32.LOCKFILE_EXCLUSIVE_LOCK | win32.LOCKFILE_FAIL_IMMEDIATELY
    place = win32.Overlapped(offset=LOCKED_BYTE)
    try:
        win32.lock_file(msvcrt.get_osfhandle(descriptor), how, 0, 1, 0, byref(place))
    except OSError as error:
        if error.winerror != win32.ERROR_LOCK_VIOLATION:
            raise
        return False
    return True


def _patiently(action: Callable[[], None]) -> None:
    for pause in RETRIES:
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


def _set_aside(path: Path) -> Path:
    """Gives a file another name, which Windows allows even while the file is mapped."""
    return path.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}{SET_ASIDE}"))


def replace(source: Path, target: Path) -> None:
    """Replaces a file. One that is in use is set aside first, and its name is free for a moment."""

    def attempt() -> None:
        try:
            source.replace(target)
        except PermissionError:
            if not (target.is_file() and os.access(target, os.W_OK)):
                raise
            old = _set_aside(target)
            try:
                source.replace(target)
            except OSError:
                old.rename(target)
                raise
            remove(old)

    _patiently(attempt)


def remove(path: Path) -> None:
    """Sets a file aside, since one that is open may keep its name, and then removes it. One that is
    mapped stays there until a later sweep finds it free.
    """

    def attempt() -> None:
        with suppress(FileNotFoundError):
            aside = path if path.name.endswith(SET_ASIDE) else _set_aside(path)
            with suppress(PermissionError):
                aside.unlink()

    _patiently(attempt)


def status(file: int | str | Path) -> tuple[int, int, int]:
    """Asks the system for the time of change, since `st_ctime` is sometimes that of creation."""
    if not isinstance(file, int):
        descriptor = _opened(file, win32.FILE_READ_ATTRIBUTES, win32.OPEN_EXISTING, 0)
        try:
            return status(descriptor)
        finally:
            os.close(descriptor)
    found, times, handle = os.fstat(file), win32.BasicInfo(), msvcrt.get_osfhandle(file)
    win32.file_information(handle, win32.FILE_BASIC_INFO, byref(times), ctypes.sizeof(times))
    return found.st_size, found.st_mtime_ns, 100 * (times.changed - win32.UNIX_EPOCH)


def set_modified(descriptor: int, seconds: int) -> None:
    handle = msvcrt.get_osfhandle(descriptor)
    ticks = byref(ctypes.c_int64(win32.UNIX_EPOCH + int(seconds * win32.TICKS_A_SECOND)))
    try:  # Only a time that is set through the writer's own handle outlasts its closing.
        win32.set_file_time(handle, None, ticks, ticks)
    except PermissionError:
        handle = win32.reopen_file(handle, win32.FILE_WRITE_ATTRIBUTES, win32.FILE_SHARE_ALL, 0)
        try:
            win32.set_file_time(handle, None, ticks, ticks)
        finally:
            win32.close_handle(handle)


def _identifier_at(address: int) -> bytes:
    return ctypes.string_at(address, win32.identifier_length(address))


@cache
def _own_identifiers() -> set[bytes]:
    """Returns the user, and the owner of its new files, which for an administrator is a group."""
    found = set()
    for kind in win32.TOKEN_USER, win32.TOKEN_OWNER:
        record = (LPVOID * 32)()  # It begins with the identifier's address.
        size = ctypes.sizeof(record)
        win32.token_information(win32.OWN_TOKEN, kind, record, size, byref(DWORD()))
        found.add(_identifier_at(record[0]))
    return found


def is_own(descriptor: int) -> bool:
    """Also takes any file of a file system without owners, which names everyone or no one."""
    owner, record = LPVOID(), LPVOID()
    wanted = win32.SE_FILE_OBJECT, win32.OWNER_SECURITY_INFORMATION, byref(owner), None, None, None
    if code := win32.security_info(msvcrt.get_osfhandle(descriptor), *wanted, byref(record)):
        raise ctypes.WinError(code)
    try:
        found = _identifier_at(owner.value) if owner.value else win32.EVERYONE
    finally:
        win32.local_free(record)
    return found == win32.EVERYONE or found in _own_identifiers()


class _Reservation:
    """A Reservation is a range of addresses, which is given back when its last view is gone."""

    def __init__(self, size: int) -> None:
        if size > sys.maxsize:
            raise OverflowError("it is more than the address space")
        address = win32.virtual_alloc(None, size, win32.MEM_RESERVE, win32.PAGE_READWRITE)
        release = weakref.finalize(self, win32.virtual_free, address, 0, win32.MEM_RELEASE)
        release.atexit = False  # A daemon thread may still be in a step.
        layout = {"version": 3, "shape": (size,), "typestr": "|u1"}
        self.__array_interface__ = layout | {"data": (address, False)}


def reserve(size: int, huge_pages: bool) -> NDArray[np.uint8]:
    """Reserves addresses. Huge pages need a privilege that users lack, so none are asked for."""
    return np.asarray(_Reservation(size))


def commit(part: NDArray[Any]) -> None:
    if part.size:
        win32.virtual_alloc(part.ctypes.data, part.nbytes, win32.MEM_COMMIT, win32.PAGE_READWRITE)


def ask_for_huge_pages(mapping: mmap.mmap) -> None:
    """Does nothing, since Windows maps no file in huge pages."""


def count_fastest(records: bytes, allowed: Collection[int]) -> int:
    """Counts the cores of the fastest class that have an allowed CPU, in the system's records.

    An affinity mask covers one group of 64 CPUs, so it is ignored on a machine with several.
    """
    cores, offset = [], 0
    while offset < len(records):
        size, speed, mask, group = struct.unpack_from("<4xIxB22xQH", records, offset)
        cores.append((speed, group, any(mask >> cpu & 1 for cpu in allowed)))
        offset += size
    has_groups = any(group for _, group, _ in cores)
    speeds = [speed for speed, _, is_allowed in cores if is_allowed or has_groups]
    return speeds.count(max(speeds, default=0))


def performance_cores() -> int | None:
    size = DWORD()
    with suppress(OSError):  # The first call fails, and tells the size.
        win32.processor_information(win32.RELATION_PROCESSOR_CORE, None, byref(size))
    records = ctypes.create_string_buffer(size.value)
    win32.processor_information(win32.RELATION_PROCESSOR_CORE, records, byref(size))
    return count_fastest(records.raw, psutil.Process().cpu_affinity()) or None


def around_fork(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Does nothing, since no process forks here."""


def prepare_console() -> None:
    """Turns on colours, gives pipes and files UTF-8 and plain line ends in place of the legacy code
    page, and has Ctrl-Break act as Ctrl-C.
    """
    encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            with suppress(io.UnsupportedOperation):  # A caller has begun to read it.
                newline = None if stream is sys.stdin else "\n"
                stream.reconfigure(encoding=encoding, errors=stream.errors, newline=newline)
    colorama.just_fix_windows_console()
    with suppress(ValueError):  # Only the main thread may.
        signal.signal(signal.SIGBREAK, lambda *_: signal.raise_signal(signal.SIGINT))


def is_reader_gone(error: BaseException) -> bool:
    """Also takes EINVAL without a file or a code of Windows, which is how a write reports that."""
    if isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)
