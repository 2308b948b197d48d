"""Stores the target's own continuations of prompts, with the hidden state that gave each token."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.files import replacing


class Passages(NamedTuple):
    """Holds several continuations, one after another."""

    tokens: NDArray[np.int64]
    remaining: NDArray[np.int64]  # for each token, those that follow it in its continuation
    states: NDArray[np.float16]  # [token, feature]

    def starts(self) -> NDArray[np.intp]:
        """Returns the place of each one's first token."""
        return np.flatnonzero(np.roll(self.remaining, 1) == 0)


class Text(NamedTuple):
    """Holds one continuation's tokens, and the hidden state that gave each."""

    tokens: list[int]
    states: list[NDArray[Any]]


class Corpus:
    """Keeps the files of finished jobs. A job's number says what it is, so none is run twice."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._unfinished = folder / f"unfinished-{name}.npz"

    @property
    def files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{self._name}-*.npz"))

    def column(self, name: str) -> NDArray[np.int64]:
        """Returns one of the small arrays (tokens, remaining or jobs), joined over all files."""
        return np.concatenate([np.empty(0, np.int64), *(_read(file, name) for file in self.files)])

    @property
    def seconds(self) -> float:
        """Returns the time that making the corpus has taken."""
        files = [*self.files, *filter(Path.exists, [self._unfinished])]
        return max((float(_read(file, "seconds")[0]) for file in files), default=0)

    def passages(self, files: Sequence[Path]) -> Passages:
        columns = ([_read(file, name) for file in files] for name in Passages._fields)
        return Passages._make(map(np.concatenate, columns))

    def groups(self, most_bytes: int, order: Sequence[int] | None = None) -> Iterator[list[Path]]:
        """Yields the files in groups, each of as many as fit in `most_bytes`."""
        group: list[Path] = []
        files, size = self.files, 0
        for file in files if order is None else [files[index] for index in order]:
            if group and size + file.stat().st_size > most_bytes:
                yield group
                group, size = [], 0
            group.append(file)
            size += file.stat().st_size
        if group:
            yield group

    def add(self, texts: Mapping[int, Text], seconds: float) -> None:
        if texts:
            _write(self._folder / f"{self._name}-{min(texts):09}.npz", texts, seconds)

    def set_unfinished(self, texts: Mapping[int, Text], seconds: float) -> None:
        if begun := {number: text for number, text in texts.items() if text.tokens}:
            _write(self._unfinished, begun, seconds)
        else:
            self._unfinished.unlink(missing_ok=True)

    def unfinished(self) -> dict[int, Text]:
        if not self._unfinished.exists():
            return {}
        tokens, remaining, states = self.passages([self._unfinished])
        bounds = pairwise([0, *(np.flatnonzero(remaining == 0) + 1)])
        return {
            int(number): Text(tokens[begin:end].tolist(), list(states[begin:end]))
            for number, (begin, end) in zip(_read(self._unfinished, "jobs"), bounds, strict=True)
        }


def halved(states: NDArray[Any]) -> NDArray[np.float16]:
    largest = np.finfo(np.float16).max
    return states.clip(-largest, largest).astype(np.float16)


def _write(path: Path, texts: Mapping[int, Text], seconds: float) -> None:
    states = np.array([state for text in texts.values() for state in text.states])
    with replacing(path) as file:
        np.savez(
            file,
            tokens=np.concatenate([text.tokens for text in texts.values()]),
            remaining=np.concatenate([np.arange(len(t.tokens))[::-1] for t in texts.values()]),
            states=halved(states),
            jobs=np.array(list(texts)),
            seconds=np.array([seconds]),
        )


def _read(file: Path, name: str) -> NDArray[np.int64]:
    try:
        with np.load(file) as archive:
            values: NDArray[np.int64] = archive[name]
            return values
    except OSError:
        raise
    except Exception as error:  # NumPy passes on whatever the zip reader raises.
        raise ValueError(
            f"{file} is damaged ({error}). Delete it, and run the command again."
        ) from None
