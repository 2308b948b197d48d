"""Gemma 2 against transformers' eager attention, with caps that its scores and logits reach."""

import ggufs
import pytest
import tiny
from chatting import CALL, PORT, real_template, scripted
from families import TOKENS, assert_matches, edited, reference
from family_cases import FamilyCases

from forerun import LLM
from forerun.text.from_gguf import read_metadata

SETTINGS = {"num_hidden_layers": 3, "sliding_window": 19, "query_pre_attn_scalar": 20}
SETTINGS |= {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}


def converted(folder):
    keys = {"rope.freq_base": None, "rope.dimension_count": None}
    caps = {key: value for key, value in SETTINGS.items() if key.endswith("capping")}
    return edited(ggufs.convert(folder, folder / "theirs.gguf"), keys | caps)


class TestGemma2(FamilyCases):
    defaulted = " ".join(list(SETTINGS)[1:]) + " layer_types rope_parameters hidden_activation"
    beyond_gguf = (
        ({"query_pre_attn_scalar": 1}, "Attention scale"),  # Its scores are far past the cap.
        ({"query_pre_attn_scalar": 7, "attention_bias": True}, "Attention scale"),
        ({"attn_logit_softcapping": None, "final_logit_softcapping": None}, "Attention cap"),
    )
    refused = "use_bidirectional_attention", True
    refused_in_gguf = "rope.freq_base_swa", 90.0
    triton_lacks = "a cap on attention's scores"

    @staticmethod
    def make(folder, **settings):
        return tiny.make_checkpoint(folder, "gemma2", **SETTINGS | settings)

    def test_llama_cpps_file_and_that_the_cap_tells(self, folder, expected):
        assert_matches(converted(folder), expected)
        uncapped = LLM(folder, hf_overrides={"attn_logit_softcapping": None})
        assert tiny.distance(tiny.logits_of(uncapped, TOKENS), expected) > 0.1

    def test_ollamas_file_has_no_mark_and_adds_no_space(self, ours):
        ollamas = edited(ours, {"tokenizer.ggml.add_space_prefix": None})
        assert read_metadata(ollamas).get("tokenizer.ggml.add_space_prefix") is False

    @pytest.mark.sweep
    def test_a_file_of_the_largest_ones_depth_has_its_scale(self, tmp_path):
        folder = self.make(tmp_path, num_hidden_layers=46, query_pre_attn_scalar=72 // 6)
        assert_matches(converted(folder), reference(folder)[:40])


@pytest.mark.sweep
def test_its_template_gets_the_system_and_tools_that_it_has_no_place_for(
    roomy, tmp_path, monkeypatch
):
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tide?"}]
    with scripted(roomy, tmp_path, monkeypatch, real_template("google-gemma-2-2b-it")) as model:
        turn = model.chat(CALL, messages, tools=tools, max_tokens=200)["message"]
        (call,) = turn["tool_calls"]
        assert call["function"] == {"name": "tide", "arguments": '{"port": "Oban"}'}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "12:04"}
        answer = model.chat("Noon.", [*messages, turn, result], tools=tools)
        assert answer["message"]["content"] == "Noon."
        _, question, called, told, _ = model.prompts[-1].text.split("<start_of_turn>")
        assert "Be brief." in question and "tide" in question and "Oban" in called
        assert told.startswith("user") and "12:04" in told
