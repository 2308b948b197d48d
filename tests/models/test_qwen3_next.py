"""Qwen3-Next against transformers, from each layout of its recurrent layers' inputs."""

import ggufs
import numpy as np
import pytest
import tiny
from families import assert_matches, edited, reference
from family_cases import FamilyCases

from forerun.text.from_gguf import read_metadata

SETTINGS = tiny.HYBRID_FAMILIES["qwen3_5_moe"] | {"kind": "qwen3_next"}


def apart(tensors, step_bias="ssm_dt.bias"):
    """Takes the fused features apart, as llama.cpp's converter does."""
    for name in [each for each in tensors if each.endswith("ssm_in.weight")]:
        by_key_head = tensors.pop(name).reshape(2, -1, 72)
        parts = np.split(by_key_head, np.cumsum([22, 22, 3 * 38]), axis=1)
        *features, gate = (part.reshape(-1, 72) for part in parts)
        tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(features)
        tensors[name.replace("ssm_in", "attn_gate")] = gate
    return {name.replace("ssm_dt.bias", step_bias): each for name, each in tensors.items()}


class TestQwen3Next(FamilyCases):
    defaulted = "norm_topk_prob rope_parameters partial_rotary_factor rms_norm_eps"
    beyond_gguf = (({"mlp_only_layers": [1], "norm_topk_prob": False}, "Route"),)
    refused = "linear_allow_neg_eigval", True
    refused_in_gguf = "ssm.v_head_reordered", True

    @staticmethod
    def make(folder, **settings):
        return tiny.make_checkpoint(folder, **SETTINGS | settings)

    def test_llama_cpps_file(self, folder, ours, expected):
        assert_matches(edited(ours, tensors=apart), expected, tokenizer=folder)

    @pytest.mark.sweep
    def test_ollamas_files(self, folder, ours, expected):
        keys = {"attention.recurrent_layers": None, "attention.head_count_kv": [0, 2, 0]}
        early = edited(ours, keys | {"norm_top_k_prob": True}, lambda each: apart(each, "ssm_dt"))
        stored, tensors = ggufs.contents(ours)
        renamed = {key.replace("qwen3next", "qwen35moe"): value for key, value in stored.items()}
        renamed |= {"general.architecture": "qwen35moe", "tokenizer.ggml.pre": "qwen35"}
        late = ggufs.write(folder / "late.gguf", renamed, apart(tensors))
        for path in early, late:
            assert_matches(path, expected, tokenizer=folder)
        assert read_metadata(late).get("tokenizer.ggml.pre") == "qwen2"

    @pytest.mark.sweep
    def test_the_usual_period(self, tmp_path):
        made = self.make(tmp_path / "made", num_hidden_layers=4, layer_types=None)
        bare = tiny.copy_checkpoint(made, tmp_path / "bare", ["layer_types"])
        assert_matches(bare, reference(made))
