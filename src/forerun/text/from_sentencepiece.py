"""The tokenizer of an older checkpoint, which has only SentencePiece's tokenizer.model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from forerun.errors import ModelError
from forerun.files import read_json_object, refuse_lfs_pointer
from forerun.settings import Settings
from forerun.text.vocabulary import SPACE, Kind, Vocabulary

MODEL_FILE = "tokenizer.model"


def read_model(path: Path) -> tuple[Vocabulary, dict[str, str]]:
    """With the special tokens, by role."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as schema

    data, model = path.read_bytes(), schema.ModelProto()
    refuse_lfs_pointer(path, data)
    try:
        model.ParseFromString(data)
    except DecodeError:
        model.Clear()
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if not model.pieces or not all(isinstance(each.piece, str) for each in model.pieces):
        raise ModelError(f"{path} is damaged, or not a SentencePiece model")
    unsupported = {
        "a model type other than BPE": trainer.model_type != trainer.BPE,
        f"the normalizer {normalizer.name}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
    }
    if problem := next((name for name, is_set in unsupported.items() if is_set), None):
        raise ModelError(f"{path} asks for {problem}, which is not supported")
    # User-defined pieces are found in the text before its spaces are marked.
    tokens = [
        each.piece.replace(SPACE, " ") if each.type == Kind.USER_DEFINED else each.piece
        for each in model.pieces
    ]
    kinds, scores = ([getattr(each, key) for each in model.pieces] for key in ("type", "score"))
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    return (
        Vocabulary(tokens, kinds, scores=scores, adds_space=normalizer.add_dummy_prefix),
        {role: tokens[token] for role, token in ids.items() if 0 <= token < len(tokens)},
    )


def backend_of(
    vocabulary: Vocabulary, folder: Path, config: Settings, special_tokens: Mapping[str, str]
) -> tokenizers.Tokenizer:
    """With the folder's added tokens and settings, as transformers applies them."""
    for role, default, ends in (
        ("bos", True, vocabulary.prefix),
        ("eos", False, vocabulary.suffix),
    ):
        token = special_tokens.get(f"{role}_token")
        if config.flag(f"add_{role}_token", default) and token in vocabulary.tokens:
            ends.append(vocabulary.tokens.index(token))
    vocabulary.adds_space = config.flag("add_prefix_space", vocabulary.adds_space)
    added = _added_tokens(folder, config)
    for index, options in sorted(added.items()):
        if index > len(vocabulary.tokens):
            raise ModelError(f"{folder}: the added tokens have no id {len(vocabulary.tokens)}")
        if index == len(vocabulary.tokens):
            vocabulary.tokens.append(options["content"])
            vocabulary.kinds.append(Kind.UNUSED)
            vocabulary.scores = [*vocabulary.scores, 0.0]
        vocabulary.tokens[index] = options["content"]

    backend = vocabulary.backend()
    backend.add_tokens([AddedToken(**options) for options in added.values()])
    # Only the older behaviour puts a space after each special token too.
    scheme = "always" if config.flag("legacy", False) else "first"
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        SPACE, scheme if vocabulary.adds_space else "never", split=False
    )
    return backend


def _added_tokens(folder: Path, config: Settings) -> dict[int, dict[str, Any]]:
    older = read_json_object(folder / "added_tokens.json", optional=True)
    added = {index: {"content": text, "normalized": False} for text, index in older.items()}
    for index, options in config.section("added_tokens_decoder").values.items():
        added[int(index)] = {key: value for key, value in options.items() if key != "__type"}
    return added
