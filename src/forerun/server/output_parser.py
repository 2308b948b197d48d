"""Splits an answer into reasoning, content and tool calls, the same however its text arrives."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forerun.text.stops import safe_length

TAGS = THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may begin a call with it.


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass
class Piece:
    """Holds the reasoning, content and tool calls that one piece of text completes."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class OutputParser:
    """Parses one sample's text as a state machine.

    Each state takes what it can from the text, and returns the next state, or None to wait.
    """

    def __init__(
        self,
        tools: Collection[str],
        is_thinking: bool,
        is_verbatim: bool,
        is_required: bool = False,
    ) -> None:
        """Chooses the first state. `is_thinking` says that the prompt has opened the tag, and
        `is_verbatim` that nothing is a tag.
        """
        self._tools, self._text, self._is_last, self._piece = tools, "", False, Piece()
        self._state: Any = self._opening
        if is_verbatim or is_thinking:
            self._state = self._content if is_verbatim else self._reasoning
        self._is_required = is_required
        self._has_reasoned = self._has_called = False

    def feed(self, text: str, is_last: bool) -> Piece:
        self._text, self._is_last, self._piece = self._text + text, is_last, Piece()
        while state := self._state():
            self._state = state
        return self._piece

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _before(self, tag: str) -> tuple[str, bool]:
        """Takes the text up to the tag, less the space before it, and says whether the tag came."""
        before, found, after = self._text.partition(tag)
        if found or self._is_last:
            self._text = after
            return before.rstrip() if found else before, bool(found)
        return self._take(len(self._text[: safe_length(self._text, tag)].rstrip())), False

    def _opening(self) -> Any:
        start = self._text.lstrip()
        tags = [THINK, *[PYTHON_TAG] * bool(self._tools)]
        if not self._is_last and any(tag.startswith(start) for tag in tags):
            return None
        if start.startswith(THINK):
            self._text = start.removeprefix(THINK)
            return self._reasoning
        if self._has_reasoned:
            self._text = start
        return (
            self._bare_calls
            if self._tools and start.startswith(("{", PYTHON_TAG))
            else self._content
        )

    def _reasoning(self) -> Any:
        if not self._has_reasoned:
            self._text = self._text.lstrip()
        text, has_ended = self._before(END_THINK)
        self._piece.reasoning += text
        self._has_reasoned |= bool(text) or has_ended
        return self._opening if has_ended else None

    def _content(self) -> Any:
        if not self._tools:
            self._piece.content += self._take(len(self._text))
            return None
        text, has_call = self._before(CALL)
        self._piece.content += (
            text.rstrip() if self._has_called and self._is_last and not has_call else text
        )
        return self._tagged_call if has_call else None

    def _tagged_call(self) -> Any:
        """Reads a call in Hermes' and Qwen's style, whose strings may hold the closing tag too."""
        ends = [match.span() for match in re.finditer(END_CALL, self._text)]
        for begin, end in ends + [(len(self._text),) * 2] * self._is_last:
            if self._add_calls(self._text[:begin]):
                self._take(end)
                return self._content
        if not self._is_last:
            return None
        self._piece.content += CALL + self._take(ends[0][1] if ends else len(self._text))
        return self._content

    def _bare_calls(self) -> Any:
        """Reads calls in Llama 3's style, or those of a required tool: the whole answer is calls,
        or none of it is.
        """
        while self._is_required and (end := self._text.find("\n") + 1):  # A call is a line.
            if not self._add_calls(self._text[:end]):
                break
            self._take(end)
        if not self._is_last:
            return None
        if self._add_calls(self._text.lstrip().removeprefix(PYTHON_TAG)):
            self._text = ""
        return self._content

    def _add_calls(self, text: str) -> bool:
        calls, decoder = [], json.JSONDecoder()
        try:
            while text := text.lstrip("; \t\r\n"):
                value, end = decoder.raw_decode(text)
                arguments = value.get(
                    "arguments", value.get("parameters", {} if len(value) == 1 else None)
                )
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if value["name"] not in self._tools or not isinstance(arguments, dict):
                    return False
                written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                calls.append(Call(value["name"], written))
                text = text[end:]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return False
        self._piece.calls += calls
        self._has_called |= bool(calls)
        return bool(calls)
