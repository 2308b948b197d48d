"""Defines the data that describes how a family of models writes reasoning and tool calls.

Each thing is described twice. Regular expressions read it, and allow for what models get wrong.
Plain text writes it, in grammars and in histories, exactly as the model was trained.
"""

from dataclasses import dataclass
from re import escape
from typing import NamedTuple

NAME = r"(?P<name>[\w.:/-]{1,128})"
JSON_HEAD = '{"name": "NAME", "arguments": '


class Reasoning(NamedTuple):
    """Holds the markers around reasoning."""

    open: str
    close: str
    resume: str = ""  # It follows `close`, before the rest of the answer.


class JsonCalls(NamedTuple):
    """Describes calls that are JSON objects with a name and arguments, alone or in a list."""

    name_keys: tuple[str, ...] = ("name",)
    argument_keys: tuple[str, ...] = ("arguments", "parameters")


class PythonCalls(NamedTuple):
    """Describes calls with keyword arguments, as Python writes them."""

    is_listed: bool = True  # Otherwise they have no brackets, and need no commas between them.


class JsonArguments(NamedTuple):
    """Describes arguments that are one object, whose strings may have quotes of their own."""

    quotes: tuple[tuple[str, str], ...] = ()


class TaggedArguments(NamedTuple):
    """Describes arguments whose values stand unquoted between tags, so a schema must type them."""

    open: str  # a pattern that captures `key`
    close: str  # a pattern


class CallRegion(NamedTuple):
    """Describes how calls are read. A body of only arguments needs `open` to capture `name`."""

    open: str  # a pattern
    body: JsonCalls | PythonCalls | JsonArguments | TaggedArguments
    close: str = ""  # a pattern
    only_first: bool = False  # It is unmarked, and so counts only before any content.


class Pairs(NamedTuple):
    """Describes how arguments are written one by one."""

    open: str  # It has KEY in the key's place.
    close: str = ""
    separator: str = ""
    quote: str | None = ""  # around a string, which has no escapes. With None, strings are JSON's.


class CallSyntax(NamedTuple):
    """Describes how calls are written: `open`, each one's head, arguments and tail, and `close`."""

    # Once an answer matches this pattern, a call has begun: at the match, or at its group `call`.
    trigger: str
    heads: tuple[str, ...]  # Each has NAME in the name's place, and may have NONCE for an id.
    tail: str = ""
    separator: str | None = "\n"  # None allows only one call.
    open: str = ""
    close: str = ""
    pairs: Pairs | None = None  # With None, the arguments are a JSON object.
    lead: str = ""  # It comes before the calls, and before the trigger.

    @property
    def is_bare(self) -> bool:
        """Says whether its calls have no marker, and so look like any JSON."""
        return (self.open + self.heads[0]).startswith("{")


@dataclass(frozen=True)
class AnswerFormat:
    """An AnswerFormat describes all that a family's answers may hold."""

    regions: tuple[CallRegion, ...]
    syntaxes: tuple[CallSyntax, ...]  # The first is the one that the model is made to write.
    reasoning: Reasoning = Reasoning("<think>", "</think>")  # noqa: RUF009
    hidden: tuple[str, ...] = ()  # patterns of markers that are no part of the content
    content_lead: str = ""  # It comes before content.
    keeps_reasoning_inline: bool = False  # A history has it in the content, between its markers.
    endings: tuple[str, ...] = ()  # tokens that end a turn, whatever the model's config lists
    # Fine-tunes keep its marker beside Hermes', which then decides.
    yields_to_hermes: bool = False

    @property
    def markers(self) -> str:
        """Returns a text in which each of the format's markers occurs."""
        return repr(self).replace("\\\\", "")


def trigger_of(marker: str) -> str:
    """Returns a marker without its last character, which may share a token with what follows it."""
    return escape(marker[:-1])


def listed_calls(marker: str, close: str = "") -> AnswerFormat:
    """Returns the format whose calls are a JSON list after a marker."""
    region = CallRegion(escape(marker), JsonCalls(), escape(close))
    syntax = CallSyntax(trigger_of(marker), (JSON_HEAD,), "}", ", ", f"{marker}[", f"]{close}")
    return AnswerFormat((region,), (syntax,), yields_to_hermes=True)


# A model that has no known marker is read as this, and is taught to write the first syntax.
HERMES = AnswerFormat(
    (
        CallRegion("<tool_call>", JsonCalls(), "</tool_call>"),
        CallRegion(r"<\|python_tag\|>|(?=\{)", JsonCalls(), only_first=True),
    ),
    (
        CallSyntax(trigger_of("<tool_call>"), (f"<tool_call>\n{JSON_HEAD}",), "}\n</tool_call>"),
        CallSyntax(
            r'\A(<\|python_tag\|>)?\s*(?P<call>\{"name": ?"NAME")',
            tuple(
                f'{{"name":{space}"NAME",{space}"{key}":{space}'
                for space in (" ", "")
                for key in ("parameters", "arguments")
            ),
            "}",
            "; ",
        ),
    ),
)
