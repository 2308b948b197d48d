"""Lets a parser read text that is still arriving as if it were all there.

Each method is a generator that yields when it needs more text, and decides only what no later
text can change. So a parser that is built on them gives one result wherever the text is cut.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Any, TypeVar

import regex

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]
Match = Any  # that of the `regex` library


class MalformedError(Exception):
    """The text is not what the parser was reading it as."""


@lru_cache(maxsize=512)
def _compiled(pattern: str) -> tuple[Any, Any]:
    """Returns the pattern, and one that matches in part wherever the first meets the text's end."""
    taking = pattern.replace("(?=", "(?:")  # The library sees no partial match in a lookahead.
    return regex.compile(pattern, regex.S), regex.compile(f"(?>{taking})\U0010ffff", regex.S)


class Scanner:
    """A Scanner holds the text that has come, and how far a parser has read it."""

    def __init__(self, text: str = "", is_last: bool = False) -> None:
        self._text, self._position, self._is_last = text, 0, is_last
        self._read: list[str] = []

    def add(self, text: str, is_last: bool) -> None:
        self._text, self._position, self._is_last = self._text[self._position :] + text, 0, is_last

    def match(self, pattern: str) -> Reading[Match | None]:
        """Takes the pattern if it comes next."""
        whole, undecided = _compiled(pattern)
        while not self._is_last and undecided.match(self._text, self._position, partial=True):
            yield
        if found := whole.match(self._text, self._position):
            self._advance(found.end())
        return found

    def expect(self, pattern: str) -> Reading[Match]:
        """Takes any space and then the pattern, which must come."""
        if not (found := (yield from self.match(rf"\s*(?:{pattern})"))):
            raise MalformedError
        return found

    def until(self, pattern: str, sink: Sink) -> Reading[bool]:
        """Passes on the text before the pattern as it comes, and says whether the pattern came."""
        whole, undecided = _compiled(pattern)
        while True:
            end = len(self._text)
            if not self._is_last:
                end = undecided.search(self._text, self._position, partial=True).start()
            found = whole.search(self._text, self._position)
            is_found = bool(found) and (self._is_last or found.start() < end)
            if text := self._advance(found.start() if is_found else end):
                sink(text)
            if is_found or self._is_last:
                return is_found
            yield

    def mark(self) -> int:
        return len(self._read)

    def since(self, mark: int) -> str:
        return "".join(self._read[mark:])

    def rewind(self, mark: int) -> None:
        self._text, self._position = self.since(mark) + self._text[self._position :], 0
        del self._read[mark:]

    def _advance(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if text:
            self._read.append(text)
        return text
