"""Every family against transformers, from each kind of file, on both backends."""

import json

import ggufs
import pytest
import tiny
import torch
import transformers
from families import TOKENS, assert_matches, check_folder, check_gguf, exported
from tiny import FAMILIES, logits_of, rope, same_bits

from forerun import LLM

CASES = FAMILIES | {
    "linear": rope("linear", factor=3.0),
    "llama with longrope": tiny.longrope(10),
    "llama with yarn": tiny.YARN,
    "mistral without a window": {"kind": "mistral", "sliding_window": None},
    "plain qwen2": {"kind": "qwen2"},
    "plain phi3": {"kind": "phi3"},
    "qwen3 with biases and a window": FAMILIES["qwen2"] | {"kind": "qwen3", "attention_bias": True},
}
YARN = tiny.YARN["rope_parameters"]
# GGUF has no words for some of these.
FURTHER_CASES = {
    "yarn's betas": {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5}},
    "yarn's amplitude": {"rope_parameters": YARN | {"attention_factor": 0.9}},
    "yarn's mscale": {"rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.6}},
    "yarn untruncated": {"rope_parameters": YARN | {"truncate": False}},
    "gemma3's scale": FAMILIES["gemma3"] | {"query_pre_attn_scalar": 9},
}
UNWRITABLE = {"yarn untruncated": "RoPE frequencies", "gemma3's scale": "Attention scale"}


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(tmp_path, name):
    folder = tiny.make_checkpoint(tmp_path, **CASES[name])
    check_folder(folder)
    check_gguf(folder)


@pytest.mark.parametrize("name", FURTHER_CASES)
def test_rarer_settings_are_written_or_refused(tmp_path, name):
    folder = tiny.make_checkpoint(tmp_path, **FURTHER_CASES[name])
    expected = tiny.reference_logits(folder, TOKENS)
    assert_matches(folder, expected)
    if name in UNWRITABLE:
        with pytest.raises(ValueError, match=f"cannot hold this model's {UNWRITABLE[name]}"):
            exported(folder)
    else:
        assert_matches(exported(folder), expected, tokenizer=folder)


def test_rarer_keys_of_llama_cpps_converter(tmp_path):
    folder = tiny.make_checkpoint(tmp_path / "yarn", **FURTHER_CASES["yarn's amplitude"])
    path = ggufs.convert(
        folder, folder / "m.gguf", edit=lambda w: w.add_rope_scaling_yarn_attn_factor(0.9)
    )
    assert_matches(path, tiny.reference_logits(folder, TOKENS))
    settings = FAMILIES["gemma3"] | {"layer_types": ["full_attention"] * 7}
    folder = tiny.make_checkpoint(tmp_path / "no window", **settings)
    path = ggufs.convert(folder, folder / "m.gguf", edit=lambda w: w.add_sliding_window(0))
    assert_matches(path, tiny.reference_logits(folder, TOKENS))


@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize("name", ["llama3", "qwen3", "phi3"])
def test_the_older_layout_of_rope_settings(tmp_path, name, key):
    newer = tiny.make_checkpoint(tmp_path / "newer", **FAMILIES[name])
    scaling = dict(FAMILIES[name]["rope_parameters"])
    scaling[key] = scaling.pop("rope_type")
    outer = {k: scaling.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in scaling}
    older = tiny.copy_checkpoint(
        newer, tmp_path / "older", drop=["rope_parameters"], rope_scaling=scaling, **outer
    )
    assert same_bits(logits_of(LLM(older), TOKENS), logits_of(LLM(newer), TOKENS))


def test_the_text_half_of_multimodal_gemma(tmp_path):
    text = tiny.SIZES | {key: value for key, value in FAMILIES["gemma3"].items() if key != "kind"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"num_attention_heads": 1}, mm_tokens_per_image=4
    )
    model = tiny.randomize(transformers.Gemma3ForConditionalGeneration(config), 0).eval()
    model.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    with torch.inference_mode():
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    assert_matches(tmp_path, expected)

    # As published: the older layout, and no key that has its default value.
    stored = json.loads((tmp_path / "config.json").read_text())
    for key in ("rope_parameters", "layer_types", "hidden_activation", "rms_norm_eps"):
        del stored["text_config"][key]
    stored["text_config"] |= {
        "rope_theta": 5e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert_matches(tmp_path, expected)
    assert_matches(exported(tmp_path), expected, tokenizer=tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0 is not"),
        ("qwen3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["linear_attention"] * 7}, "'linear_attention', which is not"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("mistral", {"num_local_experts": 8}, "num_local_experts=8 is not"),
        ("qwen2", {"rope_scaling": {"mrope_section": [2, 4, 4]}}, "mrope_section"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5 is not"),
        ("phi3", tiny.longrope(3), "short_factor must be a list of"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, settings, message):
    folder = tiny.make_checkpoint(tmp_path / "made", **FAMILIES[name])
    with pytest.raises(ValueError, match=message):
        LLM(tiny.copy_checkpoint(folder, tmp_path / "changed", **settings))
