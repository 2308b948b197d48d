"""Builds the tokenizer of a checkpoint that has only byte-level BPE's vocab.json and merges.txt."""

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from forerun.errors import ModelError
from forerun.files import read_json_object, read_text
from forerun.text.splitting import SPLITTINGS
from forerun.text.tokenizer_config import TokenizerConfig

VOCABULARY_FILE, MERGES_FILE = "vocab.json", "merges.txt"
# The two files do not say how text is cut into words, so the tokenizer's class has to.
CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")


def backend_of(config: TokenizerConfig) -> tokenizers.Tokenizer:
    """Returns the tokenizer that transformers' class builds, before any token is added."""
    if config.class_name not in CLASSES:
        raise ModelError(
            f"{config.folder}: {VOCABULARY_FILE} needs a tokenizer_class of "
            f"{' or '.join(CLASSES)}, got {config.class_name or None!r:.80}; "
            "name a folder that has tokenizer.json as tokenizer"
        )
    lines = read_text(config.folder / MERGES_FILE).splitlines()
    halves = (line.partition(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, _, right in halves]
    vocabulary = read_json_object(config.folder / VOCABULARY_FILE)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    adds_space = config.settings.flag("add_prefix_space", False)
    if config.class_name == "Qwen2Tokenizer":
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = SPLITTINGS["qwen2"].pre_tokenizer(adds_space)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    backend.decoder = decoders.ByteLevel()
    return backend
