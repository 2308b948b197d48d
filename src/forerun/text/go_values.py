"""Gives a translated Go template the values and functions that it would have in Ollama.

Any chat template can call these, so they read only items of what they get, and never an attribute
that the template names.
"""

import json
import operator
import re
from collections.abc import Callable
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

VERB = re.compile(r"%(?:%|(\*|[1-9][0-9]{0,5})?([sdv]))")
_MAX_COUNT = 100_000  # of a field's width, and of the passes of a loop over a number
_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"}
_TYPESCRIPT = {"integer": "number", "array": "any[]", "object": "Record<string, any>"}
_TYPESCRIPT |= {name: name for name in ("string", "number", "boolean", "null")}


class Struct(dict[str, Any]):
    """A Struct has only these fields, and they keep their order."""


class Dressed:
    """A Dressed value has a JSON form or a text of its own, as a Go type with methods may."""

    as_json: str | None = None
    as_text: str | None = None


class DressedStruct(Struct, Dressed):
    pass


class DressedMap(dict[str, Any], Dressed):
    pass


class DressedList(list[Any], Dressed):
    pass


def _number(value: float, least: int, most: int) -> str:
    """Writes the fewest digits that give the number, with an exponent if that is out of bounds."""
    number = Decimal(repr(value)).normalize()
    return f"{number:f}" if least <= number.adjusted() < most else f"{number:e}"


def json_of(value: Any) -> str:
    """Writes JSON as Go does: without spaces, with HTML escaped, and with a map's keys sorted."""
    if isinstance(value, Dressed) and value.as_json is not None:
        return value.as_json
    if isinstance(value, dict):
        keys = value if isinstance(value, Struct) else sorted(value)
        return "{" + ",".join(f"{json_of(key)}:{json_of(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(json_of, value)) + "]"
    if isinstance(value, float):
        return _number(value, -6, 21)
    return json.dumps(value, ensure_ascii=False).translate(_ESCAPES)


def _shown(value: Any) -> str:
    """Writes a value as Go's %v does."""
    if isinstance(value, str):
        return value
    if isinstance(value, Dressed) and value.as_text is not None:
        return value.as_text
    if isinstance(value, Struct):
        return "{" + " ".join(map(_shown, value.values())) + "}"
    if isinstance(value, dict):
        return "map[" + " ".join(f"{key}:{_shown(value[key])}" for key in sorted(value)) + "]"
    if isinstance(value, list):
        return "[" + " ".join(map(_shown, value)) + "]"
    if isinstance(value, float):
        return re.sub(r"(e.)(\d)$", r"\g<1>0\2", _number(value, -4, 6))
    return "<nil>" if value is None else json.dumps(value)


def text_of(value: Any) -> str:
    return "<no value>" if value is None else _shown(value)


def field_of(value: Any, *names: str) -> Any:
    for name in names:
        if isinstance(value, dict) and (name in value or not isinstance(value, Struct)):
            value = value.get(name)
        elif name == "String" and isinstance(value, Dressed) and value.as_text is not None:
            value = value.as_text
        elif name == "ToTypeScriptType" and isinstance(value, Struct):
            value = _typescript(value)
        else:
            raise ValueError(f"{_shown(value)!r:.60} has no field {name}")
    return value


def pairs_of(value: Any) -> list[tuple[Any, Any]]:
    """Returns the keys and values that `range` goes through."""
    if isinstance(value, dict) and not isinstance(value, Struct):
        return sorted(value.items())
    if type(value) is int and 0 <= value <= _MAX_COUNT:
        return list(enumerate(range(value)))
    if not isinstance(value, list | None):
        raise ValueError(f"cannot range over {_shown(value)!r:.60}")
    return list(enumerate(value or ()))


def _print(*values: Any) -> str:
    """Puts a space between two values only if neither is a string."""
    return "".join(
        _shown(each) if isinstance(before, str) or isinstance(each, str) else f" {_shown(each)}"
        for before, each in zip(("", *values), values, strict=False)
    )


def _printf(pattern: str, *values: Any) -> str:
    rest = list(values)

    def filled(verb: re.Match[str]) -> str:
        if not verb[2]:
            return "%"
        width, value = rest.pop(0) if verb[1] == "*" else int(verb[1] or 0), rest.pop(0)
        is_text = isinstance(value, str) or (isinstance(value, Dressed) and value.as_text)
        if not {"s": is_text, "d": type(value) is int, "v": True}[verb[2]]:
            raise ValueError(f"printf's {verb[0]} does not fit {_shown(value)!r:.60}")
        if abs(width) > _MAX_COUNT:
            raise ValueError(f"printf cannot pad to {width} characters")
        return _shown(value).rjust(width).ljust(-width)

    if sum(bool(kind) + (width == "*") for width, kind in VERB.findall(pattern)) != len(values):
        raise ValueError(f"printf's {pattern!r:.60} does not fit {len(values)} values")
    return VERB.sub(filled, pattern)


def _indexed(value: Any) -> Any:
    """Returns what an index counts in, which for a string is its bytes."""
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        if not isinstance(value, dict) and not 0 <= key < len(_indexed(value)):
            raise ValueError(f"the index {key} is out of range")
        value = value.get(key) if isinstance(value, dict) else _indexed(value)[key]
    return value


def _slice(value: Any, start: int = 0, stop: int | None = None) -> Any:
    whole = _indexed(value)
    if not 0 <= start <= (len(whole) if stop is None else stop) <= len(whole):
        raise ValueError(f"the slice {start}:{stop} is out of range")
    part = whole[start:stop]
    return part.decode(errors="replace") if isinstance(value, str) else part


def _compared(test: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    def compare(first: Any, *others: Any) -> bool:
        for other in others:
            if type(first) is not type(other) and first is not None and other is not None:
                raise ValueError(f"cannot compare {first!r:.40} with {other!r:.40}")
            if test(first, other):
                return True
        return False

    return compare


def _typescript(schema: Any) -> str:
    if not isinstance(schema, Struct) or "AnyOf" not in schema:
        return "any"
    plain = (_TYPESCRIPT.get(name, "any") for name in schema["Type"])
    return " | ".join(map(_typescript, schema["AnyOf"]) if schema["AnyOf"] else plain) or "any"


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _compared(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "not": operator.not_,
    "len": lambda value: len(_indexed(value)),
    "index": _index,
    "slice": _slice,
    "print": _print,
    "println": lambda *values: " ".join(map(_shown, values)) + "\n",
    "printf": _printf,
    "json": json_of,
    "currentDate": lambda *_: date.today().isoformat(),
    "yesterdayDate": lambda *_: (date.today() - timedelta(days=1)).isoformat(),
    "toTypeScriptType": _typescript,
}
