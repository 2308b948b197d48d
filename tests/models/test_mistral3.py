"""Mistral 3's text models against transformers, far past their original context."""

import json

import ggufs
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from families import TOKENS, assert_matches, edited, exported, reference
from family_cases import FamilyCases

from forerun import LLM
from forerun.runner.model import Model
from forerun.text.from_gguf import read_metadata

ROPE = tiny.YARN["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL = {"model_type": "ministral3", "rope_parameters": ROPE | {"llama_4_scaling_beta": 0.4}}
SMALL = {"model_type": "mistral", "sliding_window": None, **tiny.rope("default")}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"model_type": "pixtral", "num_attention_heads": 2, "patch_size": 2, "image_size": 8}


def wrapped(folder, text, is_tied=False):
    return tiny.make_wrapped(folder, "mistral3", VISION, {"tie_word_embeddings": is_tied}, **text)


class TestMistral3(FamilyCases):
    defaulted = "rope_parameters rms_norm_eps sliding_window max_position_embeddings"
    beyond_gguf = (({"hidden_act": "relu"}, ""),)
    refused = "attention_bias", True
    refused_in_gguf = "rope.scaling.mscale", 0.7
    triton_lacks = "queries that grow with their position"

    @staticmethod
    def make(folder, **settings):
        """Saves Devstral 2's form, which has no image encoder."""
        usual = {"rope_parameters": MINISTRAL["rope_parameters"]}
        return tiny.make_checkpoint(folder, "ministral3", **usual | settings)

    @pytest.fixture(scope="class")
    @classmethod
    def theirs(cls, folder):
        path = ggufs.convert(folder, folder / "theirs.gguf", arch="mistral3", interleaves=True)
        keys = {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.4}
        return edited(path, keys)

    def test_llama_cpps_file_and_where_its_queries_grow(self, theirs, expected):
        assert_matches(theirs, expected)
        flat = edited(theirs, {"attention.temperature_scale": None})
        found, without = (tiny.logits_of(LLM(each), TOKENS[:70]) for each in (theirs, flat))
        assert tiny.same_bits(found[:64], without[:64])
        assert tiny.distance(found[64], without[64]) > 0.01

    def test_the_default_context(self, folder, tmp_path):
        bare = tiny.copy_checkpoint(folder, tmp_path / "bare", self.defaulted.split())
        assert Model.to_generate(bare).context_length == 262144

    @pytest.mark.sweep
    def test_the_largest_devstral_keeps_yarns_gain_and_has_no_growth(self, tmp_path):
        rope = ROPE | {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0, "beta_fast": 4.0}
        expected = reference(self.make(tmp_path, rope_parameters=rope))
        zeros = {"rope.scaling.yarn_log_multiplier": 0.0, "attention.temperature_scale": 0.0}
        for model in tmp_path, edited(exported(tmp_path), zeros):
            assert_matches(model, expected, tokenizer=tmp_path)

    def test_ollamas_latest_files_are_known_by_their_tokenizer(self, theirs):
        ollamas = edited(theirs, {"tokenizer.ggml.pre": "default"})
        assert read_metadata(ollamas).get("tokenizer.ggml.pre") == "tekken"

    @pytest.mark.sweep
    def test_ollamas_files(self, theirs, expected, tmp_path):
        keys = {"attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None}
        keys |= {"rope.scaling_beta": 0.4, "rope.scaling.mscale_all_dim": 1.0}
        keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.beta_fast": 32.0}
        marks = {"image_token_index": 10, "spatial_merge_size": 2, "vision.block_count": 1}
        encoder = {"v.patch_conv.weight": np.ones((2, 2), np.float32)}
        assert_matches(edited(theirs, keys | marks, lambda each: each | encoder), expected)
        unscaled = {"rope.scaling.type": "default", "rope.scaling.factor": 0.0}
        path = edited(exported(wrapped(tmp_path, SMALL)), unscaled | marks)
        assert_matches(path, reference(tmp_path), tokenizer=tmp_path)

    @pytest.mark.parametrize("text", [MINISTRAL, SMALL], ids=["ministral", "small"])
    @pytest.mark.sweep("small")
    def test_beside_an_image_encoder(self, tmp_path, text):
        expected = reference(wrapped(tmp_path, text, is_tied=text is MINISTRAL))
        assert_matches(tmp_path, expected)
        assert_matches(exported(tmp_path), expected, tokenizer=tmp_path)

    @pytest.mark.sweep
    def test_fp8_with_one_scale_for_a_matrix(self, folder, tmp_path):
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

    @pytest.mark.parametrize(
        ("kind", "named"),
        [("mistral4", "model_type='mistral4'"), ("mistral", "llama_4_scaling_beta")],
    )
    def test_another_text_model_is_refused(self, folder, tmp_path, kind, named):
        text = json.loads((folder / "config.json").read_text()) | {"model_type": kind}
        wrapper = {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": text}
        with pytest.raises(ValueError, match=named):
            LLM(tiny.copy_checkpoint(folder, tmp_path / "m", **wrapper))
