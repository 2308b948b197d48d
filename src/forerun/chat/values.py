"""Rewrites a value as JSON while it is being written, whether it is JSON, Python's or Gemma's.

A number is passed on digit for digit, since a float would round it.
"""

import json
from collections.abc import Iterable, Sequence
from re import escape, search

from forerun.chat.scanner import MalformedError, Reading, Scanner, Sink

MOST_DEPTH = 64
NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
WORDS = {"True": "true", "False": "false", "None": "null"}
PLAIN = "|".join([NUMBER, *WORDS, *WORDS.values()])
BARE_KEY = r"[^\s:,{}\[\]<][^\n:,{}\[\]<]*"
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
        self._followers = dict.fromkeys("[{", AFTER_A_VALUE)  # of an item, by its container

    def value(self, sink: Sink, follower: str = AFTER_A_VALUE, depth: int = 0) -> Reading[None]:
        """Reads one value. A single quote ends a string only before `follower`, since some
        templates do not escape it.
        """
        found = yield from self._scanner.expect(rf"({self._quote})|([\[{{])|({PLAIN})")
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
            bare = yield from self._scanner.expect(f"({BARE_KEY})")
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
            yield from self.value(sink, self._followers[bracket], depth)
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


class LooseValueReader(ValueReader):
    """Reads values whose strings begin and end with one mark, which models misuse. Gemma often
    leaves out the opening one, and writes the mark for a quote inside a string.
    """

    def __init__(self, scanner: Scanner, mark: str, ending: str, keys: Iterable[str]) -> None:
        """`ending` is the pattern that follows the whole value, which may have the `keys`."""
        super().__init__(scanner, [(mark, mark)])
        self._mark = mark = escape(mark)
        closing = rf"\s*(?:,\s*)?(?:[\]}}]\s*)+(?:,|{ending})"
        key = rf"""{BARE_KEY}|{mark}[^<]*{mark}|\s*(?:[\w.$-]+|"[^"\n]*"|'[^'\n]*')\s*"""
        self._followers = {"[": rf"\s*,|{closing}", "{": rf"\s*,(?:{key}):|{closing}"}
        self._other_argument = rf"(?:,|{mark})\s*(?:{'|'.join(map(escape, keys)) or '(?!)'}):"

    def value(self, sink: Sink, follower: str = AFTER_A_VALUE, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        if (yield from scanner.match(rf"\s*{self._mark}")):
            yield from self._marked_string(sink, follower, is_opened=True)
        elif (yield from scanner.match(rf"""\s*(?=["'\[{{]|(?:{PLAIN})(?:{follower}))""")):
            yield from super().value(sink, follower, depth)
        else:
            yield from scanner.match(r"\s*")
            yield from self._marked_string(sink, follower, is_opened=False)

    def _marked_string(self, sink: Sink, follower: str, is_opened: bool) -> Reading[None]:
        """Reads up to the mark that `follower` follows. A string that needed a repair is malformed
        if it seems to hold another argument, since that would be lost.
        """
        scanner, is_repaired = self._scanner, not is_opened
        begin = scanner.mark()
        sink('"')
        while (yield from scanner.until(self._mark, lambda text: sink(escaped(text)))):
            yield from scanner.expect(self._mark)
            if (yield from scanner.match(f"(?={follower})")):
                if is_repaired and search(self._other_argument, scanner.since(begin)):
                    break
                sink('"')
                return
            sink(escaped('"'))
            is_repaired = True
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
