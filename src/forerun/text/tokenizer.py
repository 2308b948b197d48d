"""Defines a tokenizer with the commonly used part of transformers' interface."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from forerun.errors import ModelError, check_int
from forerun.text.chat_template import Message, is_batch, render, select_template

LONG_TEXT = 2000  # characters, which take a millisecond or so
TRUNCATIONS = (None, True, False, "longest_first", "only_first", "do_not_truncate")


def encoding_of(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
    if len(text) > LONG_TEXT:  # Only this call lets other threads run meanwhile.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
    return backend.encode(text, add_special_tokens=add_special_tokens)


class Encoded(dict[str, Any]):
    """Holds `input_ids` as both a key and an attribute, as transformers' result does."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class Tokenizer:
    """Encodes and decodes text with the `tokenizers` library, and renders chat templates."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        templates: Mapping[str, str],
        chat_adds_bos: bool = False,
        *,
        model_max_length: int | None = None,
        truncation_side: str = "right",
    ) -> None:
        """Wraps a `tokenizers` backend. `special_tokens` maps roles such as "eos_token" to their
        text. With `chat_adds_bos`, a chat prompt begins with BOS even if its template writes none.
        """
        backend.no_truncation()
        backend.no_padding()
        self.backend, self.templates = backend, templates
        self.chat_adds_bos = chat_adds_bos
        self.model_max_length, self.truncation_side = model_max_length, truncation_side
        self._response_template: Mapping[str, Any] = {}  # transformers' description of answers
        self.special_tokens_map = dict(special_tokens)
        self.bos_token, self.eos_token, self.pad_token = texts = [
            special_tokens.get(role) for role in ("bos_token", "eos_token", "pad_token")
        ]
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            backend.token_to_id(text) if text else None for text in texts
        )

    def __call__(
        self, text: str | Iterable[str], add_special_tokens: bool = True, **options: Any
    ) -> "Encoded":
        """Encodes one text, or a list of them. The options are those of `encode`."""

        def encode(one: str) -> list[int]:
            return self.encode(one, add_special_tokens, **options)

        return Encoded(input_ids=encode(text) if isinstance(text, str) else list(map(encode, text)))

    @property
    def vocab_size(self) -> int:
        size: int = self.backend.get_vocab_size(with_added_tokens=False)
        return size

    def __len__(self) -> int:
        size: int = self.backend.get_vocab_size()
        return size

    @property
    def chat_template(self) -> str | None:
        return self.templates.get("default")

    @property
    def added_token_ids(self) -> set[int]:
        return set(self.backend.get_added_tokens_decoder())

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """Returns the ids that `skip_special_tokens` leaves out."""
        added = self.backend.get_added_tokens_decoder()
        return frozenset(index for index, token in added.items() if token.special)

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        *,
        truncation: bool | str | None = None,
        max_length: int | None = None,
    ) -> list[int]:
        """Returns a text's ids. Truncation cuts the text, and keeps the special tokens around it.

        As in transformers, `max_length` alone asks for truncation too.
        """
        if truncation not in TRUNCATIONS:
            raise ValueError(f"truncation must be True or False, got {truncation!r:.80}")
        if truncation and max_length is None:
            max_length = self.model_max_length
        if max_length is None or truncation in (False, "do_not_truncate"):
            return list(encoding_of(self.backend, text, add_special_tokens).ids)
        added = self.backend.num_special_tokens_to_add(False) if add_special_tokens else 0
        room = check_int("max_length", max_length, added) - added
        encoding = encoding_of(self.backend, text, add_special_tokens=False)
        if len(encoding) > room:
            encoding.truncate(room, direction=self.truncation_side)
        return list(self.backend.post_process(encoding, None, add_special_tokens).ids)

    def encode_chat(self, text: str) -> list[int]:
        """Returns the ids of a rendered chat prompt. A template usually writes any BOS itself, but
        some GGUF files leave that to the reader, and then the prompt gets exactly one.
        """
        ids = self.encode(text, add_special_tokens=False)
        if self.chat_adds_bos and self.bos_token_id is not None and ids[:1] != [self.bos_token_id]:
            ids.insert(0, self.bos_token_id)
        return ids

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(token_ids) if isinstance(token_ids, Iterable) else [token_ids]
        text: str = self.backend.decode(ids, skip_special_tokens)
        return text

    def batch_decode(
        self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(each, skip_special_tokens) for each in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        find = self.backend.token_to_id
        return find(tokens) if isinstance(tokens, str) else [find(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        find = self.backend.id_to_token
        return find(ids) if isinstance(ids, int) else [find(token) for token in ids]

    def apply_chat_template(
        self,
        conversation: Any,
        /,
        *,
        tokenize: bool = True,
        return_dict: bool = False,
        return_tensors: None = None,
        **options: Any,
    ) -> Any:
        """Renders one conversation, or a list of them. The options are those of `render_chat`."""
        if return_tensors is not None:
            raise ValueError("return_tensors is not supported; token ids come as lists")
        text: str | list[str]
        if is_batch(conversation):
            text = [self.render_chat(each, **options) for each in conversation]
        else:
            text = self.render_chat(conversation, **options)
        if not tokenize:
            return text
        ids = self.encode_chat(text) if isinstance(text, str) else list(map(self.encode_chat, text))
        return Encoded(input_ids=ids) if return_dict else ids

    def render_chat(
        self,
        conversation: Sequence[Message],
        /,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **options: Any,
    ) -> str:
        """Renders a conversation. Further options, such as `tools`, are template variables."""
        return render(
            select_template(self.templates, chat_template, options.get("tools") is not None),
            conversation,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=self.special_tokens_map | options,
        )


def require_same_tokenizer(target: Tokenizer, other: Tokenizer, owner: str) -> None:
    """Raises unless two tokenizers give their ids the same tokens.

    One may go on where the other ends, and special tokens and padding may have other names.
    """
    theirs, ours = ({i: t for t, i in each.get_vocab().items()} for each in (other, target))
    renamable = target.added_token_ids & other.added_token_ids
    for token in sorted(ours.keys() & theirs.keys() - renamable):
        texts = {each[token].replace("\u2581", " ") for each in (ours, theirs)}
        if len(texts) > 1 and f"[PAD{token}]" not in texts:
            raise ModelError(
                f"{owner} has another tokenizer than the target: id {token} is "
                f"{theirs[token]!r} there, and {ours[token]!r} in the target"
            )
