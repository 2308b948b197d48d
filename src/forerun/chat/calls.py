"""Reads tool calls, and passes on each one's arguments as JSON while they are being written."""

import json
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple

from forerun.chat.scanner import MalformedError, Reading, Scanner
from forerun.chat.values import LooseValueReader, ValueReader, as_json, escaped
from forerun.models.answers import (
    CallRegion,
    JsonArguments,
    JsonCalls,
    PythonCalls,
    TaggedArguments,
)
from forerun.sampling.schemas import json_type, property_of, types_of

Tools = Mapping[str, Any]  # the schema of each one's arguments, by its name
PYTHON_NAME = r"[\w.:/-]+"
INCIDENTAL_KEYS = ("type", "id")


class Kind(Enum):
    """Says what a delta holds."""

    REASONING = "reasoning"
    CONTENT = "content"
    CALL = "call"  # A call begins, and the text is its tool's name.
    ARGUMENTS = "arguments"
    CALL_END = "call end"
    CALL_FAILED = "call failed"  # It was malformed or cut short, and its text follows as content.


class Delta(NamedTuple):
    """A Delta is the next piece of an answer."""

    kind: Kind
    text: str = ""


class CallReader:
    """Reads the calls of one region, or raises a MalformedError."""

    def __init__(self, scanner: Scanner, tools: Tools, emit: Callable[[Delta], None]) -> None:
        self._scanner, self._tools, self._emit = scanner, tools, emit
        self._values = ValueReader(scanner)

    def read(self, region: CallRegion) -> Reading[None]:
        opener, body = (yield from self._scanner.expect(region.open)), region.body
        if isinstance(body, JsonArguments):
            name = opener["name"]
            yield from self._object_call(name, self._reader_of(name, body, region))
        elif isinstance(body, TaggedArguments):
            yield from self._tagged_call(opener["name"], body, region.close)
        elif isinstance(body, JsonCalls):
            yield from self._json_calls(body)
        else:
            yield from self._python_calls(body, region.close)
        if region.close:
            yield from self._scanner.match(rf"\s*(?:{region.close})")

    def _reader_of(self, name: str, body: JsonArguments, region: CallRegion) -> ValueReader:
        match body.quotes:
            case [(open, close)] if open == close:
                keys = self._tools.get(name, {}).get("properties")
                ending = rf"{region.close}|{region.open}|\Z"
                known = keys if isinstance(keys, Mapping) else ()
                return LooseValueReader(self._scanner, open, ending, known)
        return ValueReader(self._scanner, body.quotes)

    def _begin(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._tools:
            raise MalformedError
        self._emit(Delta(Kind.CALL, name))

    def _write(self, text: str) -> None:
        self._emit(Delta(Kind.ARGUMENTS, text))

    def _end(self, rest: str = "") -> None:
        self._write(rest)
        self._emit(Delta(Kind.CALL_END))

    def _object_call(self, name: object, values: ValueReader) -> Reading[None]:
        yield from self._scanner.expect(r"(?=\{)")
        self._begin(name)
        yield from values.value(self._write)
        self._end()

    def _json_calls(self, body: JsonCalls) -> Reading[None]:
        is_listed = yield from self._scanner.match(r"\s*\[")
        yield from self._json_call(body)
        while (yield from self._scanner.match(r"[\s;,]*(?=\{)")):
            yield from self._json_call(body)
        if is_listed:
            yield from self._scanner.match(r"\s*\]")

    def _json_call(self, body: JsonCalls) -> Reading[None]:
        """Reads one object. Its arguments stream if they follow its name, as they usually do."""
        yield from self._scanner.expect(r"\{")
        name, arguments, is_first = None, "{}", True
        while (yield from self._values.has_item("}", is_first)):
            key, is_first = json.loads((yield from self._values.key())), False
            if key in body.name_keys:
                name = json.loads((yield from self._string()))
            elif key in INCIDENTAL_KEYS:
                yield from self._values.whole()
            elif key not in body.argument_keys:
                raise MalformedError
            elif name and (yield from self._scanner.match(r"\s*(?=\{)")):
                yield from self._object_call(name, self._values)
                while (yield from self._scanner.match(r'\s*,(?=\s*")')):
                    yield from self._values.key()
                    yield from self._values.whole()
                yield from self._scanner.match(r"\s*\}")
                return
            else:
                arguments = yield from self._values.whole()
        arguments = "{}" if arguments == "null" else arguments
        if arguments.startswith('"'):
            arguments = as_json(json.loads(arguments)) or ""
        if not arguments.startswith("{"):
            raise MalformedError
        self._begin(name)
        self._end(arguments)

    def _string(self) -> Reading[str]:
        yield from self._scanner.expect("(?=[\"'])")
        return (yield from self._values.whole())

    def _python_calls(self, body: PythonCalls, close: str) -> Reading[None]:
        if body.is_listed:
            yield from self._scanner.expect(r"\[")
            between, after_a_call = r"\s*,(?=\s*\w)", rf"\]|,\s*{PYTHON_NAME}\("
        else:
            between = rf"[\s,]*(?={PYTHON_NAME}\()"
            after_a_call = rf"{close or '(?!)'}|,?\s*{PYTHON_NAME}\("
        after_a_keyword = rf"\s*(?:,\s*[\w.-]+\s*=|,?\s*\)\s*(?:{after_a_call}|\Z))"
        is_first = True
        while is_first or (yield from self._scanner.match(between)):
            self._begin((yield from self._scanner.expect(rf"({PYTHON_NAME})\s*\("))[1])
            lead, is_first = "{", False
            while (yield from self._values.has_item(")", lead == "{")):
                key = (yield from self._scanner.expect(r"([\w.-]+)\s*="))[1]
                self._write(f'{lead}"{key}": ')
                yield from self._values.value(self._write, after_a_keyword)
                lead = ", "
            self._end("{}" if lead == "{" else "}")
        if body.is_listed:
            yield from self._scanner.match(r"[\s,]*\]")

    def _tagged_call(self, name: str, tags: TaggedArguments, close: str) -> Reading[None]:
        self._begin(name)
        schema, lead = self._tools[name], "{"
        while found := (yield from self._scanner.match(rf"\s*(?:{tags.open})")):
            self._write(f'{lead}"{escaped(found["key"])}": ')
            types = types_of(property_of(schema, found["key"]), schema)
            yield from self._tagged_value(types, tags.close)
            lead = ", "
        yield from self._scanner.expect(f"(?={close})" if close else "")
        self._end("{}" if lead == "{" else "}")

    def _tagged_value(self, types: frozenset[str], close: str) -> Reading[None]:
        """Reads an unquoted value as one of the types that its schema allows, or else as text."""
        scanner = self._scanner
        if "null" in types and (yield from scanner.match(f"(?:null|None)(?={close})")):
            self._write("null")
        elif types - {"null"} == {"string"}:
            self._write('"')
            yield from scanner.until(close, lambda text: self._write(escaped(text)))
            self._write('"')
        elif "string" not in types and (yield from scanner.match(r"\s*(?=[\[{])")):
            yield from self._values.value(self._write)
        else:
            pieces: list[str] = []
            yield from scanner.until(close, pieces.append)
            text = "".join(pieces)
            value = as_json(text)
            fits = value and json_type(value) in types - {"string"}
            self._write(value if value and fits else f'"{escaped(text)}"')
        yield from scanner.expect(close)
