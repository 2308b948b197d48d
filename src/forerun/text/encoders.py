"""Builds the tokenizers of BERT and XLM-RoBERTa from their lists of tokens."""

from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from forerun.text.vocabulary import SPACE

WORD_PIECES_FILE = "vocab.txt"
Marker = tuple[str, int]  # a special token's text and id


def word_pieces(
    tokens: Sequence[str],
    unknown: Marker,
    first: Marker,
    separator: Marker,
    lowercase: bool,
    strip_accents: bool,
) -> tokenizers.Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown[0]))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(separator, first)
    backend.decoder = decoders.WordPiece()
    return backend


def unigram(
    scored: list[tuple[str, float]],
    unknown: Marker,
    first: Marker,
    separator: Marker,
    character_map: bytes,
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.Unigram(scored, unknown[1], False))
    if character_map:
        backend.normalizer = normalizers.Precompiled(character_map)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.post_processor = processors.RobertaProcessing(separator, first)
    backend.decoder = decoders.Metaspace(SPACE)
    return backend
