"""Encodes a text, or a pair of texts, for a model that pools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers

from forerun.errors import ParameterError, PromptTooLongError
from forerun.text.tokenizer import encoding_of


class Framed(NamedTuple):
    """Holds the ids of one text or two, with the special tokens round them."""

    tokens: list[int]
    token_types: list[int]


def framed(
    backend: tokenizers.Tokenizer, texts: Sequence[str], limit: int, truncates: bool
) -> Framed:
    """Encodes at most `limit` tokens. Truncation keeps the special tokens and the beginnings, and
    shortens the longer text of a pair first, as sentence-transformers does.
    """
    room = limit - backend.num_special_tokens_to_add(len(texts) > 1)
    if truncates and room < len(texts):
        raise ParameterError(f"{limit} tokens leave no room for text", "truncate_prompt_tokens")
    parts = [_beginning(backend, text, 2 * limit) for text in texts]
    if (total := sum(map(len, parts))) > room:
        if not truncates:
            is_cut = max(map(len, parts)) > 2 * limit
            raise too_long(f"{'at least ' * is_cut}{total + limit - room}", limit)
        *shorter, longest = sorted(parts, key=len)
        for part in shorter:
            part.truncate(room // 2)
        longest.truncate(room - sum(map(len, shorter)))
    whole = backend.post_process(*parts)
    return Framed(whole.ids, whole.type_ids)


def too_long(count: object, limit: int) -> PromptTooLongError:
    return PromptTooLongError(
        f"it has {count} tokens, but this model's maximum context length is {limit} tokens. "
        "Shorten it, or set truncate_prompt_tokens to -1."
    )


def _beginning(backend: tokenizers.Tokenizer, text: str, enough: int) -> Any:
    """Encodes the text, or only so much that there are over `enough` tokens."""
    size = 4 * enough
    while len(encoding := encoding_of(backend, text[:size], False)) <= enough and size < len(text):
        size *= 2
    return encoding
