"""Defines the header of a weight cache file: what the file is made from, and how to check it."""

import json
import os
import time
import zlib
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from forerun.system import system

LAYOUT_VERSION = 5  # Raise it whenever the same checkpoint would give other bytes.
HEADER_BYTES = 4096
MAGIC = b"forerun weights\n"


class WeightFileHeader(NamedTuple):
    key: str  # of the checkpoint, the formats and the layout
    layout_version: int
    source: list[str | int]  # the resolved path of the checkpoint's first file, then its version
    size: int
    checksum: int = 0  # CRC-32 of all after the header
    modified: int = 0  # The file's own time, in seconds. Any later write changes that.
    host: str = ""  # the name of the machine that wrote it

    @classmethod
    def read(cls, file: BinaryIO) -> "WeightFileHeader | None":
        """Returns the header of a complete file, or None for any other."""
        file.seek(0)
        with suppress(ValueError, TypeError, RecursionError):
            if file.read(len(MAGIC)) == MAGIC:
                header = cls(*json.loads(file.readline(HEADER_BYTES)))
                is_complete = file.seek(0, os.SEEK_END) == header.size
                return header if is_complete and isinstance(header.source, list) else None
        return None

    def write(self, file: BinaryIO) -> None:
        """Writes the header, which comes last, into a file that is otherwise complete."""
        modified = int(time.time()) // 2 * 2 - 2  # Some file systems keep only even seconds.
        header = self._replace(modified=modified)
        if len(MAGIC) + len(json.dumps(header)) >= HEADER_BYTES:
            header = header._replace(source=[])
        file.seek(0)
        file.write(MAGIC + json.dumps(header).encode() + b"\n")
        file.flush()
        header.mark_untouched(file)

    def is_untouched(self, file: BinaryIO) -> bool:
        return os.fstat(file.fileno()).st_mtime == self.modified

    def mark_untouched(self, file: BinaryIO) -> None:
        with suppress(OSError, TypeError, OverflowError):
            system.set_modified(file.fileno(), self.modified)

    def is_intact(self, file: BinaryIO) -> bool:
        """Reads the whole file, and says whether it has its checksum."""
        checksum = 0
        file.seek(HEADER_BYTES)
        for piece in iter(partial(file.read, 1 << 20), b""):
            checksum = zlib.crc32(piece, checksum)
        return checksum == self.checksum
