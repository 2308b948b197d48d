"""Encodes a text, or a pair of texts, for a model that pools."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple

from forerun.errors import ParameterError, PromptTooLongError
from forerun.text.tokenizer import Tokenizer, encoding_of


class Framed(NamedTuple):
    """Holds the ids of one text or two, with the special tokens round them."""

    tokens: list[int]
    token_types: list[int]


class Framer:
    """Encodes inputs of at most `limit` tokens, each of `count` texts. Truncation keeps the special
    tokens, and shortens the longer text first, as sentence-transformers does.
    """

    def __init__(self, tokenizer: Tokenizer, count: int, limit: int, truncates: bool) -> None:
        self.limit, self.truncates, backend = limit, truncates, tokenizer.backend
        self._kept_part = cache(partial(kept_part, tokenizer, 2 * limit))  # Pairs repeat a query.
        self._keeps_ends = tokenizer.truncation_side == "left"
        # The library's own truncation keeps all that it cuts off, and for a pair every combination.
        samples = [encoding_of(backend, "a", False) for _ in range(count)]
        for sample in samples:
            sample.truncate(1)
        frame = backend.post_process(*samples)
        self._frame = list(zip(frame.ids, frame.type_ids, frame.special_tokens_mask, strict=True))
        closing = takewhile(lambda place: place[2], reversed(self._frame))
        self.ending = [token for token, _, _ in closing][::-1]  # These follow any text.
        self._room = limit - sum(frame.special_tokens_mask)
        if truncates and self._room < count:
            raise ParameterError(f"{limit} tokens leave no room for text", "truncate_prompt_tokens")

    def __call__(self, texts: Sequence[str]) -> Framed:
        parts, room = [list(self._kept_part(text)) for text in texts], self._room
        if (total := sum(map(len, parts))) > room:
            if not self.truncates:
                is_cut = max(map(len, parts)) > 2 * self.limit
                count = total + self.limit - room
                raise too_long(f"at least {count}" if is_cut else str(count), self.limit)
            *shorter, longest = sorted(parts, key=len)
            for part in shorter:
                self._shorten(part, room // 2)
            self._shorten(longest, room - sum(map(len, shorter)))
        result = Framed([], [])
        for token, token_type, is_special in self._frame:
            own = [token] if is_special else parts.pop(0)
            result.tokens.extend(own)
            result.token_types.extend([token_type] * len(own))
        return result

    def _shorten(self, tokens: list[int], length: int) -> None:
        del tokens[slice(max(0, len(tokens) - length)) if self._keeps_ends else slice(length, None)]


def too_long(count: object, limit: int) -> PromptTooLongError:
    return PromptTooLongError(
        f"it has {count} tokens, but this model's maximum context length is {limit} tokens. "
        "Shorten it, or set truncate_prompt_tokens to -1."
    )


def kept_part(tokenizer: Tokenizer, enough: int, text: str) -> list[int]:
    """Encodes the text or, from the end that truncation keeps, just over `enough` tokens of it."""
    size, keeps_end = 4 * enough, tokenizer.truncation_side == "left"
    while True:
        encoding = encoding_of(tokenizer.backend, text[-size:] if keeps_end else text[:size], False)
        if len(encoding) > enough or size >= len(text):
            return list(encoding.ids[-enough - 1 :] if keeps_end else encoding.ids[: enough + 1])
        size *= 2
