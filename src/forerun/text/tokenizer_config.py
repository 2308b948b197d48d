"""Reads the special and added tokens that a folder lists beside its tokenizer's vocabulary."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from forerun.files import read_json_object
from forerun.model_config import ModelConfig
from forerun.text.vocabulary import framing

CONFIG_FILE = "tokenizer_config.json"
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Tokens that the vocabulary lacks get their ids in this order.
ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# Each of transformers' classes has these tokens, unless the files name others.
DEFAULT_ROLES = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
}


class TokenizerConfig:
    """Reads tokenizer_config.json together with the two older files that it replaced.

    As in transformers, special_tokens_map.json and added_tokens.json decide only if the config has
    no `added_tokens_decoder`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        own = read_json_object(folder / CONFIG_FILE, optional=True)
        older = read_json_object(folder / "special_tokens_map.json", optional=True)
        self._is_modern = "added_tokens_decoder" in own
        values = older | own if self._is_modern else own | older
        self.settings = ModelConfig(values, str(folder / CONFIG_FILE))

    @cached_property
    def class_name(self) -> str:
        """Returns the class that transformers would use, or "" if the files name none."""
        model = read_json_object(self.folder / "config.json", optional=True)
        name = self.settings.get("tokenizer_class", model.get("tokenizer_class"))
        if model.get("model_type") == "qwen2" or (not name and model.get("model_type") == "qwen3"):
            return "Qwen2Tokenizer"
        return str(name or "").removesuffix("Fast")

    @cached_property
    def listed(self) -> dict[int, AddedToken]:
        """Returns the added tokens, in the order of the ids that the files state."""
        if self._is_modern:
            stored = self.settings.section("added_tokens_decoder").values
            tokens = {int(index): self._token(entry) for index, entry in stored.items()}
        else:
            special = {token.content for token in self._special_tokens()}
            stored = read_json_object(self.folder / "added_tokens.json", optional=True)
            tokens = {
                int(index): AddedToken(text, special=text in special)
                for text, index in stored.items()
            }
        return dict(sorted(tokens.items()))

    def roles(self, backend: tokenizers.Tokenizer) -> dict[str, str]:
        """Returns the text of each role's token. A default counts only if the token exists."""
        listed = {token.content for token in self.listed.values()}
        defaults = {
            role: text
            for role, text in DEFAULT_ROLES.get(self.class_name, {}).items()
            if role not in self.settings.values
            and (text in listed or backend.token_to_id(text) is not None)
        }
        return defaults | {role: token.content for role, token in self._named().items()}

    def add_tokens(self, backend: tokenizers.Tokenizer) -> list[str]:
        """Adds the listed and the special tokens. New ones take the next free ids, as they do in
        transformers, so this returns a description of each that did not get its stated id.
        """
        present = backend.get_added_tokens_decoder()
        changed = {
            index: token
            for index, token in self.listed.items()
            if index not in present or (self._is_modern and token != present[index])
        }
        named = self.roles(backend).values()
        for token in changed.values():
            token.special = token.special or token.content in named
        known = {token.content for token in (*present.values(), *changed.values())}
        unlisted = [token for token in self._special_tokens() if token.content not in known]
        backend.add_tokens([*changed.values(), *unlisted])
        return [
            f"the added token {token.content!r:.80} is listed with the id {index}, but gets {found}"
            for index, token in changed.items()
            if (found := backend.token_to_id(token.content)) != index
        ]

    def frame(self, backend: tokenizers.Tokenizer, roles: Mapping[str, str], bos: bool) -> None:
        """Has `backend` add BOS and EOS as the config asks. `bos` holds if it does not say."""
        ends: list[dict[str, int]] = []
        for role, default in (("bos_token", bos), ("eos_token", False)):
            text = roles.get(role, "")
            is_added = self.settings.flag(f"add_{role}", default)
            token = backend.token_to_id(text) if is_added else None
            ends.append({} if token is None else {text: token})
        backend.post_processor = framing(*ends)

    def _named(self) -> dict[str, AddedToken]:
        extra = self.settings.get("extra_special_tokens")
        entries = dict.fromkeys(ROLES) | dict(self.settings.values)
        entries |= extra if isinstance(extra, dict) else {}
        return {
            role: self._token(entry, special=True)
            for role, entry in entries.items()
            if role.endswith("_token") and entry and isinstance(entry, str | dict)
        }

    def _special_tokens(self) -> list[AddedToken]:
        tokens = list(self._named().values())
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if isinstance(entries := self.settings.get(key), list):
                tokens += [self._token(entry, special=True) for entry in entries]
        return tokens

    def _token(self, entry: Any, **overrides: bool) -> AddedToken:
        fields = entry if isinstance(entry, dict) else {"content": entry}
        if not isinstance(fields.get("content"), str):
            raise self.settings.error(f"the token {entry!r:.80} has no text as its content")
        flags = {flag: fields[flag] for flag in FLAGS if fields.get(flag) is not None}
        return AddedToken(fields["content"], **flags | overrides)
