"""Supplies what Windows has and Wine 8 lacks. It is the `sitecustomize` of the tests' Python."""

import sys

assert sys.platform == "win32"

import _thread
import _winapi
import ctypes
import ntpath
import os
import signal

ERROR_MORE_DATA = 234
_kernel32 = ctypes.WinDLL("kernel32")
_kill, _final_path = os.kill, vars(ntpath)["_getfinalpathname"]


def _break_event(process: int) -> int:
    return int(_kernel32.CreateEventW(None, False, False, f"ctrl-break-{process}"))


def _await_break() -> None:
    """Raises the signal on a thread of its own, as Windows does."""
    event = _break_event(os.getpid())
    while _winapi.WaitForSingleObject(event, _winapi.INFINITE) == 0:
        signal.raise_signal(signal.SIGBREAK)


def kill(process: int, number: int) -> None:
    """Also sends Ctrl-Break, which Wine cannot."""
    if number == signal.CTRL_BREAK_EVENT:
        _kernel32.SetEvent(_break_event(process))
    else:
        _kill(process, number)


def final_path(path: str) -> str:
    """Also takes a path of more than 260 characters, which Wine does not resolve."""
    try:
        return str(_final_path(path))
    except OSError as error:
        if error.winerror != ERROR_MORE_DATA:
            raise
        return path


vars(_winapi).pop("CopyFile2", None)  # Wine aborts in it, and `shutil` does without it.
vars(ntpath)["_getfinalpathname"] = final_path
vars(os)["kill"] = kill
_thread.start_new_thread(_await_break, ())
