"""Reads the tokenizer and the chat templates from a GGUF file's metadata."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import tokenizers

from forerun.checkpoints.gguf import ollama
from forerun.checkpoints.gguf.config import RANKING
from forerun.checkpoints.gguf.header import read_header
from forerun.checkpoints.gguf.keys import keys_under, refuse_if_set
from forerun.checkpoints.gguf.naming import ENDING_TOKENS, INFILL_TOKENS, OTHER_ENDING_TOKENS
from forerun.checkpoints.gguf.origin import has_exact_tokenizer
from forerun.errors import ModelError
from forerun.model_config import ModelConfig
from forerun.text.encoders import unigram, word_pieces
from forerun.text.splitting import SPLITTINGS
from forerun.text.vocabulary import SPACE, Kind, Normalization, Vocabulary, scores_by_rank

TEMPLATE_KEY = "tokenizer.chat_template"
# `forerun quantize` lists here the ids of the added tokens that swallow whitespace.
LSTRIP_KEY, RSTRIP_KEY = "forerun.lstrip_tokens", "forerun.rstrip_tokens"
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)  # llama.cpp knows Phi-3's tokenizer by this alone.
PHI3_TOKENS = frozenset({"<|assistant|>", "<|end|>", "<|placeholder1|>"})
PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
SCHEME_KEY = "metaspace.prepend_scheme"
# The keys under tokenizer.ggml that are read, here or with the generation config.
READ_KEYS = """
    model pre tokens token_type token_type_count scores merges suppress_tokens add_space_prefix
    normalizer.nfc normalizer.strip_accents normalizer.lowercase
"""
# Any token may have a role, or be said to be added: only BOS and EOS ever are. The other two keys
# tidy decoded text, which is not done for a folder either, and repeat the tokens.
HARMLESS_KEYS = re.compile(r"\w+_token_ids?|add_\w+_token|clean_spaces|added_tokens")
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


def read_metadata(path: Path) -> ModelConfig:
    """Returns a file's metadata in llama.cpp's form, whichever program wrote it."""
    return ollama.translated(read_header(path)).metadata


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{error}. Name the original model as tokenizer.") from None


def _check_keys(own: ModelConfig, *also_read: str) -> None:
    for key in keys_under(own):
        if key not in (*READ_KEYS.split(), *also_read) and not HARMLESS_KEYS.fullmatch(key):
            refuse_if_set(own, key)


def _normalization(own: ModelConfig, nfc: bool = False) -> Normalization:
    usual = Normalization(nfc)._asdict()
    return Normalization(*(own.flag(f"normalizer.{key}", each) for key, each in usual.items()))


def read_vocabulary(metadata: ModelConfig) -> tuple[Vocabulary, dict[str, str]]:
    """Returns the file's vocabulary, and its special tokens by role."""
    own = metadata.prefixed("tokenizer.ggml.")
    with _advising():
        model = own.choice("model", ["gpt2", "llama", "gemma4"], None)
        splitting = own.choice("pre", SPLITTINGS, None) if model == "gpt2" else None
        schemes = ["never", "first", "always"] if model == "llama" else ["never"]
        scheme = own.get(SCHEME_KEY) and own.choice(SCHEME_KEY, schemes, None)
        _check_keys(own, SCHEME_KEY)
    tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(_items(own, "tokens", str))]
    vocabulary = Vocabulary(tokens, _kinds(own, tokens, has_exact_tokenizer(metadata)), splitting)
    if is_bpe := model != "llama":
        vocabulary.merges, vocabulary.merges_by_rank = _merges(own), model == "gemma4"
    else:
        vocabulary.scores = _scores(own, vocabulary)
        # As in a folder, the flag of the tokenizer's config overrules the scheme of its definition.
        vocabulary.adds_space = own.flag("add_space_prefix", scheme != "never")
        vocabulary.prepend_scheme = "first" if scheme == "never" else scheme
    composes = splitting is not None and SPLITTINGS[splitting].composes
    vocabulary.normalization = _normalization(own, composes)
    if metadata.get(LSTRIP_KEY):
        vocabulary.lstrip_tokens = set(_items(metadata, LSTRIP_KEY, int))
    if metadata.get(RSTRIP_KEY):
        vocabulary.rstrip_tokens = set(_items(metadata, RSTRIP_KEY, int))
    elif not is_bpe and _is_phi3(metadata, tokens):
        vocabulary.rstrip_tokens = {i for i, t in enumerate(tokens) if t not in PHI3_KEEPS_SPACE}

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
    with _advising():
        # XLM-RoBERTa's tokenizer drops extra whitespace, whatever the key says.
        _check_keys(own, SCHEME_KEY, "precompiled_charsmap", "remove_extra_whitespaces")
        if model == "t5":
            own.choice("add_space_prefix", [True], True)
            own.choice(SCHEME_KEY, ["always", "first"], "always")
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
        Normalization(nfc=own.flag("normalizer.nfc", False)).apply_to(backend)
    else:
        scored = list(zip(tokens, _items(own, "scores", Real, len(tokens)), strict=True))
        character_map = bytes(each & 255 for each in own.get("precompiled_charsmap", ()))
        backend = unigram(scored, unknown, first, last, character_map)
        _normalization(own).apply_to(backend)
    backend.add_special_tokens([t for t, k in zip(tokens, kinds, strict=True) if k == Kind.CONTROL])
    return backend, {"unk_token": unknown[0], "cls_token": first[0], "sep_token": last[0]}


def _is_phi3(metadata: ModelConfig, tokens: list[str]) -> bool:
    """Tells whether this is Phi-3's tokenizer, whose special tokens swallow the space after them.

    No key says so. Earlier releases of Forerun chose a file's name to say it; other names vary.
    """
    if has_exact_tokenizer(metadata):
        return bool(PHI3_NAME.search(str(metadata.get("general.name"))))
    return PHI3_TOKENS.issubset(tokens)


def _kinds(own: ModelConfig, tokens: list[str], is_exact: bool) -> list[int]:
    """Returns the tokens' types. Converters often mistype the markers that llama.cpp knows."""
    is_stored = bool(own.get("token_type"))
    usual: list[int] = [Kind.NORMAL] * len(tokens)
    kinds = _items(own, "token_type", int, len(tokens)) if is_stored else usual
    markers = ENDING_TOKENS if is_exact else ENDING_TOKENS | OTHER_ENDING_TOKENS | INFILL_TOKENS
    for text in markers.intersection(tokens):
        kinds[tokens.index(text)] = Kind.CONTROL
    return kinds


def _merges(own: ModelConfig) -> list[tuple[str, str]]:
    halves = (merge.partition(" ") for merge in _items(own, "merges", str))
    return [(left, right) for left, _, right in halves]


def _scores(own: ModelConfig, vocabulary: Vocabulary) -> list[float]:
    """Returns SentencePiece's scores, which a converter that had only tokenizer.json makes up.

    llama.cpp's are then flat, and Ollama's are the ids. The file's merges give the order instead,
    or else the ids do, since pieces are numbered from the best score down.
    """
    tokens, kinds = vocabulary.tokens, vocabulary.kinds
    if own.get("scores"):
        scores = _items(own, "scores", Real, len(tokens))
        normal = [score for score, kind in zip(scores, kinds, strict=True) if kind == Kind.NORMAL]
        is_flat = len(set(normal)) <= max(1, len(normal) // 100)  # True scores nearly all differ.
        if not is_flat and scores[: len(normal)] != list(range(len(normal))):
            return scores
    return scores_by_rank(tokens, map("".join, _merges(own)) if own.get("merges") else tokens)


def _pair_template(text: str) -> str:
    """Returns the chat template that stands for a reranker's text, which has two blanks."""
    blanks = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
    pieces = re.split(r"(\{query\}|\{document\})", text)
    terms = (blanks.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)
    return "".join(f"{{{{ {term} }}}}" for term in terms)


def read_templates(metadata: ModelConfig) -> dict[str, str]:
    is_reranker = metadata.get(f"{metadata.get('general.architecture')}.pooling_type") == RANKING
    if is_reranker and metadata.get(f"{TEMPLATE_KEY}.rerank"):
        return {"default": _pair_template(metadata.text(f"{TEMPLATE_KEY}.rerank"))}
    return {
        key.removeprefix(TEMPLATE_KEY).removeprefix(".") or "default": metadata.text(key)
        for key in metadata.values
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
    }
