"""Builds the tokenizer of an older checkpoint, which has only SentencePiece's tokenizer.model."""

from pathlib import Path

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from forerun.errors import ModelError
from forerun.files import refuse_lfs_pointer
from forerun.model_config import ModelConfig
from forerun.text.tokenizer_config import TokenizerConfig
from forerun.text.vocabulary import SPACE, Kind, Vocabulary, sentencepiece_decoder

MODEL_FILE = "tokenizer.model"


def read_model(path: Path) -> tuple[Vocabulary, dict[str, str]]:
    """Returns the model's vocabulary, and its special tokens by role."""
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


def backend_of(vocabulary: Vocabulary, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """Builds the tokenizer. An added token that is listed with a piece's id renames that piece."""
    for index, token in config.listed.items():
        if 0 <= index < len(vocabulary.tokens):
            vocabulary.tokens[index] = token.content
    backend = vocabulary.backend()
    mark_spaces(backend, config.settings, vocabulary.adds_space)
    return backend


def mark_spaces(backend: tokenizers.Tokenizer, settings: ModelConfig, adds_space: bool) -> None:
    """Has `backend` begin a text with a space if the config, or else `adds_space`, says so."""
    adds_space = settings.flag("add_prefix_space", adds_space)
    # Only the older behaviour puts a space after each special token too.
    scheme = "always" if settings.flag("legacy", False) else "first"
    backend.normalizer = normalizers.Sequence([])
    prepends = scheme if adds_space else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepends, split=False)
    backend.decoder = sentencepiece_decoder(adds_space)
