"""Reads the tokenizer and the chat templates from a GGUF file's metadata."""

import re
from numbers import Real
from typing import Any

import tokenizers

from forerun.checkpoints.gguf.naming import ENDING_TOKENS, INFILL_TOKENS, OTHER_ENDING_TOKENS
from forerun.checkpoints.gguf.origin import has_exact_tokenizer, is_ollama_gemma
from forerun.errors import ModelError
from forerun.settings import ModelConfig
from forerun.text.encoders import unigram, word_pieces
from forerun.text.splitting import SPLITTINGS
from forerun.text.vocabulary import SPACE, Kind, Vocabulary, scores_by_rank

TEMPLATE_KEY = "tokenizer.chat_template"
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)  # All that marks its stripping, as in llama.cpp.
ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # by default
# These have the usual ids of the unknown token, the first one and the separator.
ENCODER_MODELS = {"bert": (100, 101, 102), "t5": (3, 0, 2)}


def _items(own: ModelConfig, key: str, kind: type, count: int | None = None) -> list[Any]:
    """Returns an array. Entries past `count` are dropped, as llama.cpp ignores them."""
    items = own.get(key)
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items[:1]):
        raise own.error(f"{own.prefix}{key} is missing, or no array of {kind.__name__}")
    if count is not None and len(items) < count:
        raise own.error(f"{own.prefix}{key} has {len(items)} entries for {count} tokens")
    return items[:count]


def read_vocabulary(metadata: ModelConfig) -> tuple[Vocabulary, dict[str, str]]:
    """Returns the file's vocabulary, and its special tokens by role."""
    own = metadata.prefixed("tokenizer.ggml.")
    try:
        model = own.choice("model", ["gpt2", "llama", "gemma4"], None)
        splitting = own.choice("pre", SPLITTINGS, None) if model == "gpt2" else None
    except ModelError as error:
        raise ModelError(f"{error}. Name the original model as tokenizer.") from None
    tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(_items(own, "tokens", str))]
    vocabulary = Vocabulary(tokens, _kinds(own, tokens, has_exact_tokenizer(metadata)), splitting)
    if is_bpe := model != "llama":
        vocabulary.merges, vocabulary.merges_by_rank = _merges(own), model == "gemma4"
    else:
        vocabulary.scores = _scores(own, vocabulary)
        # Gemma adds no space, which Ollama's files do not say.
        vocabulary.adds_space = own.flag("add_space_prefix", not is_ollama_gemma(metadata))
        vocabulary.strips_after_special = bool(PHI3_NAME.search(str(metadata.get("general.name"))))

    ids = {}
    for role, key in ROLE_KEYS.items():
        for token in (None if is_bpe else SENTENCEPIECE_IDS.get(key), own.get(key)):
            if isinstance(token, int) and 0 <= token < len(tokens):
                ids[role] = token
    adds_bos = splitting is None or SPLITTINGS[splitting].adds_bos
    # Early files of Gemma 4 deny it, and llama.cpp overrules them.
    must_add_bos = model == "gemma4" and not has_exact_tokenizer(metadata)
    if (must_add_bos or own.flag("add_bos_token", adds_bos)) and "bos_token" in ids:
        vocabulary.prefix = [ids["bos_token"]]
    if own.flag("add_eos_token", False) and "eos_token" in ids:
        vocabulary.suffix = [ids["eos_token"]]
    return vocabulary, {role: tokens[token] for role, token in ids.items()}


def read_encoder_tokenizer(metadata: ModelConfig) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Returns a tokenizer of one of the ENCODER_MODELS, and its special tokens by role."""
    own = metadata.prefixed("tokenizer.ggml.")
    tokens, model = _items(own, "tokens", str), own.get("model")
    kinds = _items(own, "token_type", int, len(tokens))
    if model == "bert":  # The file marks where a word begins, and WordPiece where one goes on.
        tokens = [
            text if kind == Kind.CONTROL else text[1:] if text[:1] == SPACE else f"##{text}"
            for text, kind in zip(tokens, kinds, strict=True)
        ]

    def marker(roles: tuple[str, ...], usual: int) -> tuple[str, int]:
        role = next((each for each in roles if own.get(f"{each}_token_id") is not None), roles[0])
        token = own.size(f"{role}_token_id", usual, least=0, most=len(tokens) - 1)
        return tokens[token], token

    keys = ("unknown",), ("cls", "bos"), ("seperator", "eos")  # GGUF spells it so.
    unknown, first, last = map(marker, keys, ENCODER_MODELS[model])
    if model == "bert":
        lowercase = own.flag("normalizer.lowercase", True)
        strips = own.flag("normalizer.strip_accents", lowercase)
        backend = word_pieces(tokens, unknown, first, last, lowercase, strips)
    else:
        scored = list(zip(tokens, _items(own, "scores", Real, len(tokens)), strict=True))
        character_map = bytes(each & 255 for each in own.get("precompiled_charsmap", ()))
        backend = unigram(scored, unknown, first, last, character_map)
    backend.add_special_tokens([t for t, k in zip(tokens, kinds, strict=True) if k == Kind.CONTROL])
    return backend, {"unk_token": unknown[0], "cls_token": first[0], "sep_token": last[0]}


def _kinds(own: ModelConfig, tokens: list[str], is_exact: bool) -> list[int]:
    """Returns the tokens' types. Converters often mistype the markers that llama.cpp knows."""
    is_stored = bool(own.get("token_type"))
    kinds = (
        _items(own, "token_type", int, len(tokens)) if is_stored else [Kind.NORMAL] * len(tokens)
    )
    markers = ENDING_TOKENS if is_exact else ENDING_TOKENS | OTHER_ENDING_TOKENS | INFILL_TOKENS
    for text in markers.intersection(tokens):
        kinds[tokens.index(text)] = Kind.CONTROL
    return kinds


def _merges(own: ModelConfig) -> list[tuple[str, str]]:
    halves = (merge.partition(" ") for merge in _items(own, "merges", str))
    return [(left, right) for left, _, right in halves]


def _scores(own: ModelConfig, vocabulary: Vocabulary) -> list[float]:
    """Returns SentencePiece's scores, which a converter that had only tokenizer.json leaves flat.

    Then the file's merges give the order, or else the ids do, since pieces are numbered by score.
    """
    tokens, kinds = vocabulary.tokens, vocabulary.kinds
    if own.get("scores"):
        scores = _items(own, "scores", Real, len(tokens))
        normal = [score for score, kind in zip(scores, kinds, strict=True) if kind == Kind.NORMAL]
        if len(set(normal)) > max(1, len(normal) // 100):  # True scores nearly all differ.
            return scores
    return scores_by_rank(tokens, map("".join, _merges(own)) if own.get("merges") else tokens)


def read_templates(metadata: ModelConfig) -> dict[str, str]:
    return {
        key.removeprefix(TEMPLATE_KEY).removeprefix(".") or "default": metadata.text(key)
        for key in metadata.values
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
    }
