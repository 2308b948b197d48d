"""Keeps control characters from a terminal, which would obey them.

A model's text or a file's name could otherwise clear the screen or set the clipboard. Text for a
pipe or a file is left exact.
"""

import logging
import sys
from typing import TextIO

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}


def escaped(text: str, stream: TextIO | None) -> str:
    """Returns the text as it should be written to this stream."""
    return text.translate(_ESCAPES) if stream and stream.isatty() else text


def print_out(text: str) -> None:
    print(escaped(text, sys.stdout), flush=True)


def print_err(text: str) -> None:
    print(escaped(text, sys.stderr), file=sys.stderr)


class LogFormatter(logging.Formatter):
    """Formats log lines for standard error, with control characters escaped on a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return escaped(super().format(record), sys.stderr)
