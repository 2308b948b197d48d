"""Reads files that people edit, and writes files that must never be half there."""

import codecs
import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from forerun.system import system

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # A write's error does not name its file.
# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
        )


def encoding_of(head: bytes) -> str:
    return next((name for marks, name in _MARKS if head.startswith(marks)), "utf-8-sig")


def decode_text(data: bytes, source: object) -> str:
    """Decodes UTF-8, or UTF-16 or UTF-32 with a byte order mark. All line ends become \\n."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is invalid"
    else:
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
        problem = "it has NUL bytes"
    raise ValueError(f"{source} is not UTF-8 text ({problem}). Save it as UTF-8.")


def open_to_read(path: str | Path) -> BinaryIO:
    """Opens a file in a way that keeps no other process from replacing or removing it."""
    return open(path, "rb", opener=system.open_shared)


def read_text(path: Path) -> str:
    data = system.any_length(path).read_bytes()
    refuse_lfs_pointer(path, data)
    return decode_text(data, path)


def parse_json(text: str, source: object) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    content = parse_json(read_text(path), path)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


def lock_for(path: Path) -> FileLock:
    """Returns a file lock for `path`, which the system releases if its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(path.name + ".lock"))


def check_output(path: Path, own_mark: bytes | None = None) -> None:
    """Raises if `path` cannot be written, so that this shows before any long work.

    With `own_mark`, it also raises if a file is there that Forerun has not written. Forerun's own
    files of this kind have those bytes near their beginning or their end.
    """
    if (path.exists() and not path.is_file()) or not path.absolute().parent.is_dir():
        raise ValueError(
            f"cannot write {path}: it is a folder or device, or its folder does not exist"
        )
    if not os.access(path.absolute().parent, os.W_OK):
        raise ValueError(f"cannot write {path}: its folder is read-only")
    if own_mark and path.exists() and (size := path.stat().st_size):
        with path.open("rb") as file:
            head = file.read(4096)
            file.seek(max(0, size - 4096))
            if own_mark not in head and own_mark not in file.read():
                raise ValueError(
                    f"{path} holds something else, and is not replaced. "
                    "Remove it, or write to another file."
                )


def partial_of(path: Path) -> Path:
    """Returns the name under which a file is written. No other program's file has such a name."""
    return path.with_name(path.name + ".forerun.partial")


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` only once all of it is on disk.

    The temporary name is fixed, so that what a killed writer leaves is reused, not piled up. A
    second writer is refused, unless each names itself as `writer`; those that should wait their
    turn hold `lock_for(path)`. A file that appears at `path` meanwhile is not replaced.
    """
    path = system.any_length(path)
    partial = partial_of(path.with_name(f"{path.name}.{writer}") if writer else path)
    try:
        with open(partial, "wb", opener=_untruncated) as file:
            if not claim(file, partial):
                raise OSError(f"another process is writing {path}")
            try:
                was_there = os.path.lexists(path)
                file.truncate()
                yield file
                file.flush()
                os.fsync(file.fileno())
                if not was_there and os.path.lexists(path):
                    raise FileExistsError(
                        f"{path} was made by another program meanwhile, and is not replaced"
                    )
                system.replace(partial, path)
            except BaseException:
                system.remove(partial)
                raise
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error, RuntimeError) else error  # as torch.save's
        if not isinstance(cause, OSError) or cause.errno not in _NO_ROOM:
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None


def _untruncated(path: str, flags: int) -> int:
    return system.open_shared(path, flags & ~os.O_TRUNC)


def claim(file: BinaryIO, path: Path) -> bool:
    """Locks an open file without waiting, and says whether this process may write `path`."""
    try:
        if not system.try_lock(file.fileno()):
            return False
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # not yet renamed by another
    except FileNotFoundError:
        return False
    except OSError:  # This file system has no locks.
        return True
