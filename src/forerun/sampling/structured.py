"""Output that keeps to a JSON schema, a regex, a choice or a grammar, through llguidance."""

import json
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import import_extra

KINDS = ("json", "regex", "choice", "grammar", "json_object")
# Where any whitespace may follow, a model can write nothing else until its tokens run out.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the first five. docs/api.md describes them."""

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
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(KINDS)}")
        value, kind = getattr(self, given[0]), given[0]
        expected: Any = {"json": str | Mapping, "choice": list | tuple, "json_object": bool}
        is_right = isinstance(value, expected.get(kind, str))
        if is_right and kind == "choice":
            is_right = bool(value) and all(isinstance(each, str) for each in value)
        if not is_right or not isinstance(self.whitespace_pattern, str | None):
            raise ValueError(f"structured_outputs has a {kind} that cannot be one: {value!r:.80}")

    @classmethod
    def of(cls, given: object) -> "StructuredOutputsParams":
        """A checked copy, of one of these or of a dict."""
        values = vars(given) if isinstance(given, cls) else given
        known = [field.name for field in fields(cls)]
        if not isinstance(values, Mapping) or values.keys() - set(known):
            raise ValueError(f"structured_outputs takes {', '.join(known)}, got {given!r:.80}")
        return cls(**values)


class Guide:
    """Where one sample stands in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy())

    @property
    def is_finished(self) -> bool:
        return bool(self._matcher.is_stopped())

    @property
    def fault(self) -> str:
        """Such as a limit on the grammar's complexity."""
        cause = str(self._matcher.get_error()).partition("\n")[0]
        return cause and f"structured_outputs cannot go on: {cause}"

    def allowed(self) -> NDArray[np.bool_]:
        """By token id, for at least the whole vocabulary."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def forced(self) -> list[int]:
        return list(self._matcher.compute_ff_tokens())

    def allowed_part(self, draft: Sequence[int]) -> Sequence[int]:
        return draft[: self._matcher.validate_tokens(list(draft))]


class Guides:
    """Compiles grammars for one model. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocabulary: int, eos_tokens: Collection[int]) -> None:
        """`tokenizer` is of the `tokenizers` library."""
        self._tokenizer, self._vocabulary, self._eos_tokens = tokenizer, vocabulary, eos_tokens
        self._theirs: Any = None
        self._lock = threading.Lock()

    def _their_tokenizer(self, library: Any) -> Any:
        with self._lock:
            if self._theirs is None:
                size = max(self._vocabulary, max(self._tokenizer.get_vocab().values()) + 1)
                ends = sorted(self._eos_tokens) or None
                self._theirs = library.LLTokenizer(self._tokenizer.to_str(), size, ends)
        return self._theirs

    def start(self, params: StructuredOutputsParams) -> Guide:
        library = import_extra("llguidance", "structured")
        try:
            matcher = library.LLMatcher(
                self._their_tokenizer(library),
                _grammar(library, params),
                log_level=0,
                limits=library.LLParserLimits(verbose_errors=False),
            )
            fault = matcher.get_error()
        except (ValueError, TypeError, RecursionError) as error:
            fault = str(error)
        if fault:
            raise ValueError(f"structured_outputs cannot be used: {' '.join(fault.split()):.400}")
        return Guide(matcher)


def _grammar(library: Any, params: StructuredOutputsParams) -> str:
    if params.json is not None or params.json_object:
        schema = {"type": "object"} if params.json is None else params.json
        pattern = params.whitespace_pattern
        style = JSON_STYLE if pattern is None else {"whitespace_pattern": pattern}
        text = schema if isinstance(schema, str) else json.dumps(dict(schema))
        grammar = library.LLMatcher.grammar_from_json_schema(text, defaults=style)
    elif params.choice is not None:
        options = (json.dumps(each, ensure_ascii=False) for each in params.choice)
        grammar = library.grammar_from("lark", "start: " + " | ".join(options))
    elif params.regex is not None:
        grammar = library.grammar_from("regex", params.regex)
    else:
        grammar = library.grammar_from("grammar", params.grammar)
    return str(grammar)
