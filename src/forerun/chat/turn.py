"""Gathers a sample's text into the blocks of an assistant's turn."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from typing import Any, NamedTuple

from forerun.chat.calls import Delta, Kind
from forerun.chat.parser import AnswerParser


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def function_call(id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(eq=False)
class ContentBlock:
    """A ContentBlock is a run of reasoning or of content, or a call with its arguments as text."""

    kind: Kind
    index: int  # in the turn
    name: str = ""  # of a call's tool
    key: str = field(default_factory=lambda: uuid.uuid4().hex[:24])  # Its ids are made of this.
    pieces: list[str] = field(default_factory=list)
    has_failed: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Stage(Enum):
    BEGIN = 0
    GROW = 1
    END = 2


class Change(NamedTuple):
    """A Change is one thing that has happened to a block."""

    stage: Stage
    block: ContentBlock
    text: str = ""


def text_in(changes: Iterable[Change], kind: Kind) -> str:
    return "".join([change.text for change in changes if change.block.kind is kind])


class Turn:
    """Follows one sample. Only its last block is ever open."""

    def __init__(self, parser: AnswerParser, may_call_many: bool, shows_reasoning: bool) -> None:
        self._parser, self._may_call_many = parser, may_call_many
        self._hidden = set() if shows_reasoning else {Kind.REASONING}
        self.blocks: list[ContentBlock] = []
        self._open: ContentBlock | None = None

    @property
    def sound_blocks(self) -> list[ContentBlock]:
        """Returns the blocks less any failed call, which only a stream cannot take back."""
        return [block for block in self.blocks if not block.has_failed]

    @property
    def has_calls(self) -> bool:
        return any(block.kind is Kind.CALL for block in self.sound_blocks)

    def feed(self, text: str, finish_reason: str | None) -> list[Change]:
        changes: list[Change] = []
        for kind, run in groupby(self._parser.feed(text, finish_reason), _kind_of):
            if kind not in self._hidden:
                changes += self._apply(kind, "".join(delta.text for delta in run))
        if finish_reason:
            changes += self._close()
        return changes

    def message(self, salt: str) -> dict[str, Any]:
        """Returns the turn as a message of a history. The calls' ids follow from `salt`."""
        message: dict[str, Any] = {"role": "assistant", "content": ""}
        for block in self.sound_blocks:
            if block.kind is Kind.CALL:
                key = hashlib.sha256(f"{salt} {block.index}".encode()).hexdigest()[:24]
                call = function_call(f"call_{key}", block.name, block.text)
                message.setdefault("tool_calls", []).append(call)
            else:
                name = "reasoning" if block.kind is Kind.REASONING else "content"
                message[name] = message.get(name, "") + block.text
        return message

    def grow_by_nothing(self) -> list[Change]:
        """Adds empty text to the open block, or else to a new block of content."""
        if self._open:
            return [Change(Stage.GROW, self._open)]
        return list(self._apply(Kind.CONTENT, ""))

    def _apply(self, kind: Kind, text: str) -> Iterator[Change]:
        is_text = kind in (Kind.REASONING, Kind.CONTENT)
        if kind is Kind.CALL or (is_text and not (self._open and self._open.kind is kind)):
            yield from self._close()
            self._open = ContentBlock(kind, len(self.blocks), "" if is_text else text)
            self.blocks.append(self._open)
            yield Change(Stage.BEGIN, self._open)
        if self._open and (is_text or kind is Kind.ARGUMENTS):
            self._open.pieces.append(text)
            yield Change(Stage.GROW, self._open, text)
        elif self._open and kind is not Kind.CALL:
            self._open.has_failed = kind is Kind.CALL_FAILED
            yield from self._close()
            if kind is Kind.CALL_END and not self._may_call_many:
                self._hidden |= {Kind.CALL, Kind.ARGUMENTS, Kind.CALL_END, Kind.CALL_FAILED}

    def _close(self) -> Iterator[Change]:
        if self._open:
            block, self._open = self._open, None
            yield Change(Stage.END, block)


def _kind_of(delta: Delta) -> Kind:
    return delta.kind
