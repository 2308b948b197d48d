"""Translates a tokenizer into GGUF's metadata."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from forerun.checkpoints.gguf.generation import ALL_ENDINGS_KEY
from forerun.checkpoints.gguf.naming import ENDING_KEYS, ending_texts
from forerun.checkpoints.gguf.origin import EXACT_TOKENIZER_KEY, has_exact_tokenizer
from forerun.errors import ModelError, logger
from forerun.export.metadata import architecture_of
from forerun.model_config import ModelConfig
from forerun.models import GGUF_ARCHITECTURES
from forerun.runner.model import Model
from forerun.text import from_gguf
from forerun.text.from_sentencepiece import MODEL_FILE, read_model
from forerun.text.splitting import SPLITTINGS
from forerun.text.tokenizer import Tokenizer
from forerun.text.vocabulary import SPACE, Kind, Normalization, Vocabulary, scores_by_rank

# A file names its way of cutting text, so the name is found by trying each on this.
PROBE = (
    "They'll say I'M o'Neil's camelCase HTTPServer: 7 42 1234567 3.14159 (x+y)=z?!\n\n  two"
    "\t\tthree   \n \r\nend.\n/a/b café Ünïcode Привет 日本語 नमस्ते ٣٤٥٦ 🙂🙂 $_x  9  "
    "cafe\u0301 \ufb01n"
)


def tokenizer_metadata(tokenizer: Tokenizer, source: Path, model: Model) -> dict[str, Any]:
    """Describes a tokenizer that came from `source`, padded or cut to the model's vocabulary."""
    if source.is_file():
        stored = from_gguf.read_metadata(source)
        own, is_exact = _copied(stored, model.vocabulary), has_exact_tokenizer(stored)
    else:
        own, is_exact = _translated(tokenizer, source, model), True
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    added = tokenizer.backend.get_added_tokens_decoder().items()
    for key, side in (from_gguf.LSTRIP_KEY, "lstrip"), (from_gguf.RSTRIP_KEY, "rstrip"):
        if stripping := [index for index, token in added if getattr(token, side)]:
            metadata[key] = stripping
    name = _name(Path(model.name).resolve().name, tokenizer, own["tokens"])
    return {"general.name": name, EXACT_TOKENIZER_KEY: is_exact} | metadata | _templates(tokenizer)


def _name(name: str, tokenizer: Tokenizer, tokens: list[str]) -> str:
    """Returns the model's name for the file, with Phi-3 in it only if the tokenizer needs that.

    llama.cpp drops the whitespace after special tokens if, and only if, a model has Phi-3's name.
    It then also looks for some of its tokens, and fails if one is missing.
    """
    added = tokenizer.backend.get_added_tokens_decoder().values()
    has_tokens = all(token in tokens for token in ("<s>", "</s>", "<unk>", "<|endoftext|>"))
    if has_tokens and any(token.rstrip for token in added):
        return name if from_gguf.PHI3_NAME.search(name) else f"{name} (Phi-3 tokenizer)"
    return from_gguf.PHI3_NAME.sub("Phi 3", name)


def _copied(metadata: ModelConfig, size: int) -> dict[str, Any]:
    stored, prefix = metadata.values, "tokenizer.ggml."
    own = {
        key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)
    }
    spare = range(len(own["tokens"]), size)
    padding: dict[str, list[Any]] = {
        "tokens": [f"[PAD{index}]" for index in spare],
        "token_type": [int(Kind.UNUSED)] * len(spare),
        "scores": [type(score)() for score in own.get("scores", [])[:1]]
        * len(spare),  # or integers
    }
    kept = min(size, len(own["tokens"]))
    return own | {key: own[key][:kept] + more for key, more in padding.items() if key in own}


def _translated(tokenizer: Tokenizer, source: Path, model: Model) -> dict[str, Any]:
    size = model.vocabulary
    by_rank = GGUF_ARCHITECTURES[architecture_of(model)].merges_by_rank
    vocabulary = _vocabulary_of(tokenizer.backend, source, size, by_rank)
    own: dict[str, Any] = {
        "model": "gpt2" if vocabulary.splitting else "gemma4" if by_rank else "llama",
        "pre": vocabulary.splitting or "default",
        "tokens": vocabulary.tokens,
        "token_type": [int(kind) for kind in vocabulary.kinds],
        "add_space_prefix": vocabulary.adds_space,
        **{f"normalizer.{key}": each for key, each in vocabulary.normalization._asdict().items()},
    }
    if vocabulary.prepend_scheme:
        own[from_gguf.SCHEME_KEY] = vocabulary.prepend_scheme
    if vocabulary.splitting or by_rank:
        own["merges"] = [" ".join(pair) for pair in vocabulary.merges]
    else:
        own["scores"] = [float(score) for score in vocabulary.scores]
    for role, key in from_gguf.ROLE_KEYS.items():
        token = tokenizer.convert_tokens_to_ids(tokenizer.special_tokens_map.get(role, ""))
        if token is not None and token < size:
            own[key] = token
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    own["add_bos_token"], own["add_eos_token"] = framed[0] != bare[0], framed[-1] != bare[-1]
    if own["add_bos_token"]:
        own["bos_token_id"] = framed[0]

    endings = model.eos_tokens(tokenizer.eos_token_id)
    # After the EOS, the keys go first to tokens that a reader would not know by their text.
    known = ending_texts(vocabulary.tokens)
    endings[1:] = sorted(endings[1:], key=lambda token: vocabulary.tokens[token] in known)
    if lost := [t for t in endings[len(ENDING_KEYS) :] if vocabulary.tokens[t] not in known]:
        logger.warning(
            "GGUF has keys for %d ending tokens, so llama.cpp will not stop at the ids %s",
            len(ENDING_KEYS),
            lost,
        )
        own[ALL_ENDINGS_KEY] = endings
    return own | dict(zip(ENDING_KEYS, endings, strict=False))


def _templates(tokenizer: Tokenizer) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for name, template in tokenizer.templates.items():
        metadata[
            from_gguf.TEMPLATE_KEY if name == "default" else f"{from_gguf.TEMPLATE_KEY}.{name}"
        ] = template
    if named := [name for name in tokenizer.templates if name != "default"]:
        metadata["tokenizer.chat_templates"] = named
    return metadata


def _vocabulary_of(
    backend: tokenizers.Tokenizer, source: Path, size: int, by_rank: bool
) -> Vocabulary:
    definition = json.loads(backend.to_str())
    model, steps = definition["model"], _steps(definition["normalizer"], "normalizers")
    if model["type"] != "BPE":
        raise ModelError(f"{source}: a {model['type']} tokenizer cannot be written to GGUF")
    texts = {index: token for token, index in backend.get_vocab().items()}
    vocabulary = Vocabulary(
        [texts.get(index, f"[PAD{index}]") for index in range(size)],
        [Kind.NORMAL if index in texts else Kind.UNUSED for index in range(size)],
        merges=[(left, right) for left, right in model["merges"]],
        merges_by_rank=by_rank,
        normalization=Normalization("NFC" in steps, "StripAccents" in steps, "Lowercase" in steps),
    )
    for index, token in backend.get_added_tokens_decoder().items():
        if index < size:
            vocabulary.kinds[index] = Kind.CONTROL if token.special else Kind.USER_DEFINED
    if model["byte_fallback"]:
        _describe_pieces(vocabulary, model["unk_token"], source)
        vocabulary.adds_space = backend.encode("a", add_special_tokens=False).tokens[0][0] == SPACE
        metaspace = _steps(definition["pre_tokenizer"], "pretokenizers").get("Metaspace")
        if metaspace and metaspace["prepend_scheme"] != "never":
            vocabulary.prepend_scheme = metaspace["prepend_scheme"]
    else:
        vocabulary.splitting = _splitting_of(backend, model["ignore_merges"])
    expected = backend.encode(PROBE, add_special_tokens=False).ids
    is_named = vocabulary.splitting or model["byte_fallback"]
    if not is_named or vocabulary.backend().encode(PROBE).ids != expected:
        raise ModelError(f"{source}: no tokenizer that GGUF can name cuts text as this one does")
    return vocabulary


def _steps(stage: dict[str, Any] | None, key: str) -> dict[str, dict[str, Any]]:
    """Returns the steps of a normalizer or pre-tokenizer by type. A sequence has them at `key`."""
    if stage is None:
        return {}
    if stage["type"] != "Sequence":
        return {stage["type"]: stage}
    return {kind: step for each in stage[key] for kind, step in _steps(each, key).items()}


def _splitting_of(backend: tokenizers.Tokenizer, prefers_whole_words: bool) -> str | None:
    expected = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(PROBE)
    names = [
        name
        for name, splitting in SPLITTINGS.items()
        if splitting.pre_tokenizer().pre_tokenize_str(PROBE) == expected
    ]
    names.sort(key=lambda name: SPLITTINGS[name].prefers_whole_words != prefers_whole_words)
    return names[0] if names else None


def _describe_pieces(vocabulary: Vocabulary, unknown: str | None, source: Path) -> None:
    """Fills in the scores and kinds of SentencePiece's tokens. The scores are its own where the
    folder has them, and else follow the merges.
    """
    if (source / MODEL_FILE).is_file():
        pieces, _ = read_model(source / MODEL_FILE)
        scores = dict(zip(pieces.tokens, pieces.scores, strict=True))
        vocabulary.scores = [scores.get(token, 0.0) for token in vocabulary.tokens]
    else:
        vocabulary.scores = scores_by_rank(vocabulary.tokens, map("".join, vocabulary.merges))
    bytes_ = {f"<0x{byte:02X}>" for byte in range(256)}
    for index, token in enumerate(vocabulary.tokens):
        if token in bytes_ or token == unknown:
            vocabulary.kinds[index] = Kind.UNKNOWN if token == unknown else Kind.BYTE
        elif vocabulary.kinds[index] == Kind.USER_DEFINED:
            vocabulary.tokens[index] = token.replace(SPACE, " ")
