"""A job's output: a line for each row, in the input's order. The file is its own checkpoint."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from forerun.batch.entries import Entry, Record
from forerun.files import check_output, claim

SYNC_SECONDS = 5
OPENING = b'{"index": '


class Results:
    def __init__(self, path: Path, job: str) -> None:
        check_output(path)
        self._path, self._job, self._synced = path, job, time.monotonic()
        self._file = path.open("a+b")
        self._waiting: dict[int, Record] = {}  # for an earlier row
        self.count = self.failures = 0
        if not claim(self._file, path):
            self._file.close()
            raise OSError(f"another process is writing {path}")

    def resume(self, entries: Iterator[Entry]) -> None:
        """Takes from `entries` those that the file has, and drops a line that a kill cut short."""
        self._file.seek(0)
        end = 0
        for line in self._file:
            if not line.endswith(b"\n") and OPENING.startswith(line[: len(OPENING)]):
                break
            try:
                record = json.loads(line)
                found = record["fingerprint"]
            except (ValueError, KeyError, TypeError):
                raise ValueError(
                    f"{self._path}, line {self.count + 1} is no result of a batch job. "
                    "Choose another output."
                ) from None
            entry = next(entries, None)
            if entry is None or entry.heading(self._job)["fingerprint"] != found:
                raise ValueError(
                    f"{self._path}, line {self.count + 1} is from another row, model or flags. "
                    "Repeat that job's arguments, or choose another output."
                )
            end, self.count = end + len(line), self.count + 1
            self.failures += "error" in record
        self._file.truncate(end)

    def add(self, entry: Entry, record: Record) -> None:
        self._waiting[entry.number] = entry.heading(self._job) | record
        while ready := self._waiting.pop(self.count, None):
            text = json.dumps(ready, ensure_ascii=False)
            try:
                self._file.write(text.encode(errors="backslashreplace") + b"\n")
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"cannot write {self._path}: {error.strerror}. The same command goes on from "
                    f"row {self.count + 1}."
                ) from None
            self.count, self.failures = self.count + 1, self.failures + ("error" in ready)
        if time.monotonic() - self._synced > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.raw.close()  # What a full disk has refused must not be tried again.
