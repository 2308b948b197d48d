"""Files as Ollama's converter and `--fuse-qkv` write them run as the usual files do."""

import base64
import re
from functools import cache

import gguf
import ggufs
import numpy as np
import pytest
import tiny
from tiny import logits_of, same_bits

from forerun import LLM
from forerun.cli.main import main
from forerun.errors import ModelError
from forerun.export.gguf_file import write_gguf
from forerun.export.vocabulary import tokenizer_metadata
from forerun.llm import engine_of
from forerun.runner.model import Model
from forerun.text.from_gguf import read_metadata
from forerun.text.loading import load_tokenizer

TOKENS = tiny.random_tokens(30)
PRE = "tokenizer.ggml.pre"
SPARE = np.ones((2, 3), np.float32)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """Gives a family's file. The tests of the families compare such files with transformers."""

    @cache
    def make(family):
        folder = tiny.make_checkpoint(tmp_path_factory.mktemp("usual"), **tiny.ALL_FAMILIES[family])
        model = Model.to_generate(folder)
        text = tokenizer_metadata(load_tokenizer(folder), folder, model)
        write_gguf(model, "float32", text, folder / "m.gguf", 1)
        return folder / "m.gguf"

    return make


def changed(source, path, keys=(), names=(), added=(), architecture=None):
    """A key may begin with a dot, for the architecture. `names` maps patterns of tensors' names."""
    stored, tensors = ggufs.contents(source)
    old = stored["general.architecture"]
    new = stored["general.architecture"] = architecture or old
    stored = {re.sub(rf"^{old}\.", f"{new}.", key): value for key, value in stored.items()}
    stored |= {re.sub(r"^\.", f"{new}.", key): value for key, value in dict(keys).items()}
    for pattern, theirs in dict(names).items():
        assert any(re.search(pattern, name) for name in tensors)
        tensors = {re.sub(pattern, theirs, name): tensor for name, tensor in tensors.items()}
    return ggufs.write(path, stored, tensors | dict.fromkeys(added, SPARE))


QWEN = {
    ".attention.head_count_kv": [0, 2, 0],
    ".rope.dimension_sections": [1, 1, 1],
    ".mrope_sections": [1, 1, 1],
    ".rope.mrope_section": [1, 1, 1],
    ".rope.mrope_interleaved": True,
    ".ssm.v_head_reordered": True,
    ".vision.block_count": 2,
    ".image_token_id": 7,
}
OLLAMAS = {
    "llama3": {
        "keys": {
            ".attention.head_dim": 20,
            ".rope.dimension_count": 12,
            ".source_quantization": "x",
        }
    },
    "qwen3_5": {
        "keys": QWEN,
        "names": {r"ssm_dt\.bias": "ssm_dt"},
        "added": ["mtp.layers.0.attn_q.weight", "v.blk.0.attn_q.weight"],
    },
    "qwen3_5_moe": {"keys": QWEN | {".feed_forward_length": 0, ".norm_top_k_prob": True}},
    "gemma4 moe": {
        "keys": {".expert_feed_forward_length": None, ".audio.block_count": 1},
        "names": {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"},
        "added": ["a.blk.0.ln1.weight", "mm.a.fc.weight", "model.vision_tower.std_bias"],
    },
    "gpt_oss": {
        "architecture": "gptoss",
        "keys": {".rope.scaling.type": None, ".expert_feed_forward_length": None, PRE: "default"},
        "names": {
            "attn_output": "attn_out",
            r"attn_sinks\.weight": "attn_sinks",
            "post_attention_norm": "ffn_norm",
        },
    },
    "lfm2": {
        "keys": {".feed_forward_length": 12288, PRE: "default"},
        "names": {"token_embd_norm": "output_norm"},
    },
    "nemotron_h": {"architecture": "nemotron_h_omni", "added": ["a.blk.0.ln1.weight"]},
    "nemotron_h moe": {
        "architecture": "nemotron_h_omni",
        "keys": {".moe_latent_size": None, ".expert_group_count": 1, ".vision.max_tiles": 12},
        "names": {"latent_down": "latent_in", "latent_up": "latent_out"},
        "added": ["mtp.layers.1.mixer.experts.0.up_proj.weight"],
    },
}


@pytest.mark.parametrize("family", OLLAMAS)
def test_ollamas_file_runs_as_the_usual_one(usual, tmp_path, family):
    blob = changed(usual(family), tmp_path / "sha256-0a", **OLLAMAS[family])
    assert same_bits(logits_of(LLM(blob), TOKENS), logits_of(LLM(usual(family)), TOKENS))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt_oss", OLLAMAS["gpt_oss"] | {"added": ["blk.0.ffn_gate_up_exps.bias"]}, "pull the"),
        ("qwen3_5", {"keys": QWEN | {".ssm.v_head_reordered": False}}, "v_head_reordered=False"),
        ("qwen3_5", {"keys": QWEN, "names": {"ssm_beta": "ssm_ba"}}, "ssm_beta.weight is missing"),
        ("lfm2", {"keys": {"general.parameter_count": 9, PRE: "default"}}, "pre='default'"),
    ],
)
def test_what_cannot_be_read_is_refused_as_ollamas(usual, tmp_path, family, changes, message):
    with pytest.raises(ModelError, match=message) as raised:
        LLM(changed(usual(family), tmp_path / "blob", **changes))
    assert "Ollama's" in str(raised.value)


def test_a_usual_file_is_not_taken_for_ollamas(usual):
    assert all(read_metadata(usual(each)).source == str(usual(each)) for each in OLLAMAS)


def test_ollamas_list_of_endings_counts(usual, tmp_path):
    keys = {"tokenizer.ggml.eos_token_ids": [tiny.EOS, 70, 71]}
    llm = LLM(changed(usual("llama3"), tmp_path / "blob", keys))
    assert set(engine_of(llm).inputs.eos_tokens) == {tiny.EOS, 70, 71}


def test_ollamas_phi3_without_longrope_has_two_empty_tensors(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, "phi3", hidden_size=120)
    keys, tensors = ggufs.contents(file := ggufs.convert(folder, tmp_path / "m.gguf"))
    empty = {f"rope_factors_{each}.weight": np.ones(0, np.float32) for each in ("long", "short")}
    blob = ggufs.write(tmp_path / "blob", keys, empty | tensors)
    assert same_bits(logits_of(LLM(blob), TOKENS), logits_of(LLM(file), TOKENS))


def as_ollamas_gemma3(folder, path, keys):
    usual = "rope.freq_base rope.scaling.type rope.scaling.factor attention.layer_norm_rms_epsilon"
    keys = {f".{key}": value for key, value in (dict.fromkeys(usual.split()) | keys).items()}
    return changed(ggufs.convert(folder, path), path.with_name("blob"), keys)


@pytest.mark.parametrize(
    ("context", "bases", "keys"),
    [
        (1024, (5e4, 300.0), {"rope.global.freq_base": 5e4, "rope.local.freq_base": 300.0}),
        (32768, (1e6, 1e4), {"final_logit_softcapping": 30.0}),
        (131072, (1e6, 1e4), {}),
    ],
)
def test_ollamas_gemma3_scores_as_the_original(tmp_path, context, bases, keys):
    scaling = {"rope_type": "linear", "factor": 8.0} if context == 131072 else {}
    rope = {
        "full_attention": {"rope_type": "default", "rope_theta": bases[0], **scaling},
        "sliding_attention": {"rope_type": "default", "rope_theta": bases[1]},
    }
    settings = {"rope_parameters": rope, "max_position_embeddings": context}
    folder = tiny.make_checkpoint(tmp_path, **tiny.FAMILIES["gemma3"] | settings)
    file = LLM(as_ollamas_gemma3(folder, tmp_path / "m.gguf", keys), max_model_len=128)
    tokens = tiny.random_tokens(100)
    expected = logits_of(LLM(folder, max_model_len=128), tokens)
    np.testing.assert_allclose(logits_of(file, tokens), expected, atol=5e-3)


def test_a_real_cap_is_still_refused(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.FAMILIES["gemma3"] | {"sliding_window": 1024})
    with pytest.raises(ValueError, match=r"final_logit_softcapping=30\.0 is not supported"):
        LLM(as_ollamas_gemma3(folder, tmp_path / "m.gguf", {"final_logit_softcapping": 30.0}))


def vocabulary_file(path, architecture, **text):
    keys = {f"tokenizer.ggml.{key}": value for key, value in text.items()}
    return ggufs.write(path, keys | {"general.architecture": architecture}, {})


def test_ollamas_gemma3_adds_no_space_and_has_a_template(tmp_path):
    tokens = ["<unk>", "<bos>", "<eos>", "▁", "a"]
    path = vocabulary_file(tmp_path / "blob", "gemma3", model="llama", tokens=tokens)
    tokenizer = load_tokenizer(path)
    assert tokenizer.encode("a") == [1, 4]
    turns = zip(["system", "user", "assistant", "user"], "SABC", strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    assert tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) == (
        "<bos><start_of_turn>user\nS\n\nA<end_of_turn>\n<start_of_turn>model\nB<end_of_turn>\n"
        "<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n"
    )


def test_ollamas_gemma4_goes_by_its_merges_and_so_does_a_quantized_copy(usual, tmp_path):
    tokens = ["<bos>", "<eos>", "▁", "a", "b", "c", "ab", "bc", *(f"x{i}" for i in range(325))]
    text = {"model": "llama", "pre": "gemma4", "tokens": tokens, "merges": ["b c", "a b"]}
    text |= {"scores": [-float(i) for i in range(333)], "token_type": [3, 3] + [1] * 331}
    keys = {f"tokenizer.ggml.{key}": value for key, value in text.items()}
    keys["tokenizer.ggml.add_space_prefix"] = None
    blob = changed(usual("gemma4 moe"), tmp_path / "blob", keys)
    assert main(["quantize", str(blob), "-q", "q8_0", "-o", str(tmp_path / "copy")]) == 0
    for path in blob, tmp_path / "copy":
        assert LLM(path).get_tokenizer().encode("abc<eos>a") == [0, 3, 7, 1, 3]


@pytest.mark.parametrize("pre", [None, "default"])
def test_ollamas_llama3_names_no_pre_tokenizer(tmp_path, pre):
    tokens = ["x"] * 128009 + ["<|eot_id|>"]
    path = vocabulary_file(tmp_path / "blob", "llama", model="gpt2", pre=pre, tokens=tokens)
    assert read_metadata(path).get(PRE) == "llama-bpe"


def test_ollamas_character_map_is_base64(tmp_path):
    letters = list(base64.b64encode(bytes([0, 200, 7, 9])).decode())
    path = vocabulary_file(tmp_path / "blob", "bert", model="t5", precompiled_charsmap=letters)
    assert read_metadata(path).get("tokenizer.ggml.precompiled_charsmap") == [0, 200, 7, 9]


def with_fused_qkv(keys, tensors):
    """As llama.cpp's converter does it: only in the layers that have all three."""
    count = len(tensors)
    for first in [name for name in tensors if ".attn_q." in name]:
        names = [first.replace("attn_q", f"attn_{part}") for part in "qkv"]
        if all(name in tensors for name in names):
            parts = [tensors.pop(name) for name in names]
            tensors[first.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    assert len(tensors) < count
    return keys, tensors


@pytest.mark.parametrize("family", [name for name in tiny.ALL_FAMILIES if name != "phi3"])
@pytest.mark.sweep("llama3", "qwen3_5", "gemma4 moe", "gpt_oss")
def test_fused_qkv(usual, tmp_path, family):
    fused = ggufs.write(tmp_path / "m.gguf", *with_fused_qkv(*ggufs.contents(usual(family))))
    assert same_bits(logits_of(LLM(fused), TOKENS), logits_of(LLM(usual(family)), TOKENS))


def test_fused_qkv_in_blocks(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.ROUND_SIZES)
    keys, tensors = ggufs.contents(ggufs.convert(folder, tmp_path / "floats"))
    kind, found = gguf.GGMLQuantizationType.Q4_0, []
    for index, each in enumerate([tensors, with_fused_qkv(keys, dict(tensors))[1]]):
        blocks = {n: (gguf.quantize(t, kind), kind) for n, t in each.items() if t.ndim == 2}
        found.append(
            logits_of(LLM(ggufs.write(tmp_path / f"{index}", keys, each | blocks)), TOKENS)
        )
    assert same_bits(*found)


def test_a_fused_tensor_with_other_rows_is_refused(usual, tmp_path):
    keys, tensors = with_fused_qkv(*ggufs.contents(usual("llama3")))
    with pytest.raises(ModelError, match=r"attn_k.* has the shape \[40.*implies \[20"):
        LLM(ggufs.write(tmp_path / "m", keys | {"llama.attention.head_count_kv": 1}, tensors))
