"""Checks the files that lie beside a folder's vocabulary, against transformers."""

import json

import pytest
import tiny
import transformers

from forerun.text.loading import load_tokenizer

TEXTS = [
    "the otter's 1234 weirs\n\n cafe\u0301",
    " <s> a <|turn|> b<|turn|></s>",
    "x <tool> y<tool>z <|endoftext|>",
]
TURN, TOOL = {"content": "<|turn|>", "special": True}, {"content": "<tool>", "special": False}
STRIPS = {"lstrip": True, "rstrip": True}
ADDITIONS = {
    "decoder": {"tokenizer_config": {"added_tokens_decoder": {334: TOOL, 333: TURN}}},
    "flags": {
        "tokenizer_config": {
            "added_tokens_decoder": {333: TURN | STRIPS, 334: TOOL | {"single_word": True}}
        }
    },
    "added_tokens": {
        "added_tokens": {"<tool>": 334, "<|turn|>": 333},
        "tokenizer_config": {"eos_token": "<|turn|>"},
    },
    "the map wins": {"special_tokens_map": {"eos_token": TURN}},
    "the config wins": {
        "tokenizer_config": {"added_tokens_decoder": {333: TOOL}},
        "special_tokens_map": {"eos_token": "<|turn|>"},
        "added_tokens": {"<|turn|>": 334},
    },
    "only named": {
        "tokenizer_config": {"additional_special_tokens": ["<tool>"], "pad_token": "<|turn|>"}
    },
    "extra list": {"tokenizer_config": {"extra_special_tokens": ["<tool>", "<|turn|>"]}},
    "extra roles": {"tokenizer_config": {"extra_special_tokens": {"turn_token": "<|turn|>"}}},
    "a space": {"tokenizer_config": {"add_prefix_space": True}},
    "both ends": {"tokenizer_config": {"add_bos_token": True, "add_eos_token": True}},
}


def write(folder, class_name, files):
    """Writes tokenizer.json for the generic class, or else vocab.json and merges.txt."""
    backend = tiny.byte_tokenizer()
    if class_name == "PreTrainedTokenizerFast":
        backend.save(str(folder / "tokenizer.json"))
    else:
        backend.model.save(str(folder))
    config = {"tokenizer_class": class_name, "bos_token": "<s>"}
    config |= dict.fromkeys(("eos_token", "unk_token", "pad_token"), "</s>")
    files = files | {"tokenizer_config": config | files.get("tokenizer_config", {})}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def assert_agreement(folder):
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        tokens = theirs.encode(text)
        assert ours.encode(text) == tokens
        assert ours.decode(tokens, True) == theirs.decode(tokens, skip_special_tokens=True)
    assert ours.special_tokens_map == theirs.special_tokens_map


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("addition", ADDITIONS)
def test_the_files_agree_with_transformers(tmp_path, name, addition):
    assert_agreement(write(tmp_path, name, ADDITIONS[addition]))


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"added_tokens_decoder": {0: TURN | STRIPS | {"content": "<s>"}}}},
        {"special_tokens_map": {"eos_token": TURN | STRIPS}},
    ],
)
def test_a_token_with_a_role_keeps_its_flags(tmp_path, files):
    assert_agreement(write(tmp_path, "PreTrainedTokenizerFast", files))


def test_the_model_type_implies_the_class_and_its_tokens(tmp_path):
    files = {"config": {"model_type": "qwen2"}, "added_tokens": {"<|endoftext|>": 333}}
    (write(tmp_path, None, files) / "tokenizer_config.json").unlink()
    assert_agreement(tmp_path)


def test_an_id_that_cannot_be_had(tmp_path_factory, caplog):
    files, message = {"added_tokens": {"<tool>": 340}}, "listed with the id 340, but gets 333"
    assert_agreement(write(tmp_path_factory.mktemp("new"), "PreTrainedTokenizerFast", files))
    assert message in caplog.text
    with pytest.raises(ValueError, match=message):
        load_tokenizer(write(tmp_path_factory.mktemp("old"), "GPT2Tokenizer", files))


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("MartianTokenizer", {}, "needs a tokenizer_class of .* got 'MartianTokenizer'"),
        ("GPT2Tokenizer", {"vocab": {"a": 0}}, "is damaged: .*out of vocabulary"),
        ("GPT2Tokenizer", {"tokenizer_config": {"eos_token": {"id": 1}}}, "no text as its content"),
    ],
)
def test_files_that_cannot_be_used(tmp_path, name, files, message):
    with pytest.raises(ValueError, match=message):
        load_tokenizer(write(tmp_path, name, files))
