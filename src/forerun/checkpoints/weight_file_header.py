"""Defines the header of a weight cache file: what the file is made from, and how to check it."""

import json
import os
import time
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

HEADER_BYTES = 4096
MAGIC = b"forerun weights\n"


class WeightFileHeader(NamedTuple):
    key: str  # of the checkpoint, the formats and the layout
    layout_version: int
    source: list[str | int]  # the fingerprint of the checkpoint's first file
    size: int
    checksum: int = 0  # CRC-32 of all after the header
    modified: int = 0  # The file's own time, in seconds. Any later write changes that.

    @classmethod
    def read(cls, path: Path) -> "WeightFileHeader | None":
        with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                stamp = cls(*json.loads(file.readline(HEADER_BYTES)))
                return stamp if file.seek(0, os.SEEK_END) == stamp.size else None
        return None

    def write(self, file: BinaryIO) -> None:
        """Writes the header, which comes last, into a file that is otherwise complete."""
        modified = int(time.time()) // 2 * 2 - 2  # Some file systems keep only even seconds.
        text = json.dumps(self._replace(modified=modified))
        if len(MAGIC) + len(text) >= HEADER_BYTES:
            text = json.dumps(self._replace(modified=modified, source=[]))
        file.seek(0)
        file.write(MAGIC + text.encode() + b"\n")
        file.flush()
        with suppress(OSError):
            os.utime(file.fileno(), (modified, modified))

    def is_untouched(self, path: Path) -> bool:
        return path.stat().st_mtime == self.modified

    def is_intact(self, path: Path) -> bool:
        """Reads the whole file, and if it is sound, marks it as untouched."""
        checksum = 0
        with path.open("rb") as file:
            file.seek(HEADER_BYTES)
            for piece in iter(partial(file.read, 1 << 20), b""):
                checksum = zlib.crc32(piece, checksum)
        if checksum == self.checksum:
            with suppress(OSError, TypeError, OverflowError):
                os.utime(path, (self.modified, self.modified))
        return checksum == self.checksum
