"""Declares the functions of Windows that the standard library does not offer."""

import sys

assert sys.platform == "win32"

import ctypes
from ctypes import c_size_t
from ctypes.wintypes import BOOL, BOOLEAN, DWORD, HANDLE, LPCWSTR, LPVOID
from typing import Any

GENERIC_READ, GENERIC_WRITE, FILE_APPEND_DATA = 0x80000000, 0x40000000, 0x4
FILE_READ_ATTRIBUTES, FILE_WRITE_ATTRIBUTES, SYNCHRONIZE = 0x80, 0x100, 0x100000
FILE_SHARE_ALL = 0x7  # reading, writing, and deleting or renaming
CREATE_NEW, CREATE_ALWAYS, OPEN_EXISTING, OPEN_ALWAYS = 1, 2, 3, 4
FILE_BASIC_INFO, SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION = 0, 1, 1
LOCKFILE_FAIL_IMMEDIATELY, LOCKFILE_EXCLUSIVE_LOCK, ERROR_LOCK_VIOLATION = 1, 2, 33
MEM_COMMIT, MEM_RESERVE, MEM_RELEASE, PAGE_READWRITE = 0x1000, 0x2000, 0x8000, 4
RELATION_PROCESSOR_CORE = 0
OWN_TOKEN, TOKEN_USER, TOKEN_OWNER = -4, 1, 4
EVERYONE = bytes.fromhex("01 01 000000000001 00000000")  # the identifier S-1-1-0
UNIX_EPOCH, TICKS_A_SECOND = 116444736000000000, 10**7  # Its times count ticks from 1601.


class BasicInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("created", "accessed", "modified", "changed")),
        ("attributes", DWORD),
    )


class Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_size_t * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


def _function(library: str, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(ctypes.WinDLL(library, use_last_error=True), name)
    function.restype, function.argtypes = result, arguments
    return function


def _raise_on_failure(result: int | None, *_: object) -> int:
    if not result or result == HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _checked(library: str, name: str, result: Any, *arguments: Any) -> Any:
    """Returns a function that raises where the system's gives zero or an invalid handle."""
    function = _function(library, name, result, *arguments)
    function.errcheck = _raise_on_failure
    return function


create_file = _checked(
    "kernel32", "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
)
reopen_file = _checked("kernel32", "ReOpenFile", HANDLE, HANDLE, DWORD, DWORD, DWORD)
close_handle = _checked("kernel32", "CloseHandle", BOOL, HANDLE)
lock_file = _checked("kernel32", "LockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
file_information = _checked(
    "kernel32", "GetFileInformationByHandleEx", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD
)
set_file_time = _checked("kernel32", "SetFileTime", BOOL, HANDLE, LPVOID, LPVOID, LPVOID)
virtual_alloc = _checked("kernel32", "VirtualAlloc", LPVOID, LPVOID, c_size_t, DWORD, DWORD)
virtual_free = _checked("kernel32", "VirtualFree", BOOL, LPVOID, c_size_t, DWORD)
processor_information = _checked(
    "kernel32", "GetLogicalProcessorInformationEx", BOOL, ctypes.c_int, LPVOID, LPVOID
)
local_free = _function("kernel32", "LocalFree", LPVOID, LPVOID)
security_info = _function(
    "advapi32", "GetSecurityInfo", DWORD, HANDLE, ctypes.c_int, DWORD, *[LPVOID] * 5
)
token_information = _checked(
    "advapi32", "GetTokenInformation", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD, LPVOID
)
identifier_length = _function("advapi32", "GetLengthSid", DWORD, LPVOID)


def are_long_paths_enabled() -> bool:
    try:
        return bool(_function("ntdll", "RtlAreLongPathsEnabled", BOOLEAN)())
    except AttributeError:
        return False
