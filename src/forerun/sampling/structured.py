"""Defines what an output can be held to: a JSON schema, a regex, a choice or a grammar."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from forerun.errors import ParameterError

KINDS = ("json", "regex", "choice", "grammar", "json_object")
# Where any whitespace may follow, a model can write nothing else until its tokens run out.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Constrains an output by exactly one of the first five fields. docs/api.md describes them."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False  # vLLM's; here that is the default

    def __post_init__(self) -> None:
        given = [kind for kind in KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            raise ParameterError(
                f"structured_outputs needs exactly one of {', '.join(KINDS)}", "structured_outputs"
            )
        value, kind = getattr(self, given[0]), given[0]
        expected: Any = {"json": str | Mapping, "choice": list | tuple, "json_object": bool}
        is_right = isinstance(value, expected.get(kind, str))
        if is_right and kind == "choice":
            is_right = bool(value) and all(isinstance(each, str) for each in value)
        if not is_right or not isinstance(self.whitespace_pattern, str | None):
            raise ParameterError(
                f"structured_outputs has a {kind} that cannot be one: {value!r:.80}",
                "structured_outputs",
            )


def read_structured_outputs(given: object) -> StructuredOutputsParams:
    """Returns a checked copy of a `StructuredOutputsParams`, or of a dict with its keys."""
    values = vars(given) if isinstance(given, StructuredOutputsParams) else given
    known = [field.name for field in fields(StructuredOutputsParams)]
    if not isinstance(values, Mapping) or values.keys() - set(known):
        raise ParameterError(
            f"structured_outputs takes {', '.join(known)}, got {given!r:.80}", "structured_outputs"
        )
    return StructuredOutputsParams(**values)
