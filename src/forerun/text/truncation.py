"""Encodes a text, or a pair of texts, for a model that pools."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import tokenizers

from forerun.errors import ParameterError, PromptTooLongError
from forerun.text.tokenizer import encoding_of


class Framed(NamedTuple):
    """Holds the ids of one text or two, with the special tokens round them."""

    tokens: list[int]
    token_types: list[int]


class Framer:
    """Encodes inputs of at most `limit` tokens, each of `count` texts. Truncation keeps the special
    tokens and the beginnings, and shortens the longer text first, as sentence-transformers does.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, count: int, limit: int, truncates: bool
    ) -> None:
        self.limit, self.truncates = limit, truncates
        self._beginning = cache(partial(_beginning, backend, 2 * limit))  # Pairs repeat a query.
        # The library's own truncation keeps all that it cuts off, and for a pair every combination.
        samples = [encoding_of(backend, "a", False) for _ in range(count)]
        for sample in samples:
            sample.truncate(1)
        frame = backend.post_process(*samples)
        self._frame = list(zip(frame.ids, frame.type_ids, frame.special_tokens_mask, strict=True))
        self._room = limit - sum(frame.special_tokens_mask)
        if truncates and self._room < count:
            raise ParameterError(f"{limit} tokens leave no room for text", "truncate_prompt_tokens")

    def __call__(self, texts: Sequence[str]) -> Framed:
        parts, room = [list(self._beginning(text)) for text in texts], self._room
        if (total := sum(map(len, parts))) > room:
            if not self.truncates:
                is_cut = max(map(len, parts)) > 2 * self.limit
                raise too_long(f"{'at least ' * is_cut}{total + self.limit - room}", self.limit)
            *shorter, longest = sorted(parts, key=len)
            for part in shorter:
                del part[room // 2 :]
            del longest[room - sum(map(len, shorter)) :]
        result = Framed([], [])
        for token, token_type, is_special in self._frame:
            own = [token] if is_special else parts.pop(0)
            result.tokens.extend(own)
            result.token_types.extend([token_type] * len(own))
        return result


def too_long(count: object, limit: int) -> PromptTooLongError:
    return PromptTooLongError(
        f"it has {count} tokens, but this model's maximum context length is {limit} tokens. "
        "Shorten it, or set truncate_prompt_tokens to -1."
    )


def _beginning(backend: tokenizers.Tokenizer, enough: int, text: str) -> list[int]:
    """Encodes the text, or only so much that there are over `enough` tokens."""
    size = 4 * enough
    while len(encoding := encoding_of(backend, text[:size], False)) <= enough and size < len(text):
        size *= 2
    return list(encoding.ids[: enough + 1])
