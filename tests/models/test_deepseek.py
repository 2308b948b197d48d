"""Latent attention against transformers, which expands each latent into keys and values."""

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
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quantize

from forerun import LLM, LoRARequest
from forerun.evaluation.reference import Reference

V2 = {"kind": "deepseek_v2", "topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0}
VARIANTS = {
    "v2": V2 | {"attention_bias": True},
    "v2 lite": V2 | {"q_lora_rank": None, "topk_method": "greedy", "num_experts_per_tok": 7},
    "glm": {"kind": "glm4_moe_lite", "n_group": 1, "topk_group": 1, **tiny.rope("default")},
    "real widths": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    | {"num_attention_heads": 26, "num_key_value_heads": 26},
}


def made(folder, **settings):
    tiny.needs_new_transformers()
    return tiny.make_checkpoint(folder, **tiny.DEEPSEEK | settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return made(tmp_path_factory.mktemp("deepseek"))


def as_one(tensors, encode=lambda matrix: matrix):
    """Puts the two matrices by head back together, as early files have them."""
    for name in [each for each in tensors if each.endswith("attn_k_b.weight")]:
        keys, values = tensors.pop(name), tensors.pop(name.replace("k_b", "v_b"))
        both = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        tensors[name.replace("k_b", "kv_b")] = encode(both.reshape(-1, both.shape[2]))
    return tensors


def test_from_a_folder_and_from_each_kind_of_file(folder):
    check_folder(folder)
    ours, expected = exported(folder), reference(folder)
    assert ggufs.contents(ours)[1]["blk.0.attn_k_b.weight"].shape == (3, 96, 32)
    heads = {"attention.key_length": 42, "attention.value_length": 64, "attention.head_count_kv": 3}
    early = heads | {"attention.key_length_mla": None, "attention.value_length_mla": None}
    keys, tensors = ggufs.contents(edited(ours, heads | {"attention.key_length_mla": 106}))
    keys = {key.replace("deepseek2", "glm4moelite"): value for key, value in keys.items()}
    ollamas = ggufs.write(
        folder / "o.gguf", keys | {"general.architecture": "glm4moelite"}, tensors
    )
    for path in ours, edited(ours, early, as_one), ollamas:
        assert_matches(path, expected, tokenizer=folder)


@pytest.mark.sweep
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant(tmp_path, name):
    folder = made(tmp_path, **VARIANTS[name])
    check_folder(folder)
    assert_matches(exported(folder), reference(folder), tokenizer=folder)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"rope_interleave": False}, "rope_interleave"),
        (
            {
                "rope_parameters": tiny.YARN["rope_parameters"]
                | {"mscale": 1.0, "mscale_all_dim": 2.0}
            },
            "RoPE",
        ),
    ],
)
def test_what_only_a_folder_can_say(tmp_path, settings, fault):
    folder = made(tmp_path, **settings)
    assert_matches(folder, reference(folder))
    with pytest.raises(ValueError, match=f"cannot hold.*{fault}"):
        exported(folder)


@pytest.mark.sweep
def test_an_early_files_blocks_are_transposed(tmp_path):
    folder = made(tmp_path, n_routed_experts=4, n_group=1, topk_group=1, num_experts_per_tok=4)
    encodings = (
        lambda matrix: (quantize(matrix, Type.Q8_0), Type.Q8_0),
        lambda matrix: dequantize(quantize(matrix, Type.Q8_0), Type.Q8_0),
    )
    paths = [edited(exported(folder), tensors=lambda t, e=e: as_one(t, e)) for e in encodings]
    found, expected = (tiny.logits_of(LLM(path, tokenizer=folder), TOKENS) for path in paths)
    assert 0 < tiny.worst_row(found, expected) < 0.05


@pytest.mark.sweep
@pytest.mark.parametrize("check", [check_everywhere, check_ranks])
def test_on_other_hardware(folder, check):
    check(folder)


@pytest.mark.sweep
def test_quantized_weights_and_cache_have_the_same_bits_on_a_gpu(tmp_path):
    folder = made(tmp_path, **VARIANTS["real widths"], first_k_dense_replace=2)
    options = {"kv_cache_dtype": "int8", "quantization": "q8_0"}
    found = tiny.logits_of(LLM(folder, **options), TOKENS[:40])
    on_gpu = tiny.logits_of(LLM(folder, **options, **tiny.ON_GPU), TOKENS[:40], chunk=24)
    assert tiny.same_bits(on_gpu, found)
    assert tiny.distance(found, reference(folder)[:40]) < 0.1


def test_a_position_takes_one_latent(folder):
    (group,) = tiny.runner_of(LLM(folder)).model.graph.cache_groups
    assert group.position_bytes == 2 * 112 * 2  # two layers, 96 + 10 features in whole vectors


@pytest.mark.parametrize(
    "setting",
    [{"scoring_func": "softmax"}, {"kv_lora_rank": 40}, {"n_group": 5}, {"moe_layer_freq": 2}],
)
def test_what_is_not_read_is_refused(folder, setting):
    with pytest.raises(ValueError, match="{}={!r}".format(*next(iter(setting.items())))):
        LLM(folder, hf_overrides=setting)


@pytest.mark.sweep
def test_compare_gives_transformers_the_rounded_matrices(tmp_path):
    folder = made(tmp_path, moe_intermediate_size=48)  # Its quick experts need whole vectors.
    llm = LLM(folder, quantization="q4_0", backend="eager")
    found, expected = tiny.logits_of(llm, TOKENS), Reference(tiny.runner_of(llm)).logits(TOKENS)
    assert np.median(list(map(tiny.distance, found, expected))) < 0.005
    with pytest.raises(ValueError, match="only from a folder"):
        Reference(tiny.runner_of(LLM(exported(folder), tokenizer=folder)))


def test_an_adapter_of_the_matrices_by_head_is_refused(folder, tmp_path):
    name = "base_model.model.model.layers.0.self_attn.kv_b_proj.lora_{}.weight"
    factors = {name.format("A"): torch.ones(2, 96), name.format("B"): torch.ones(288, 2)}
    safetensors.torch.save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    llm, request = LLM(folder, enable_lora=True), LoRARequest("own", 1, str(tmp_path))
    with pytest.raises(ValueError, match=r"kv_b_proj.* by head cannot be adapted\. Merge"):
        llm.generate("the heron", lora_request=request)


@pytest.mark.sweep
def test_fp8_tiles_are_cut_by_head_and_an_mtp_layer_is_left_out(folder, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    own = tiny.copy_checkpoint(folder, tmp_path / "fp8", quantization_config=settings)
    plain = tiny.copy_checkpoint(folder, tmp_path / "plain")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    rounded = {"model.layers.2.eh_proj.weight": torch.ones(3, 3)}
    scales = torch.arange(1.0, 11).reshape(5, 2) / 64
    spread = scales.repeat_interleave(64, 0).repeat_interleave(64, 1)[:288, :96]
    for name in [each for each in tensors if "kv_b_proj" in each]:
        rounded[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        rounded[f"{name}_scale_inv"], tensors[name] = scales.clone(), rounded[name].float() * spread
    safetensors.torch.save_file(tensors, plain / "model.safetensors")
    safetensors.torch.save_file(tensors | rounded, own / "model.safetensors")
    found = tiny.logits_of(LLM(own, dtype="float32", speculative_config={"method": "auto"}), TOKENS)
    assert tiny.same_bits(found, tiny.logits_of(LLM(plain), TOKENS))
