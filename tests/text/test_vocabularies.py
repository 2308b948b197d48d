"""Tokenizers from GGUF metadata and from tokenizer.model."""

import io
import json
import random

import pytest
import sentencepiece
import tiny
import transformers

from forerun import LLM
from forerun.cli.main import main
from forerun.text.from_gguf import read_metadata
from forerun.text.loading import load_tokenizer

TEXTS = ["the otter", "a  weir\n\n and 12 mills ", "héron 🙂", "<s>the</s> water", "x<extra> y"]


@pytest.mark.parametrize(
    "name", ["deepseek-llm", "gemma-4", "gpt-2", "llama-spm", "phi-3", "qwen35", "starcoder"]
)
def test_the_cases_of_llama_cpp(name):
    path = tiny.public_data(f"vocab/ggml-vocab-{name}.gguf")
    separator, cases = (
        "\n__ggml_vocab_test__\n",
        path.with_suffix(".gguf.inp").read_bytes().decode(),
    )
    texts = cases.removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().split("\n")[:-1]
    # llama.cpp never applies NFC, and one of its cases is a decomposed letter.
    metadata = read_metadata(path).changed(**{"tokenizer.ggml.normalizer.nfc": False})
    tokenizer = load_tokenizer(path, metadata=metadata)
    tokenizer.backend.encode_special_tokens = True
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert tokens == list(map(int, line.split()))
        assert tokenizer.decode(tokens) == text


def trained(**options):
    model = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.CORPUS),
        model_writer=model,
        minloglevel=2,
        **settings | {"vocab_size": 332, "remove_extra_whitespaces": False} | options,
    )
    return model.getvalue()


@pytest.fixture
def older(llama, tmp_path):
    folder = tiny.copy_checkpoint(llama, tmp_path / "older")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(trained())
    return folder


def configure(folder, **settings):
    added = {"332": {"content": "<extra>", "special": False, "normalized": False}}
    usual = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "added_tokens_decoder": added,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"legacy": True},
        {"legacy": False},
        {"add_eos_token": True},
        {"add_prefix_space": False},
        {"add_eos_token": True, "eos_token": "<extra>"},
    ],
)
def test_tokenizer_model_agrees_with_transformers(older, settings):
    tiny.needs_new_transformers()
    configure(older, **settings)
    ours, theirs = LLM(older).get_tokenizer(), transformers.AutoTokenizer.from_pretrained(older)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(theirs.encode(text), True) == theirs.decode(theirs.encode(text), True)


@pytest.mark.parametrize("adds_space", [False, True])
def test_add_prefix_space_overrides_the_definition_of_a_llama_tokenizer(older, adds_space):
    tiny.needs_new_transformers()
    configure(older, add_prefix_space=not adds_space)
    load_tokenizer(older).backend.save(str(older / "tokenizer.json"))
    configure(older, add_prefix_space=adds_space)
    ours, theirs = load_tokenizer(older), transformers.AutoTokenizer.from_pretrained(older)
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids
    assert ours.special_tokens_map == theirs.special_tokens_map


def test_tokenizer_model_and_its_gguf_agree_with_sentencepiece(older, tmp_path):
    (older / "tokenizer_config.json").unlink()
    assert main(["quantize", str(older), "-q", "q8_0", "-o", str(tmp_path / "m.gguf")]) == 0
    theirs, rng = sentencepiece.SentencePieceProcessor(model_proto=trained()), random.Random(0)
    pieces = [*" ".join(tiny.CORPUS).split(), *"   \n7é語"]
    for ours in (load_tokenizer(older), load_tokenizer(tmp_path / "m.gguf")):
        for _ in range(200):
            text = "a" + "".join(rng.choices(pieces, k=rng.randrange(12)))
            assert ours.encode(text) == theirs.encode(text, add_bos=True)


@pytest.mark.parametrize(
    "settings", [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}]
)
def test_a_gguf_file_adds_spaces_where_its_folder_does(older, tmp_path, settings):
    tiny.needs_new_transformers()
    configure(older, **settings)
    assert main(["quantize", str(older), "-q", "q8_0", "-o", str(tmp_path / "m.gguf")]) == 0
    ours = load_tokenizer(tmp_path / "m.gguf")
    texts = [*TEXTS, " the weir"]
    expected = transformers.AutoTokenizer.from_pretrained(older)(texts).input_ids
    assert [ours.encode(text) for text in texts] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: trained()[:-30], "damaged, or not a SentencePiece model"),
        (lambda: b"IQ== 0\nIg== 1\n", "damaged, or not a SentencePiece model"),
        (lambda: trained(model_type="char", vocab_size=280), "other than BPE"),
        (lambda: trained(normalization_rule_name="nfkc"), "the normalizer nfkc"),
    ],
)
def test_a_tokenizer_model_that_cannot_be_used(older, content, message):
    (older / "tokenizer.model").write_bytes(content())
    with pytest.raises(ValueError, match=message):
        LLM(older)
