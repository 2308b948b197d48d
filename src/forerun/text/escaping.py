"""Keeps the text of messages from becoming control tokens, which only a template may write.

Before a template sees a message, a mark goes in after each character that could begin a control
token. So whatever the template does to the text, every token that is still whole is its own.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from forerun.text.tokenizer import Tokenizer

# Digits pass unchanged through a template's filters. They never reach the model.
MARK = f"0{secrets.randbelow(10**24):024}"


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def marked_in(text: str, tokens: Collection[str]) -> str:
    """Marks only these tokens in a text, so that all others stay tokens."""
    for token in tokens:
        text = text.replace(token, token[0] + MARK + token[1:])
    return text


def _any_of(texts: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Escaper:
    """Marks text, and encodes a prompt in which only what is unmarked makes control tokens."""

    def __init__(self, tokenizer: Tokenizer, controls: Mapping[str, int]) -> None:
        self._tokenizer, self._controls = tokenizer, controls
        self._ids = frozenset(controls.values())
        self._whole = re.compile(_any_of(controls))
        # A letter or a space is too common to mark, so such a token is marked only if it is whole.
        signs = {text[0] for text in controls if not text[0].isalnum() and not text[0].isspace()}
        others = [text for text in controls if text[0] not in signs]
        self._beginning = re.compile(f"{_any_of(signs)}|(?={_any_of(others)}).", re.S)

    def marked(self, value: Any, kept: Collection[str] = ()) -> Any:
        """Marks a text, or all that is in a list or dict. The tokens in `kept` stay tokens."""
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(each) for each in value]
        if not isinstance(value, str):
            return value
        pieces = re.split(f"({_any_of(kept)})", value) if kept else [value]
        pieces[::2] = [self._beginning.sub(rf"\g<0>{MARK}", piece) for piece in pieces[::2]]
        return "".join(pieces)

    def encode(self, marked: str) -> list[int]:
        """Returns the ids of a rendered chat prompt."""
        tokenizer, plain = self._tokenizer, unmarked(marked)
        ids = tokenizer.encode_chat(plain)
        if plain == marked:
            return ids
        has_added_bos = tokenizer.chat_adds_bos and not marked.startswith(tokenizer.bos_token or "")
        expected = len(self._whole.findall(marked)) + has_added_bos
        if sum(map(self._ids.__contains__, ids)) == expected:
            return ids
        backend, real_ids = self._renamed
        renamed = self._whole.sub(lambda match: _alias(self._controls[match[0]]), marked)
        result = ids[:1] if has_added_bos else []
        for token in backend.encode_batch_fast([unmarked(renamed)], False)[0].ids:
            result += real_ids.get(token) or self._spelled(token)
        return result

    def _spelled(self, token: int) -> list[int]:
        """Returns a token, or its characters' tokens if plain text has merged into a control."""
        if token not in self._ids:
            return [token]
        backend = self._tokenizer.backend
        pieces = map(backend.model.tokenize, backend.id_to_token(token) or "")
        return [each.id for piece in pieces for each in piece]

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int | None, list[int]]]:
        """Returns a tokenizer that knows the control tokens only by their aliases, and the real id
        of each of its added tokens. It shares the vocabulary, and splits the text the same way.
        """
        own = self._tokenizer.backend
        backend = tokenizers.Tokenizer(own.model)
        backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
        added = {
            index: tokenizers.AddedToken(
                _alias(index) if index in self._ids else token.content,
                **{flag: getattr(token, flag) for flag in ("lstrip", "rstrip", "normalized")},
            )
            for index, token in own.get_added_tokens_decoder().items()
        }
        backend.add_tokens(list(added.values()))
        ids = {backend.token_to_id(each.content): [index] for index, each in added.items()}
        return backend, ids


def _alias(token: int) -> str:
    return f"<{MARK[::-1]}:{token}>"
