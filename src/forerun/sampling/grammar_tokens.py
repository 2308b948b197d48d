"""Presents a model's vocabulary as llguidance sees it."""

import threading
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from forerun.errors import import_extra


class GrammarTokenizers:
    """Holds two views of one vocabulary, each built when it is first needed.

    llguidance takes every added token that looks like a tag, such as Gemma's <b>, for a special
    one. A grammar can then name the token, but can never ask for its text.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._eos_tokens = sorted(eos_tokens)
        self._lock = threading.Lock()

    def tags_as_text(self) -> Any:
        """Returns the view in which only special tokens and EOS are not text."""
        with self._lock:
            return self._as_text

    def tags_as_names(self) -> Any:
        """Returns llguidance's own view."""
        with self._lock:
            return self._as_names

    @cached_property
    def _unsliced(self) -> Any:
        """Returns llguidance's own view, without the index that takes most of the time to build."""
        library, backend = import_extra("llguidance", "structured"), self._tokenizer
        size = max(self._vocabulary, max(backend.get_vocab().values()) + 1)
        return library.LLTokenizer(backend.to_str(), size, self._eos_tokens or None, slices=[])

    @cached_property
    def _as_names(self) -> Any:
        return self._unsliced.with_slices(self._unsliced.general_slices())

    @cached_property
    def _as_text(self) -> Any:
        theirs = self._unsliced
        added = self._tokenizer.get_added_tokens_decoder()
        special = {index for index, token in added.items() if token.special}
        special.update(theirs.eos_tokens)
        tags = set(filter(theirs.is_special_token, added)) - special
        if not tags:
            return self._as_names
        library = import_extra("llguidance", "structured")
        wrapper = library.TokenizerWrapper(_TagsAsText(theirs, tags))
        return library.LLTokenizer(wrapper, eos_token=theirs.eos_tokens)


class _TagsAsText:
    """Presents the tokenizer `theirs` in the form that llguidance wraps, with `tags` as text."""

    bos_token_id = None

    def __init__(self, theirs: Any, tags: set[int]) -> None:
        ids = range(theirs.vocab_size)
        self.eos_token_id = theirs.eos_token
        self.tokens = [theirs.decode_bytes([token]) for token in ids]
        self._theirs, self._special = theirs, set(filter(theirs.is_special_token, ids)) - tags
        self.special_token_ids = sorted(self._special)

    def __call__(self, text: bytes) -> list[int]:
        """Encodes text that a grammar forces. A special token's name in it stays text."""
        ids: list[int] = []
        for token in self._theirs.tokenize_bytes(text):
            is_name = token in self._special
            ids += self._theirs.greedy_tokenize(self.tokens[token].decode()) if is_name else [token]
        return ids
