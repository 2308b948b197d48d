"""Nomic's tokenizers from GGUF, on their real vocabularies, which are other BERTs' too."""

import pytest
import tiny
import transformers
from encoders import TEXTS

from forerun.text.from_gguf import read_metadata
from forerun.text.loading import load_tokenizer

HARD = ["", "Größe  😀\n", "नमस्ते दुनिया", "e\u0301 don't 12345", "ﬁn ①\u3000\t東京 "]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("file", "architecture", "original"),
    [
        ("bert-bge", "nomic-bert", "all-MiniLM-L6-v2"),
        ("nomic-bert-moe", "nomic-bert-moe", "paraphrase-multilingual-MiniLM-L12-v2"),
    ],
)
def test_a_file_encodes_as_the_original_tokenizer(file, architecture, original):
    path = tiny.public_data(f"vocab/ggml-vocab-{file}.gguf")
    try:
        real = transformers.AutoTokenizer.from_pretrained(f"sentence-transformers/{original}")
    except OSError as error:
        pytest.skip(str(error))
    metadata = read_metadata(path).changed(**{"general.architecture": architecture})
    ours, texts = load_tokenizer(path, metadata=metadata), [*TEXTS, *HARD]
    assert [ours.encode(text) for text in texts] == real(texts).input_ids
