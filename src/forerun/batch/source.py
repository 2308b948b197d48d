"""Reads a job's input, which may grow while the job runs but may not otherwise change."""

from array import array
from collections.abc import Collection, Iterator
from pathlib import Path

from forerun.batch.entries import Entry
from forerun.prompt_files import PROMPT_COLUMNS, Row, read_rows


def _hash(row: Row) -> int:
    return hash(repr(row.value))


class Source:
    """Keeps a hash of each row, so that a changed row is noticed before it is answered."""

    def __init__(self, path: Path, columns: Collection[str] = PROMPT_COLUMNS) -> None:
        self._path, self._columns = path, columns
        self._hashes = array("q", map(_hash, read_rows(path, columns)))
        if not self._hashes:
            raise ValueError(f"{path} has no rows")

    def __len__(self) -> int:
        return len(self._hashes)

    def entries(self, start: int = 0) -> Iterator[Entry]:
        """Yields the known rows from `start` on. A later one may be only half written."""
        for number, row in zip(range(len(self)), self._checked_rows(), strict=False):
            if number >= start:
                yield Entry(number, row)

    def read_again(self) -> None:
        """Takes in the rows that were appended, and raises if any other has changed."""
        self._hashes = array("q", map(_hash, self._checked_rows()))

    def _checked_rows(self) -> Iterator[Row]:
        rows = read_rows(self._path, self._columns)
        try:
            for number, expected in enumerate(self._hashes, 1):
                row = next(rows, None)
                if row is None or _hash(row) != expected:
                    raise ValueError(f"row {number} is {'different' if row else 'gone'}")
                yield row
            yield from rows
        except ValueError as error:
            raise ValueError(
                f"the input {self._path} changed during the job ({error}). Restore it and repeat "
                "the command, or choose another output."
            ) from None
