"""A folder's tensors that its model does not read: those that are refused, and harmless ones."""

import re

import encoders
import numpy as np
import pytest
import safetensors.numpy
import tiny

from forerun import LLM
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError
from forerun.runner.model import Model

SPARES = """model.layers.0.self_attn.rotary_emb.inv_freq model.rotary_emb.cos_cached
model.layers.0.self_attn.k_scale model.layers.1.mlp.up_proj.input_scale v_head.summary.weight
model.layers.2.eh_proj.weight model.layers.2.mlp.up_proj.weight mtp.layers.0.mlp.up_proj.weight
model.visual.blocks.0.attn.qkv.weight vision_tower.ln_pre.weight model.embed_audio.weight
multi_modal_projector.norm.weight score.weight"""
ENCODER_SPARES = """bert.embeddings.position_ids cls.predictions.bias lm_head.dense.weight
qa_outputs.weight classifier.weight"""


def with_tensors(folder, target, names, fill=np.ones, **settings):
    file = tiny.copy_checkpoint(folder, target, **settings) / "model.safetensors"
    added = {name: fill(72, np.float32) for name in names.split()}
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | added, file)
    return target


def weights_of(folder, **overrides):
    return Model.of(EngineArgs(folder, hf_overrides=overrides)).graph.weights


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.mlp.up_proj.bias",
        "model.layers.1.layer_scale",
        "model.layers.1.image_gate.weight",
        "model.layers.2.mlp.up_proj.weight",
        "model.embed_norm.weight",
        "model.norm.bias",
        "lm_head.bias",
        "linear.weight",
    ],
)
def test_a_weight_that_is_not_read_is_refused_by_name(llama, tmp_path, name):
    folder = with_tensors(llama, tmp_path / "m", name)
    with pytest.raises(ModelError, match=f"no use for the tensor {re.escape(name)}, so"):
        weights_of(folder)
    assert weights_of(folder, ignored_tensors=[name]) == weights_of(llama)


def test_known_spares_and_biases_of_zeros_pass(llama, tmp_path):
    stated = {"num_nextn_predict_layers": 1}
    for folder in (
        with_tensors(llama, tmp_path / "a", SPARES),
        with_tensors(llama, tmp_path / "b", "model.layers.1.mlp.up_proj.bias", np.zeros),
        with_tensors(llama, tmp_path / "c", "model.layers.2.mlp.up_proj.weight", **stated),
    ):
        assert weights_of(folder) == weights_of(llama)


def test_an_encoders_layers_count_and_its_heads_do_not(tmp_path):
    bert = encoders.make_encoder(tmp_path / "bert")
    assert weights_of(with_tensors(bert, tmp_path / "m", ENCODER_SPARES)) == weights_of(bert)
    with pytest.raises(ModelError, match=r"tensor encoder\.layer\.1\.\S+ and 15 more"):
        weights_of(bert, num_hidden_layers=1)


def test_a_model_runs_without_the_layers_that_are_ignored(llama, tmp_path):
    fewer = tiny.copy_checkpoint(llama, tmp_path / "m", num_hidden_layers=1)
    llm, tokens = LLM(fewer, hf_overrides={"ignored_tensors": ["model.layers.1.*"]}), [5, 6, 7]
    assert tiny.distance(tiny.logits_of(llm, tokens), tiny.reference_logits(fewer, tokens)) < 5e-3
    with pytest.raises(ModelError, match=r"tensor model\.layers\.1\.input_layernorm.* and 1 more"):
        weights_of(fewer, ignored_tensors=["*_proj.weight"])
    with pytest.raises(ModelError, match="ignored_tensors must be a list of strings"):
        weights_of(fewer, ignored_tensors="*")
