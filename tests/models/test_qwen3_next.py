"""Qwen3-Next against transformers, from each layout of its recurrent layers' inputs."""

import ggufs
import numpy as np
import pytest
import tiny
from families import (
    assert_matches,
    check_everywhere,
    check_folder,
    check_ranks,
    edited,
    exported,
    reference,
)

from forerun import LLM

SETTINGS = tiny.HYBRID_FAMILIES["qwen3_5_moe"] | {"kind": "qwen3_next"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.needs_new_transformers()
    return tiny.make_checkpoint(tmp_path_factory.mktemp("qwen3_next"), **SETTINGS)


def apart(tensors, step_bias="ssm_dt.bias"):
    """Takes the fused features apart, as llama.cpp's converter does."""
    for name in [each for each in tensors if each.endswith("ssm_in.weight")]:
        by_key_head = tensors.pop(name).reshape(2, -1, 72)
        parts = np.split(by_key_head, np.cumsum([22, 22, 3 * 38]), axis=1)
        *features, gate = (part.reshape(-1, 72) for part in parts)
        tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(features)
        tensors[name.replace("ssm_in", "attn_gate")] = gate
    return {name.replace("ssm_dt.bias", step_bias): each for name, each in tensors.items()}


def test_from_a_folder_and_from_llama_cpps_file(folder):
    check_folder(folder)
    assert_matches(edited(exported(folder), tensors=apart), reference(folder), tokenizer=folder)


@pytest.mark.sweep
def test_from_our_file_and_from_ollamas(folder):
    ours, expected = exported(folder), reference(folder)
    keys = {"attention.recurrent_layers": None, "attention.head_count_kv": [0, 2, 0]}
    early = edited(ours, keys | {"norm_top_k_prob": True}, lambda each: apart(each, "ssm_dt"))
    stored, tensors = ggufs.contents(ours)
    renamed = {key.replace("qwen3next", "qwen35moe"): value for key, value in stored.items()}
    renamed["general.architecture"] = "qwen35moe"
    for path in ours, early, ggufs.write(folder / "late.gguf", renamed, apart(tensors)):
        assert_matches(path, expected, tokenizer=folder)


@pytest.mark.sweep
def test_dense_layers_unnormed_routes_and_the_usual_period(tmp_path):
    own = {"num_hidden_layers": 4, "mlp_only_layers": [1], "norm_topk_prob": False}
    made = tiny.make_checkpoint(tmp_path / "made", **SETTINGS | own | {"layer_types": None})
    folder = tiny.copy_checkpoint(made, tmp_path / "bare", ["layer_types"])
    assert_matches(folder, reference(made))
    with pytest.raises(ValueError, match="cannot hold this model's Route"):
        exported(folder)


@pytest.mark.sweep
@pytest.mark.parametrize("check", [check_everywhere, check_ranks])
def test_on_other_hardware(folder, check):
    check(folder)


def test_what_is_not_read_is_refused(folder):
    with pytest.raises(ValueError, match="linear_allow_neg_eigval=True"):
        LLM(folder, hf_overrides={"linear_allow_neg_eigval": True})
    with pytest.raises(ValueError, match=r"ssm\.v_head_reordered=True"):
        LLM(edited(exported(folder), {"ssm.v_head_reordered": True}), tokenizer=folder)
