"""Muse Glimmer's text model against transformers, and its messages."""

import json

import ggufs
import numpy as np
import pytest
import tiny
from chatting import PORT, real_template, scripted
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

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
SETTINGS = {"num_hidden_layers": 5, "sliding_window": 19, "qk_scale_factor": 1.7}
SETTINGS |= {"final_logit_softcapping": 3.0, "output_multiplier": 0.8, **tiny.rope("default")}


def made(folder, **settings):
    outer = {"out_hidden_size": 64, "projector_hidden_size": 16}
    return tiny.make_wrapped(folder, "muse_glimmer", VISION, outer, **SETTINGS | settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return made(tmp_path_factory.mktemp("muse_glimmer"))


def test_from_a_folder_and_from_gguf(folder):
    check_folder(folder)
    assert_matches(exported(folder), reference(folder), tokenizer=folder)


def test_the_file_is_in_llama_cpps_conventions(folder):
    keys, tensors = ggufs.contents(exported(folder))
    model = tiny.reference_model(folder).model.language_model
    layer = {name: each.detach().numpy() for name, each in model.layers[1].named_parameters()}
    pairs = layer["self_attn.k_proj.weight"].reshape(2, 2, 10, 72).swapaxes(1, 2)
    expected = {
        "blk.1.attn_k": pairs.reshape(40, 72),
        "blk.1.attn_gate": layer["self_attn.gate_proj.weight"],
        "blk.1.attn_q_norm": np.full(20, 1.7, np.float32),
        "blk.1.attn_k_norm": np.ones(20),
        "blk.1.post_ffw_norm": layer["post_feedforward_layernorm.weight"] + 1,
        "output_norm": model.norm.weight.detach().numpy(),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(tensors[f"{name}.weight"], values)
    pattern = keys["muse-glimmer.attention.sliding_window_pattern"]
    assert pattern == [False, True, True, True, False]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "lost"),
    [
        ({"post_norm_eps": 0.3, "attention_bias": True}, "RmsNorm epsilon"),
        ({"layer_rope_theta": [500.0, 0, 500.0, 0, 0]}, ""),
    ],
)
def test_settings_that_gguf_cannot_hold(tmp_path, settings, lost):
    assert_matches(made(tmp_path, **settings), reference(tmp_path))
    with pytest.raises(ValueError, match=f"cannot hold this model's {lost}"):
        exported(tmp_path)


@pytest.mark.sweep
def test_the_defaults_are_transformers(folder, tmp_path):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    dropped = "layer_types layer_rope_theta qk_scale_factor output_multiplier post_norm_eps"
    dropped += " final_logit_softcapping rms_norm_eps rope_parameters hidden_activation"
    kept = {key: value for key, value in text.items() if key not in dropped.split()}
    bare = tiny.copy_checkpoint(folder, tmp_path / "bare", text_config=kept)
    assert_matches(bare, reference(bare))


@pytest.mark.sweep
@pytest.mark.parametrize("check", [check_everywhere, check_ranks])
def test_on_other_hardware(folder, check):
    check(folder)


def test_what_is_not_read_is_refused(folder):
    with pytest.raises(ValueError, match="layer_rope_theta has 90"):
        LLM(folder, hf_overrides={"layer_rope_theta": [0, 90, 500, 500, 0]})
    with pytest.raises(ValueError, match="attn_logit_softcapping=50"):
        LLM(edited(exported(folder), {"attn_logit_softcapping": 50.0}), tokenizer=folder)


@pytest.mark.sweep
def test_messages_to_itself_to_tools_and_to_the_user(roomy, tmp_path, monkeypatch):
    def call(port):
        pair = f'<atem:parameter name="port">{port}</atem:parameter>\n'
        invoke = f'<atem:invoke name="tide">\n{pair}</atem:invoke>'
        return f" to=tide<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>"

    def turn(*messages):
        return "<|eom|><|start|>assistant".join([" to=self<|message|>Hm.", *messages]) + "<|eot|>"

    tools = [{"type": "function", "function": {"name": "tide", "parameters": PORT, "strict": True}}]
    shape = {"type": "json_schema", "json_schema": {"name": "port", "schema": PORT}}
    with scripted(roomy, tmp_path, monkeypatch, real_template("muse-glimmer")) as model:
        for text, body in [
            ("Noon.", {}),
            ("Noon.", {"tools": tools}),
            ('{"port": "Oban"}', {"response_format": shape}),
        ]:
            choice = model.chat(turn(f" to=user<|message|>{text}"), max_tokens=99, **body)
            message = choice["message"]
            assert (message["reasoning"], message["content"]) == ("Hm.", text)
            assert choice["finish_reason"] == "stop"
        assert model.chat(" to=user<|message|>Noon.<|eot|>")["message"]["content"] == "Noon."
        for kind in "auto", "required":
            script = turn(call("Oban"), call(" Wick"))
            message = model.chat(script, tools=tools, tool_choice=kind, max_tokens=500)["message"]
            assert message["reasoning"] == "Hm." and not message["content"]
            found = [json.loads(each["function"]["arguments"]) for each in message["tool_calls"]]
            assert found == [{"port": "Oban"}, {"port": " Wick"}]
