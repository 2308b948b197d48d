"""Mistral 3's text models against transformers, far past their original context."""

import json

import ggufs
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from families import (
    TOKENS,
    assert_matches,
    check_everywhere,
    check_folder,
    check_ranks,
    edited,
    exported,
    reference,
)

from forerun import LLM
from forerun.runner.model import Model

ROPE = tiny.YARN["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL = {"model_type": "ministral3", "rope_parameters": ROPE | {"llama_4_scaling_beta": 0.4}}
SMALL = {"model_type": "mistral", "sliding_window": None, **tiny.rope("default")}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"model_type": "pixtral", "num_attention_heads": 2, "patch_size": 2, "image_size": 8}


def made(folder, text=MINISTRAL, is_tied=False):
    return tiny.make_wrapped(folder, "mistral3", VISION, {"tie_word_embeddings": is_tied}, **text)


def converters_keys(writer):
    writer.add_rope_scaling_yarn_log_mul(1.0)
    writer.add_attn_temperature_scale(0.4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Devstral 2's form, which has no image encoder."""
    tiny.needs_new_transformers()
    settings = {"rope_parameters": MINISTRAL["rope_parameters"]}
    return tiny.make_checkpoint(tmp_path_factory.mktemp("ministral3"), "ministral3", **settings)


@pytest.fixture(scope="module")
def theirs(folder):
    options = {"arch": "mistral3", "interleaves": True, "edit": converters_keys}
    return ggufs.convert(folder, folder / "theirs.gguf", **options)


def test_from_each_kind_of_file(folder, theirs):
    check_folder(folder)
    expected = reference(folder)
    assert_matches(theirs, expected)
    assert_matches(exported(folder), expected, tokenizer=folder)


def test_queries_grow_only_past_the_original_context(theirs):
    flat = edited(theirs, {"attention.temperature_scale": None})
    found, without = (tiny.logits_of(LLM(each), TOKENS[:70]) for each in (theirs, flat))
    assert tiny.same_bits(found[:64], without[:64]) and tiny.distance(found[64], without[64]) > 0.01


@pytest.mark.parametrize("text", [MINISTRAL, SMALL], ids=["ministral", "small"])
@pytest.mark.sweep("small")
def test_beside_an_image_encoder(tmp_path, text):
    expected = reference(made(tmp_path, text, is_tied=text is MINISTRAL))
    assert_matches(tmp_path, expected)
    assert_matches(exported(tmp_path), expected, tokenizer=tmp_path)


@pytest.mark.sweep
def test_ollamas_files(folder, theirs, tmp_path):
    keys = {"attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None}
    keys |= {"rope.scaling_beta": 0.4, "rope.scaling.mscale_all_dim": 1.0}
    keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.beta_fast": 32.0}
    marks = {"image_token_index": 10, "spatial_merge_size": 2, "vision.block_count": 1}
    encoder = {"v.patch_conv.weight": np.ones((2, 2), np.float32)}
    assert_matches(edited(theirs, keys | marks, lambda each: each | encoder), reference(folder))
    unscaled = {"rope.scaling.type": "default", "rope.scaling.factor": 0.0}
    path = edited(exported(made(tmp_path, SMALL)), unscaled | marks)
    assert_matches(path, reference(tmp_path), tokenizer=tmp_path)


@pytest.mark.sweep
def test_the_defaults_are_transformers(folder, tmp_path):
    dropped = ["rope_parameters", "rms_norm_eps", "sliding_window", "max_position_embeddings"]
    bare = tiny.copy_checkpoint(folder, tmp_path / "bare", dropped)
    assert_matches(bare, reference(bare), max_model_len=512)
    assert Model.to_generate(bare).context_length == 262144


@pytest.mark.sweep
def test_fp8_with_one_scale_for_a_matrix(folder, tmp_path, caplog):
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    small = tiny.copy_checkpoint(folder, tmp_path / "fp8", quantization_config=scheme)
    plain = tiny.copy_checkpoint(folder, tmp_path / "plain")
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    rounded = dict(stored)
    for name in [each for each in stored if each.endswith("_proj.weight")]:
        scale = stored[name].abs().max() / 448
        stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], rounded[name] = scale, stored[name].float() * scale
        stored[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
    for tensors, target in (stored, small), (rounded, plain):
        safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    assert_matches(small, reference(plain), dtype="float32")
    assert "no use" not in caplog.text


@pytest.mark.sweep
@pytest.mark.parametrize("check", [check_everywhere, check_ranks])
def test_on_other_hardware(folder, check):
    check(folder)


@pytest.mark.sweep
def test_triton_says_what_it_lacks(folder):
    program = pytest.importorskip("forerun.backends.triton.program")
    assert "grow with their position" in program.lacking(Model.to_generate(folder).graph)


@pytest.mark.parametrize(
    ("kind", "named"), [("mistral4", "model_type='mistral4'"), ("mistral", "llama_4_scaling_beta")]
)
def test_another_text_model_is_refused(folder, tmp_path, kind, named):
    text = json.loads((folder / "config.json").read_text()) | {"model_type": kind}
    wrapper = {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": text}
    with pytest.raises(ValueError, match=named):
        LLM(tiny.copy_checkpoint(folder, tmp_path / "m", **wrapper))
