"""The tokenizer and chat templates in a GGUF file's metadata."""

import re
from typing import Any

from forerun.checkpoints.gguf.naming import ENDING_TOKENS
from forerun.errors import ModelError
from forerun.settings import Settings
from forerun.text.splitting import SPLITTINGS
from forerun.text.vocabulary import Kind, Vocabulary

TEMPLATE_KEY = "tokenizer.chat_template"
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)  # All that marks its stripping, as in llama.cpp.
ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # by default


def _items(own: Settings, key: str, kind: type, count: int | None = None) -> list[Any]:
    items = own.get(key)
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items[:1]):
        raise own.error(f"{own.prefix}{key} is missing, or no array of {kind.__name__}")
    if count is not None and len(items) != count:
        raise own.error(f"{own.prefix}{key} has {len(items)} entries for {count} tokens")
    return items


def read_vocabulary(metadata: Settings) -> tuple[Vocabulary, dict[str, str]]:
    """With the special tokens, by role."""
    own = metadata.prefixed("tokenizer.ggml.")
    try:
        is_bpe = own.choice("model", ["gpt2", "llama"], None) == "gpt2"
        splitting = own.choice("pre", SPLITTINGS, None) if is_bpe else None
    except ModelError as error:
        raise ModelError(f"{error}. Name the original model as tokenizer.") from None
    tokens = _items(own, "tokens", str)
    stored_kinds = _items(own, "token_type", int, len(tokens)) if own.get("token_type") else None
    kinds = list(stored_kinds or [Kind.NORMAL] * len(tokens))
    for token in ENDING_TOKENS.intersection(tokens):
        kinds[tokens.index(token)] = Kind.CONTROL
    vocabulary = Vocabulary(tokens, kinds, splitting)
    if is_bpe:
        halves = (merge.partition(" ") for merge in _items(own, "merges", str))
        vocabulary.merges = [(left, right) for left, _, right in halves]
    else:
        vocabulary.scores = _items(own, "scores", float, len(tokens))
        vocabulary.adds_space = own.flag("add_space_prefix", True)
        vocabulary.strips_after_special = bool(PHI3_NAME.search(str(metadata.get("general.name"))))

    ids = {}
    for role, key in ROLE_KEYS.items():
        token = own.get(key, None if is_bpe else SENTENCEPIECE_IDS.get(key))
        if isinstance(token, int) and 0 <= token < len(tokens):
            ids[role] = token
    adds_bos = splitting is None or SPLITTINGS[splitting].adds_bos
    if own.flag("add_bos_token", adds_bos) and "bos_token" in ids:
        vocabulary.prefix = [ids["bos_token"]]
    if own.flag("add_eos_token", False) and "eos_token" in ids:
        vocabulary.suffix = [ids["eos_token"]]
    return vocabulary, {role: tokens[token] for role, token in ids.items()}


def read_templates(metadata: Settings) -> dict[str, str]:
    return {
        key.removeprefix(TEMPLATE_KEY).removeprefix(".") or "default": metadata.text(key)
        for key in metadata.values
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
    }
