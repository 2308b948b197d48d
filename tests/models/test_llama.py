import numpy as np
import pytest
import tiny
import torch
from safetensors.numpy import load_file, save_file

from forerun import LLM

TOKENS = tiny.random_tokens(280)
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "one KV head": {"num_key_value_heads": 1, "num_attention_heads": 12, "head_dim": 6},
    "wide heads": {"num_key_value_heads": 2, "num_attention_heads": 2, "head_dim": 256},
    "sharded": {"shard": "60KB"},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(tmp_path, name):
    folder = tiny.make_checkpoint(tmp_path, **VARIANTS[name])
    expected = tiny.reference_logits(folder, TOKENS)
    for backend in ("cpu", "eager"):
        found = tiny.logits_of(LLM(folder, backend=backend), TOKENS)
        np.testing.assert_allclose(found, expected, atol=0.03)


def test_a_stored_head_is_used_whatever_the_flag_says(llama, llm, tmp_path):
    flagged = tiny.copy_checkpoint(llama, tmp_path / "model", tie_word_embeddings=True)
    assert tiny.same_bits(tiny.logits_of(LLM(flagged), TOKENS), tiny.logits_of(LLM(llama), TOKENS))


def test_tied_weights_stored_under_the_name_of_the_head(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, tie_word_embeddings=True)
    expected = tiny.logits_of(LLM(folder), TOKENS)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    assert tiny.same_bits(tiny.logits_of(LLM(folder), TOKENS), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported.*Llama"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type='spiral' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "type='dynamic' is not supported"),
        ({"hidden_act": "relu6"}, "hidden_act='relu6' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "72"}, "hidden_size must be an integer"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"intermediate_size": 108}, r"gate_proj.weight has the shape \[107, 72\]"),
        ({"num_hidden_layers": 3}, "the tensor model.layers.2.* is missing"),
    ],
)
def test_a_config_that_cannot_be_run(llama, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny.copy_checkpoint(llama, tmp_path / "model", **settings))
