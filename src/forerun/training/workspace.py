"""Keeps the folder that holds all that a training run needs to go on after an interruption."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from forerun.files import lock_for, partial_of, read_json_object, replacing

FORMAT_VERSION = 1
SAVE_SECONDS = 20  # A kill costs at most this much work. Ctrl-C costs none.


@contextmanager
def open_workspace(output: Path, origin: Mapping[str, Any]) -> Iterator[Path]:
    """Locks and yields the work folder. `origin` says what the data is made from, and a folder that
    holds anything else is refused.
    """
    folder = output / "work"
    record, stamp = folder / "origin.json", {"format_version": FORMAT_VERSION, **origin}
    if output.exists() and not record.exists():
        # These are all that a run leaves if it is killed before it has written its record.
        beginnings = {"work", "work/origin.json.lock", f"work/{partial_of(record).name}"}
        contents = (path.relative_to(output).as_posix() for path in output.rglob("*"))
        if not output.is_dir() or not all(name in beginnings for name in contents):
            raise ValueError(
                f"{output} is not an empty folder, and has no work/origin.json to resume from"
            )
    try:
        lock = lock_for(record).acquire(blocking=False)
    except Timeout:
        raise OSError(f"another process is training in {output}") from None
    with lock:
        if not record.exists():
            with replacing(record) as file:
                file.write(json.dumps(stamp).encode())
        earlier = read_json_object(record)
        if differing := [key for key, value in stamp.items() if earlier.get(key) != value]:
            raise ValueError(
                f"{output} holds a run with another {differing[0].replace('_', ' ')}. "
                "Repeat that run's arguments, or choose another folder."
            )
        yield folder


class Stopwatch:
    """Counts a phase's seconds across interruptions, and says when it is time to save."""

    def __init__(self, earlier_seconds: float) -> None:
        self._saved = time.monotonic()
        self._origin = self._saved - earlier_seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def is_time_to_save(self) -> bool:
        if time.monotonic() - self._saved < SAVE_SECONDS:
            return False
        self._saved = time.monotonic()
        return True
