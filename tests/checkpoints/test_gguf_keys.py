"""Each key of a GGUF file is read, known to be harmless, or refused; and an export loses none."""

import json

import gguf
import ggufs
import numpy as np
import pytest
import tiny
import tokenizers
import transformers
from tokenizers import normalizers

from forerun import LLM
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.cli.main import main
from forerun.errors import ModelError
from forerun.llm import engine_of
from forerun.text.loading import load_tokenizer

TEXTS = ["The Otter", "cafe\u0301 \u1112\u1161\u11ab H\xc9RON", "a </s>  the <s> weir"]


@pytest.fixture(scope="module")
def plain(llama, tmp_path_factory):
    return ggufs.convert(llama, tmp_path_factory.mktemp("gguf") / "plain.gguf")


@pytest.fixture
def with_keys(plain, tmp_path):
    def write(added, more_tensors=()):
        keys, tensors = ggufs.contents(plain)
        return ggufs.write(tmp_path / "m.gguf", keys | added, tensors | dict(more_tensors))

    return write


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.block_size", 1024),
        ("prism.hadamard.weight_names", ["blk.0.attn_q.weight"]),
        ("newcomer.rotation", 0.5),
        ("llama.attention.scale", 0.5),
        ("llama.attention.rope_pattern", [True, False]),
        ("llama.hidden_activation", "gelu"),
        ("llama.logit_scale", 2.0),
        ("llama.expert_gating_func", 2),
        ("llama.expert_weights_norm", False),
        ("llama.rope.scaling.yarn_ext_factor", 0.0),
        ("llama.rope.dimension_sections", [4, 3, 3, 0]),
        ("llama.rope.freq_base_swa", 100.0),
        ("general.sampling.mirostat", 2),
        ("tokenizer.ggml.normalizer.nfkc", True),
        ("tokenizer.ggml.metaspace.prepend_scheme", "first"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_by_name(with_keys, key, value):
    with pytest.raises(ModelError, match=f"m.gguf: {key}=.* is not supported"):
        LLM(with_keys({key: value}))


def test_notes_and_keys_that_ask_for_nothing_change_nothing(plain, with_keys):
    notes = {
        "general.base_model.count": 1,
        "general.tags": ["unsloth"],
        "general.sampling.penalty_last_n": 64,
        "general.sampling.mirostat": 0,
        "quantize.imatrix.chunks_count": 125,
        "mradermacher.quantize_version": "2",
        "split.no": 0,
        "llama.vocab_size": 333,
        "llama.tensor_data_layout": "Meta AI original pth",
        "llama.expert_count": 0,
        "llama.expert_group_count": 1,
        "llama.logit_scale": 1.0,
        "llama.attention.max_alibi_bias": 0.0,
        "llama.attention.rope_pattern": [True, True],
        "llama.rope.scaling.finetuned": True,
        "tokenizer.huggingface.json": "{}",
        "tokenizer.ggml.mask_token_id": 4,
        "tokenizer.ggml.clean_spaces": True,
        "tokenizer.ggml.add_sep_token": True,
    }
    found, expected = (LLM(f).generate(TEXTS, tiny.greedy(4)) for f in (with_keys(notes), plain))
    assert tiny.answers(found) == tiny.answers(expected)


def test_another_tokenizer_makes_the_files_own_keys_irrelevant(llama, with_keys):
    llm = LLM(with_keys({"tokenizer.ggml.normalizer.nfkc": True}), tokenizer=llama)
    assert llm.get_tokenizer().encode(TEXTS[0]) == load_tokenizer(llama).encode(TEXTS[0])


def test_a_reranker_that_is_built_on_a_decoder_is_refused(with_keys):
    head = {"cls.output.weight": np.ones((2, 72), np.float32)}
    keys = {"llama.pooling_type": 4, "llama.classifier.output_labels": ["yes", "no"]}
    with pytest.raises(ModelError, match=r"it is a reranker .* only those that are built on BERT"):
        LLM(with_keys(keys, head))


@pytest.mark.parametrize(("number", "name"), [(15, "Q8_K"), (4, "MXFP4 in Ollama")])
def test_a_type_that_cannot_be_decoded_is_refused_before_loading(tmp_path, caplog, number, name):
    folder = tiny.make_checkpoint(tmp_path, **tiny.ROUND_SIZES)

    def edit(writer):
        writer.tensors[0]["blk.0.ffn_up.weight"].dtype = number

    with pytest.raises(ModelError, match=f"ffn_up.weight has the unsupported type {name}"):
        LLM(ggufs.convert(folder, tmp_path / "m.gguf", edit=edit))
    assert "q8_0" not in caplog.text


def test_suppressed_tokens_are_not_generated(plain, with_keys):
    def answer(path):
        return list(LLM(path).generate(TEXTS[0], tiny.greedy(4))[0].outputs[0].token_ids)

    usual = answer(plain)
    assert not {*answer(with_keys({"tokenizer.ggml.suppress_tokens": usual}))} & {*usual}


def quantized(source, path):
    assert main(["quantize", str(source), "-q", "q8_0", "-o", str(path)]) == 0
    return path


def test_an_export_keeps_the_generation_config(llama, tmp_path):
    folder = tiny.copy_checkpoint(llama, tmp_path / "folder")
    settings = {"temperature": 0.7, "suppress_tokens": [5, 9], "presence_penalty": 1.5}
    endings = {"eos_token_id": [1, 20, 21, 22, 23]}
    (folder / "generation_config.json").write_text(json.dumps(settings | endings))
    first = quantized(folder, tmp_path / "first")
    stored = gguf.GGUFReader(first).fields["tokenizer.ggml.suppress_tokens"]
    assert (stored.types[1], stored.contents()) == (gguf.GGUFValueType.INT32, [5, 9])
    for path in first, quantized(first, tmp_path / "second"):
        assert GgufCheckpoint(path).generation_config == settings
        assert set(engine_of(LLM(path)).inputs.eos_tokens) == {*endings["eos_token_id"]}


def with_normalizer(source, folder, normalizer):
    backend = tiny.byte_tokenizer()
    backend.normalizer = normalizer
    backend.add_special_tokens([tokenizers.AddedToken("</s>", lstrip=True, rstrip=True)])
    backend.save(str(tiny.copy_checkpoint(source, folder) / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    "steps", [["NFC"], ["Lowercase"], ["NFD", "Lowercase", "StripAccents"]], ids=" ".join
)
def test_an_export_tokenizes_as_its_folder(llama, tmp_path, steps):
    normalizer = normalizers.Sequence([getattr(normalizers, step)() for step in steps])
    folder = with_normalizer(llama, tmp_path / "folder", normalizer)
    ours = load_tokenizer(quantized(folder, tmp_path / "m.gguf"))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids


def test_a_normalizer_that_gguf_lacks_is_not_exported(llama, tmp_path, capsys):
    folder = with_normalizer(llama, tmp_path / "folder", normalizers.NFKC())
    assert main(["quantize", str(folder), "-q", "q8_0", "-o", str(tmp_path / "m.gguf")])
    assert "no tokenizer that GGUF can name" in capsys.readouterr().err
