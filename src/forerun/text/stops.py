"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class Stop(NamedTuple):
    """A Stop is a stop string, with the place where it begins."""

    string: str
    begin: int  # in the whole text


class StopMatcher:
    """A matcher follows one text, and looks at each character about once.

    A stop string may name a special token that the text leaves out. `skip` takes such tokens.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._sorted = tuple(stops), sorted(stops)
        self.length = 0  # of the text so far
        self._tail = ""  # the longest end of the text that begins a stop string
        self._begun: list[tuple[Stop, str]] = []  # through a skipped token, with what each lacks

    @property
    def safe_length(self) -> int:
        """Returns the length of the text that cannot become part of a stop string."""
        return min([self.length - len(self._tail), *(stop.begin for stop, _ in self._begun)])

    def add(self, piece: str) -> Stop | None:
        """Takes more text, and returns the stop string that ends first in it, if any does."""
        text, origin = self._tail + piece, self.length - len(self._tail)
        found = self._continue_begun(piece) if self._begun else None
        for end in range(len(self._tail) + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                string = next(each for each in self._stops if text.endswith(each, 0, end))
                found = found or Stop(string, origin + end - len(string))
                break
        while text and not self._begins_a_stop(text):
            text = text[1:]
        self._tail, self.length = text, self.length + len(piece)
        return found

    def skip(self, name: str) -> Stop | None:
        """Takes the name of a special token that is left out of the text."""
        found = self._continue_begun(name)
        for string in self._stops:
            before, has_name, rest = string.partition(name)
            if has_name and self._tail.endswith(before):
                stop = Stop(string, self.length - len(before))
                if rest:
                    self._begun.append((stop, rest))
                else:
                    found = found or stop
        return found

    def _continue_begun(self, piece: str) -> Stop | None:
        begun = self._begun
        self._begun = [
            (stop, rest[len(piece) :])
            for stop, rest in begun
            if len(rest) > len(piece) and rest.startswith(piece)
        ]
        return next((stop for stop, rest in begun if piece.startswith(rest)), None)

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)
