"""Muse Glimmer's text model against transformers, and its messages."""

import json

import ggufs
import numpy as np
import pytest
import tiny
from chatting import PORT, real_template, scripted
from families import assert_matches, edited, exported, reference
from family_cases import FamilyCases

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
SETTINGS = {"num_hidden_layers": 5, "sliding_window": 19, "qk_scale_factor": 1.7}
SETTINGS |= {"final_logit_softcapping": 3.0, "output_multiplier": 0.8, **tiny.rope("default")}


class TestMuseGlimmer(FamilyCases):
    defaulted = """layer_types layer_rope_theta qk_scale_factor output_multiplier post_norm_eps
    final_logit_softcapping rms_norm_eps rope_parameters hidden_activation"""
    beyond_gguf = (
        ({"post_norm_eps": 0.3, "attention_bias": True}, "RmsNorm epsilon"),
        ({"layer_rope_theta": [500.0, 0, 500.0, 0, 0]}, ""),
    )
    refused = "layer_rope_theta", [0, 90, 500, 500, 0]
    refused_in_gguf = "attn_logit_softcapping", 50.0

    @staticmethod
    def make(folder, **settings):
        outer = {"out_hidden_size": 64, "projector_hidden_size": 16}
        return tiny.make_wrapped(folder, "muse_glimmer", VISION, outer, **SETTINGS | settings)

    def test_the_file_is_in_llama_cpps_conventions(self, folder, ours):
        keys, tensors = ggufs.contents(ours)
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
    def test_published_files_have_a_period_for_a_pattern(self, tmp_path):
        folder = self.make(tmp_path, num_hidden_layers=4)
        keys = {"attention.sliding_window_pattern": 4, "rope.dimension_count": None}
        assert_matches(edited(exported(folder), keys), reference(folder), tokenizer=folder)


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


@pytest.mark.sweep
def test_an_effort_is_the_templates_reasoning_strength(roomy, tmp_path, monkeypatch):
    script = (
        f" to=self<|message|>{'m' * 260}<|eom|><|start|>assistant to=user<|message|>Noon.<|eot|>"
    )
    with scripted(roomy, tmp_path, monkeypatch, real_template("muse-glimmer")) as model:
        message = model.chat(script, reasoning_effort="minimal", max_tokens=400)["message"]
        assert "Reasoning strength: low." in model.prompts[-1].text
        assert (message["reasoning"], message["content"]) == ("m" * 260, "Noon.")
        message = model.chat(script, reasoning_effort="none", max_tokens=60)["message"]
        assert "reasoning" not in message and message["content"]
        assert "thinking" in model.post("/api/show", model="tiny")[1]["capabilities"]
