"""Rewrites a value as JSON while it is being written, whether it is JSON, Python's or Gemma's.

A number is passed on digit for digit, since a float would round it.
"""

import json
from collections.abc import Sequence
from re import escape

from forerun.chat.scanner import MalformedError, Reading, Scanner, Sink

MOST_DEPTH = 64
NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
WORDS = {"True": "true", "False": "false", "None": "null"}
AFTER_A_VALUE = r"\s*(?:[,:)\]}]|\Z)"
ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)"


def escaped(text: str) -> str:
    """Returns a piece of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _json_escape(written: str) -> str:
    letter, digits = written[1], written[2:]
    if letter in '"\\/bfnrt' or (letter == "u" and digits):
        return written
    if digits:
        return escaped(chr(int(digits, 16)))
    return "'" if letter == "'" else escaped(written)  # as in a regex's \d


class ValueReader:
    """Reads values from a scanner. `quotes` are pairs of markers around strings with no escapes."""

    def __init__(self, scanner: Scanner, quotes: Sequence[tuple[str, str]] = ()) -> None:
        self._scanner, self._closers = scanner, dict(quotes)
        self._quote = "|".join([*map(escape, self._closers), '"', "'"])

    def value(self, sink: Sink, follower: str = AFTER_A_VALUE, depth: int = 0) -> Reading[None]:
        """Reads one value. A single quote ends a string only before `follower`, since some
        templates do not escape it.
        """
        words = "|".join([*WORDS, *WORDS.values()])
        found = yield from self._scanner.expect(rf"({self._quote})|([\[{{])|({NUMBER}|{words})")
        quote, bracket, plain = found.groups()
        if quote:
            yield from self._string(quote, sink, follower)
        elif plain:
            sink(WORDS.get(plain, plain))
        elif depth < MOST_DEPTH:
            yield from self._container(bracket, sink, depth + 1)
        else:
            raise MalformedError

    def whole(self) -> Reading[str]:
        """Reads one value, and returns it."""
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return "".join(pieces)

    def key(self) -> Reading[str]:
        """Reads a key, with or without quotes, and its colon. It returns the key as JSON."""
        if (yield from self._scanner.match(rf"\s*(?={self._quote})")):
            key = yield from self.whole()
        else:
            bare = yield from self._scanner.expect(r"([^\s:,{}\[\]<][^\n:,{}\[\]<]*)")
            key = f'"{escaped(bare[1].rstrip())}"'
        yield from self._scanner.expect(":")
        return key

    def has_item(self, closer: str, is_first: bool) -> Reading[bool]:
        """Takes the comma before an item, or else the bracket that ends the items."""
        if (yield from self._scanner.match(rf"\s*(?:,\s*)?{escape(closer)}")):
            return False
        if not is_first:
            yield from self._scanner.expect(",")
        return True

    def _container(self, bracket: str, sink: Sink, depth: int) -> Reading[None]:
        closer, separator = "]" if bracket == "[" else "}", ""
        sink(bracket)
        while (yield from self.has_item(closer, not separator)):
            key = f"{(yield from self.key())}: " if bracket == "{" else ""
            sink(separator + key)
            yield from self.value(sink, depth=depth)
            separator = ", "
        sink(closer)

    def _string(self, quote: str, sink: Sink, follower: str) -> Reading[None]:
        if quote in self._closers:
            end = escape(self._closers[quote])
        else:
            end = f"{ESCAPE}|" + ('"' if quote == '"' else f"'(?={follower})")
        sink('"')
        while (yield from self._scanner.until(end, lambda text: sink(escaped(text)))):
            found = (yield from self._scanner.expect(end))[0]
            if not found.startswith("\\"):
                sink('"')
                return
            sink(_json_escape(found))
        raise MalformedError


def as_json(text: str) -> str | None:
    """Returns a whole text as JSON, or None if it is not one value."""
    scanner, pieces = Scanner(text, is_last=True), list[str]()
    try:
        list(ValueReader(scanner).value(pieces.append))
        list(scanner.expect(r"\Z"))
    except MalformedError:
        return None
    return "".join(pieces)
