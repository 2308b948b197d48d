"""Writes a job's output, a line for each row in the input's order. It is also the checkpoint."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from forerun.batch.entries import Entry, Record
from forerun.batch.fingerprints import VERSION, Fingerprints
from forerun.errors import logger
from forerun.files import check_output, claim
from forerun.system import system

SYNC_SECONDS = 5


def _line(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _heading(entry: Entry, fingerprint: str) -> Record:
    return {"index": entry.number, "id": entry.id, "fingerprint": fingerprint}


def _is_cut_short(line: bytes, entry: Entry) -> bool:
    """Says whether a line is the beginning of a row's result, and not another program's text."""
    opening = _line(_heading(entry, "")).removesuffix(b'"}\n')
    return not line.endswith(b"\n") and opening.startswith(line[: len(opening)])


class Results:
    """Appends results to the output file in order, and resumes from those that it has."""

    def __init__(self, path: Path, fingerprints: Fingerprints) -> None:
        check_output(path := system.any_length(path))
        self._path, self._fingerprints, self._synced = path, fingerprints, time.monotonic()
        self._file = open(path, "a+b", opener=system.open_shared)  # noqa: SIM115  See `close`.
        self._waiting: dict[int, Record] = {}  # for an earlier row
        self.count = self.failures = 0
        self.first_error = ""
        self._size = 0  # the bytes of those `count` lines
        if not claim(self._file, path):
            self._file.close()
            raise OSError(f"another process is writing {path}")

    def resume(self, entries: Iterator[Entry]) -> None:
        """Takes from `entries` those that the file has, and drops a line that a kill cut short."""
        self._file.seek(0)
        version = None
        for line in self._file:
            entry = next(entries, None)
            if entry and _is_cut_short(line, entry):
                break
            try:
                record = json.loads(line)
                found = record["fingerprint"]
            except (ValueError, KeyError, TypeError):
                raise ValueError(
                    f"{self._path}, line {self.count + 1} is no result of a batch job. "
                    "Choose another output."
                ) from None
            version = entry and self._fingerprints.version_of(found, entry)
            if not version:
                raise ValueError(
                    f"{self._path}, line {self.count + 1} is from another row, model or flags. "
                    "Repeat that job's arguments, or choose another output."
                )
            self._count(line, record)
        self._file.truncate(self._size)
        if version and version < VERSION:
            logger.warning(
                "%s is from an earlier version of Forerun, which recorded less about the model. "
                "If the model has changed since, choose another output.",
                self._path,
            )

    def add(self, entry: Entry, record: Record) -> None:
        """Writes a result, once those of all earlier rows are written."""
        self._waiting[entry.number] = _heading(entry, self._fingerprints.of(entry)) | record
        while ready := self._waiting.pop(self.count, None):
            self.check()
            line = _line(ready)
            try:
                self._file.write(line)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"cannot write {self._path}: {error.strerror}. The same command goes on from "
                    f"row {self.count + 1}."
                ) from None
            self._count(line, ready)
        if time.monotonic() - self._synced > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _count(self, line: bytes, record: Record) -> None:
        self._size, self.count = self._size + len(line), self.count + 1
        if "error" in record:
            self.failures += 1
            self.first_error = self.first_error or str(record["error"])

    def check(self) -> None:
        """Raises unless the path still names the open file, and that has just what was written."""
        status = os.fstat(self._file.fileno())
        is_named = self._path.exists() and os.path.samestat(status, self._path.stat())
        if not is_named or status.st_size != self._size:
            raise OSError(
                f"the output {self._path} was {'changed' if is_named else 'deleted or replaced'} "
                "during the job. The same command answers the rows that it lacks."
            )

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.raw.close()  # What a full disk has refused must not be tried again.
