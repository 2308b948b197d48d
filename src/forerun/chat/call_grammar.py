"""Writes the Lark grammar that holds a model to its own syntax for calls, and to the schemas."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forerun.errors import ParameterError, import_extra
from forerun.models.answers import CallSyntax, Pairs
from forerun.sampling.schemas import LENIENT, alternatives, constants_of, is_checkable, loosened
from forerun.sampling.structured import JSON_STYLE

ANY_TEXT = "/(?s:.*)/"
MOST_DEPTH = 4  # Values that lie deeper are written as JSON, so a schema may refer to itself.
MOST_BYTES = 8 << 20  # of a grammar, in which each value may repeat the definitions
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[\w.+-]+@[\w-]+(\.[\w-]+)+",
}
_SIMPLE_ARRAY = {"type", "items", "title", "description", "default"}


class Signature(NamedTuple):
    """Holds a tool's name, and the schema that its arguments are held to."""

    name: str
    schema: Mapping[str, Any]
    is_strict: bool  # What no grammar can check is refused, and not passed over.


def call_grammar(
    syntax: CallSyntax, tools: Sequence[Signature], is_many: bool, special: Mapping[str, int]
) -> str:
    """Returns the grammar. `special` has the ids of the markers that are special tokens."""
    writer = _Writer(special)
    call = writer.rule(" | ".join(writer.call(syntax, tool) for tool in tools))
    more = ""
    if is_many and syntax.separator is not None:
        more = f"({writer.text(syntax.separator)} {call})*"
    start = f"start: {writer.text(syntax.open)} {call} {more} {writer.text(syntax.close)}"
    return "\n".join([start, *writer.rules])


class _Writer:
    """Collects a grammar's rules. Each method returns an expression."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._special, self._size = special, 0
        self._values: dict[tuple[str, str, int], str] = {}
        self._splitter = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"

    def rule(self, body: str, options: str = "") -> str:
        name, self._size = f"rule_{len(self.rules)}", self._size + len(body)
        if self._size > MOST_BYTES:
            raise ParameterError("the tools' schemas are too intricate to be enforced", "tools")
        self.rules.append(f"{name}{options}: {body or json.dumps('')}")
        return name

    def text(self, text: str) -> str:
        pieces = filter(None, re.split(f"({self._splitter})", text))
        special = self._special
        return " ".join(f"<[{special[p]}]>" if p in special else _quoted(p) for p in pieces)

    def call(self, syntax: CallSyntax, tool: Signature) -> str:
        heads = [
            " /[a-zA-Z0-9]{9}/ ".join(
                self.text(part.replace("NAME", tool.name)) for part in head.split("NONCE")
            )
            for head in syntax.heads
        ]
        schema = {"type": "object", **tool.schema}
        tool = tool._replace(schema=schema if tool.is_strict else loosened(schema) or {})
        if syntax.pairs is None:
            arguments = self._json(tool.schema, tool)
        else:
            plains = alternatives(tool.schema, tool.schema)
            arguments = self.rule(" | ".join(self._pairs(syntax.pairs, p, tool, 0) for p in plains))
        return self.rule(f"({' | '.join(heads)}) {arguments} {self.text(syntax.tail)}")

    def _json(self, schema: Mapping[str, Any], tool: Signature) -> str:
        """Each schema is a root of its own, so it gets the definitions that it may refer to."""
        shared = {key: tool.schema[key] for key in ("$defs", "definitions") if key in tool.schema}
        shared = shared if "$ref" in json.dumps(schema) else {}
        style = JSON_STYLE if tool.is_strict else JSON_STYLE | LENIENT
        return self.rule(f"%json {json.dumps({**shared, **schema, 'x-guidance': style})}")

    def _pairs(self, pairs: Pairs, plain: Mapping[str, Any], tool: Signature, depth: int) -> str:
        (before, after), comma = pairs.open.split("KEY"), self.text(pairs.separator)
        properties, required = plain.get("properties") or {}, plain.get("required") or ()
        if not isinstance(properties, Mapping) or not isinstance(required, Sequence):
            raise ParameterError(f"the parameters of {tool.name} are no JSON schema", "tools")
        if not properties and (others := plain.get("additionalProperties", True)) is not False:
            value = self._value(pairs, others, tool, depth)
            pair = self.rule(rf"{self.text(before)} /[\w.-]+/ {self.text(after)} {value}")
            return self.rule(f"({pair} ({comma} {pair})*)?")
        first = rest = self.rule("")  # the pairs from one on, as the first and after another
        # Gemma's template, which has quotes of its own, sorts the keys.
        for key in reversed(sorted(properties, key=str.lower) if pairs.quote else list(properties)):
            if properties[key] is not False:
                value = self._value(pairs, properties[key], tool, depth)
                pair = self.rule(f"{self.text(before + key + after)} {value} {rest}")
                first, rest = (
                    self.rule(present if key in required else f"{present} | {absent}")
                    for present, absent in ((pair, first), (f"{comma} {pair}", rest))
                )
        return first

    def _value(self, pairs: Pairs, schema: Any, tool: Signature, depth: int) -> str:
        """Returns a value, with the text that closes its pair."""
        key = tool.name, json.dumps(schema), depth
        if key not in self._values:
            self._values[key] = self._new_value(pairs, schema, tool, depth)
        return self._values[key]

    def _new_value(self, pairs: Pairs, schema: Any, tool: Signature, depth: int) -> str:
        if pairs.quote is None or depth > MOST_DEPTH:
            return self._json(schema if isinstance(schema, Mapping) else {}, tool)
        options, quote = [], self.text(pairs.quote)
        for plain in alternatives(schema, tool.schema):
            kind, values = plain.get("type"), constants_of(plain)
            if values is not None:
                options += [self._constant(pairs, value) for value in values]
            elif kind == "string" or (kind is None and not pairs.quote):
                options.append(f"{quote} {self._string(plain, pairs.quote + pairs.close)}")
            elif pairs.quote and kind == "object":
                options.append(f'"{{" {self._pairs(pairs, plain, tool, depth + 1)} "}}"')
            elif pairs.quote and kind == "array" and plain.keys() <= _SIMPLE_ARRAY:
                item = self._value(pairs, plain.get("items"), tool, depth + 1)
                options.append(f'"[" ({item} ("," {item})*)? "]"')
            elif pairs.quote and kind is None:
                types = ["string", "number", "boolean", "null", "array", "object"]
                options.append(self._value(pairs, {"type": types}, tool, depth + 1))
            else:
                options.append(f"{self._json(plain, tool)} {self.text(pairs.close)}")
        return self.rule(" | ".join(options))

    def _constant(self, pairs: Pairs, value: object) -> str:
        if not isinstance(value, str):
            return f"{_quoted(json.dumps(value))} {self.text(pairs.close)}"
        quote = self.text(pairs.quote or "")
        return f"{quote} {_quoted(value)} {quote} {self.text(pairs.close)}"

    def _string(self, plain: Mapping[str, Any], closer: str) -> str:
        """Returns a string that has no escapes, and so ends at the first `closer`."""
        tag, limits = closer.strip(), _string_limits(plain)
        if tag in self._special:
            name = f"STRING_{len(self.rules)}"
            self.rules.append(f"{name}: {' & '.join(limits) or ANY_TEXT}")
            return f"{name} {self.text(closer)}"
        body, ending = ANY_TEXT, tag
        if limits:
            body = f"({' & '.join(limits)} & ~({ANY_TEXT} {_quoted(tag)} {ANY_TEXT}))"
            ending = closer.rstrip()
        string = self.rule(f"{body} {_quoted(ending)}", "[lazy]")
        return f"{string} {self.text(closer[len(closer.rstrip()) :])}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string_limits(plain: Mapping[str, Any]) -> list[str]:
    """Returns the regexes that a string must match."""
    patterns = [STRING_FORMATS[name] for name in STRING_FORMATS if name == plain.get("format")]
    if "minLength" in plain or "maxLength" in plain:
        patterns.append(f"(?s:.{{{plain.get('minLength', 0)},{plain.get('maxLength', '')}}})")
    if isinstance(pattern := plain.get("pattern"), str):
        if not is_checkable(pattern):
            raise ParameterError(f"no grammar can check the pattern {pattern!r:.80}", "tools")
        begin = "" if pattern.startswith("^") else "(?s:.*)"
        end = "" if pattern.endswith("$") else "(?s:.*)"
        patterns.append(f"{begin}(?:{pattern.removeprefix('^').removesuffix('$')}){end}")
    to_lark = import_extra("llguidance", "structured").regex_to_lark
    return [f"/{to_lark(pattern, 'dw')}/" for pattern in patterns]
