"""Answers questions about JSON schemas, and loosens one to what a grammar can check."""

import json
from collections.abc import Mapping
from typing import Any

from forerun.errors import import_extra

ANY_TYPE = frozenset({"string", "number", "boolean", "null", "array", "object"})
MOST_LOOKUPS = 256  # in one question, since references may form a circle
LENIENT = {"lenient": True, "coerce_one_of": True}  # These are llguidance's options.
_TYPE_BY_FIRST = {'"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_TYPE_BY_FIRST |= {"[": "array", "{": "object"}
_BY_NAME = ("properties", "$defs", "definitions")  # Their keys are names, and no keywords.
_DATA = ("const", "enum", "default", "examples")


def json_type(text: str) -> str:
    """Returns the type of a value that is written as JSON."""
    return _TYPE_BY_FIRST.get(text[0], "number")


def alternatives(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """Returns the plain schemas of which a value fits one, with unions and references resolved."""
    found, pending = list[Mapping[str, Any]](), [schema]
    for _ in range(MOST_LOOKUPS):
        if not pending:
            return found
        each = pending.pop()
        if not isinstance(each, Mapping):
            found.append({})
            continue
        key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in each), None)
        rest = {name: value for name, value in each.items() if name != key}
        if key:
            parts = [_target(each[key], root)] if key == "$ref" else each[key]
            parts = parts[::-1] if isinstance(parts, list) else [{}]
            pending += [rest | dict(part) if isinstance(part, Mapping) else rest for part in parts]
        elif isinstance(each.get("type"), list):
            pending += [rest | {"type": str(name)} for name in each["type"]]
        else:
            found.append(each)
    return [{}]


def _target(reference: object, root: Any) -> Any:
    for step in str(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, Mapping) else None
    return root


def constants_of(plain: Mapping[str, Any]) -> list[Any] | None:
    """Returns the values that a plain schema lists, if it does."""
    values = [plain["const"]] if "const" in plain else plain.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Any, root: Any) -> frozenset[str]:
    """Returns the types that a schema allows. An integer counts as a number."""
    types: set[str] = set()
    for plain in alternatives(schema, root):
        if (values := constants_of(plain)) is not None:
            types.update(json_type(json.dumps(value)) for value in values)
        else:
            name = str(plain.get("type")).replace("integer", "number")
            types.update([name] if name in ANY_TYPE else ANY_TYPE)
    return frozenset(types)


def property_of(root: Any, name: str) -> Any:
    """Returns the schema of one property of the objects that `root` describes."""
    for plain in alternatives(root, root):
        if isinstance(properties := plain.get("properties"), Mapping) and name in properties:
            return properties[name]
    return {}


def is_checkable(pattern: object) -> bool:
    """Says whether a grammar can check a schema's pattern. It cannot look ahead, for one."""
    matcher = import_extra("llguidance", "structured").LLMatcher
    grammar = matcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    return not matcher.validate_grammar(grammar)


def loosened(schema: Any) -> Any:
    """Returns a schema less the parts that llguidance refuses even when it is lenient."""
    if isinstance(schema, list):
        return list(map(loosened, schema))
    if not isinstance(schema, Mapping):
        return schema
    if schema.get("not") in ({}, True):  # This is how zod writes that a value may be absent.
        return False
    result = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, Mapping):
            result[key] = {name: loosened(each) for name, each in value.items()}
        elif key != "pattern" or is_checkable(value):
            result[key] = value if key in _DATA else loosened(value)
    return result
