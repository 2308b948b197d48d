"""Compiles grammars with llguidance.

Copies of a compiled matcher share one lexer, whose limits count the work of them all. So whether
a copy runs into a limit depends on the others. A grammar is therefore either copied and has no
such limits, or it has limits and is compiled anew for each sample.
"""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from forerun.errors import ParameterError, import_extra
from forerun.sampling.grammar_tokens import GrammarTokenizers
from forerun.sampling.matcher import GrammarMatcher, Pace
from forerun.sampling.structured import JSON_STYLE, StructuredOutputsParams

CACHED_GRAMMARS = 16
MOST_COPIES = 1024  # of one compiled matcher, since the lexer that they share only ever grows
# A user's regex can need any amount of work. This much takes some tenths of a second.
LIMITED = {"step_lexer_fuel": 5_000_000}
UNLIMITED = {"step_lexer_fuel": 1 << 60, "max_lexer_states": 1 << 60}
_SCHEMA_REGEX = re.compile(r'"(pattern|patternProperties|whitespace_pattern)"\s*:\s*["{]')


class Grammar:
    """A Grammar is compiled, and gives each sample a matcher. Any thread may call it."""

    def __init__(self, tokenizers: GrammarTokenizers, text: str, has_regex: bool) -> None:
        self._tokenizers, self._text, self._has_regex = tokenizers, text, has_regex
        self._pace = Pace()
        self._compiled: Any = None
        self._copies = 0

    def matcher(self) -> GrammarMatcher:
        with self._pace.lock:
            if self._copies % MOST_COPIES == 0:
                self._compiled = self._compile()
            self._copies += 1
            copy = self._compiled.deep_copy()
        if self._has_regex:
            return GrammarMatcher(self._pace, self._compile(), copy)
        return GrammarMatcher(self._pace, copy)

    def _compile(self) -> Any:
        library = import_extra("llguidance", "structured")
        limits = LIMITED if self._has_regex else UNLIMITED
        options = {"log_level": 0, "limits": library.LLParserLimits(verbose_errors=False, **limits)}
        matcher = library.LLMatcher(self._tokenizers.tags_as_text(), self._text, **options)
        if "special token" in matcher.get_error():  # It names a token, as Lark's <think> does.
            matcher = library.LLMatcher(self._tokenizers.tags_as_names(), self._text, **options)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


class GrammarCompiler:
    """Compiles grammars for one model, and keeps the latest. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: Collection[int]) -> None:
        tokenizers = GrammarTokenizers(tokenizer, vocabulary, eos_tokens)
        self._grammar = lru_cache(CACHED_GRAMMARS)(lambda *source: Grammar(tokenizers, *source))
        self._latest: tuple[object, tuple[str, bool]] = None, ("", False)

    def _source(self, params: StructuredOutputsParams) -> tuple[str, bool]:
        """Returns `_source_of(params)`, which the samples of a request ask for one by one."""
        latest = self._latest
        if latest[0] is not params:
            latest = self._latest = params, _source_of(params)
        return latest[1]

    def matcher(self, params: StructuredOutputsParams) -> GrammarMatcher:
        """Returns a matcher for one sample."""
        try:
            return self._grammar(*self._source(params)).matcher()
        except (ValueError, TypeError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise ParameterError(
                f"structured_outputs cannot be used: {cause:.400}", "structured_outputs"
            ) from None


def _source_of(params: StructuredOutputsParams) -> tuple[str, bool]:
    """Returns the grammar in llguidance's form, and whether it may hold a regex of the user's."""
    library = import_extra("llguidance", "structured")
    if params.json is not None or params.json_object:
        schema = {"type": "object"} if params.json is None else params.json
        pattern = params.whitespace_pattern
        style = JSON_STYLE if pattern is None else {"whitespace_pattern": pattern}
        text = schema if isinstance(schema, str) else json.dumps(dict(schema))
        grammar = library.LLMatcher.grammar_from_json_schema(text, defaults=style)
        return grammar, bool(_SCHEMA_REGEX.search(grammar))
    if params.choice is not None:
        # As one terminal they are the lexer's work. A rule may have only 2,000 alternatives.
        options = " | ".join(json.dumps(each, ensure_ascii=False) for each in params.choice if each)
        rule = "CHOICE" if all(params.choice) else "CHOICE?"
        text = f"start: {rule}\nCHOICE: {options}" if options else 'start: ""'
        return library.grammar_from("lark", text), False
    if params.regex is not None:
        return library.grammar_from("regex", params.regex), True
    return library.grammar_from("grammar", params.grammar), True
