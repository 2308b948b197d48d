"""No setting that changes an answer is ignored: in a config, a generation config or overrides."""

import dataclasses
import json

import pytest
import tiny
import transformers
from tiny import distance, greedy, logits_of, reference_logits, same_bits

from forerun import LLM, BeamSearchParams
from forerun.cli.main import main
from forerun.model_config import ModelConfig
from forerun.models import FAMILIES, family_of
from forerun.sampling import generation_config

TOKENS = tiny.random_tokens(40)


def with_generation_config(source, folder, **settings):
    tiny.copy_checkpoint(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def generated(llm, params=None):
    return llm.generate(tiny.ids(TOKENS), params or greedy(12))[0].outputs[0].token_ids


@pytest.mark.parametrize("kind", [kind for f in FAMILIES for kind in f.architectures.values()])
def test_each_key_of_transformers_config_is_decided(kind):
    tiny.needs_new_transformers()
    config, family = (
        transformers.CONFIG_MAPPING[kind],
        family_of(ModelConfig({"model_type": kind}, "")),
    )
    config = config.sub_configs.get("text_config", config)
    if dataclasses.is_dataclass(config):
        keys = [field.name for field in dataclasses.fields(config)]
        assert [key for key in keys if not family.keys.knows(key)] == []


def test_each_key_of_transformers_generation_config_is_decided():
    keys = [key for key in transformers.GenerationConfig().to_dict() if key[0] != "_"]
    assert [key for key in keys if not generation_config.KEYS.knows(key)] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_logit_softcapping": 50.0},
        {"is_causal": False},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "alpha": 8}},
        {"transformers_version": "9.0.0", "query_scale": 2},
        {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "residual_gate": True},
    ],
)
def test_maths_that_would_be_ignored_is_refused_by_name(llama, tmp_path, settings):
    key = "alpha" if "rope_parameters" in settings else list(settings)[-1]
    with pytest.raises(ValueError, match=f"{key}=.* is not supported"):
        LLM(tiny.copy_checkpoint(llama, tmp_path / "m", **settings))


def test_a_publishers_notes_change_nothing(llama, llm, tmp_path):
    notes = {"unsloth_version": "2026.1", "attention_note": "x", "attn_logit_softcapping": None}
    noted = LLM(tiny.copy_checkpoint(llama, tmp_path / "m", **notes))
    assert same_bits(logits_of(noted, TOKENS), logits_of(llm, TOKENS))


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
def test_overrides_act_as_the_config_would(llama, tmp_path, spelling):
    rope = {"rope_type": "linear", "factor": 4.0}
    changed = {"rms_norm_eps": 0.5, "rope_parameters": rope | {"rope_theta": 1e4}}
    expected = reference_logits(tiny.copy_checkpoint(llama, tmp_path / "m", **changed), TOKENS)
    found = logits_of(LLM(llama, hf_overrides={"rms_norm_eps": 0.5, spelling: rope}), TOKENS)
    assert distance(found, expected) < 2e-3 < 0.1 < distance(reference_logits(llama, TOKENS), found)
    with pytest.raises(ValueError, match="hf_overrides has 'rope_thetta'"):
        LLM(llama, hf_overrides={"rope_thetta": 1})


def test_suppressed_tokens_are_never_generated(llama, llm, tmp_path):
    usual = generated(llm)
    folder = with_generation_config(llama, tmp_path / "m", suppress_tokens=usual[:2])
    model, prompt = tiny.reference_model(folder), tiny.torch.tensor([TOKENS])
    expected = model.generate(prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False)
    for options in {}, {"generation_config": "vllm", "speculative_config": {"method": "ngram"}}:
        own = LLM(folder, **options)
        assert generated(own, greedy(12, min_tokens=12)) == expected[0, len(TOKENS) :].tolist()
    (beams,) = own.beam_search(tiny.ids(TOKENS), BeamSearchParams(3, 6))
    assert not any({*usual[:2]} & {*beam.tokens[len(TOKENS) :]} for beam in beams.sequences)


def test_a_publishers_defaults_are_taken_or_refused(llama, tmp_path):
    stated = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "skip_special_tokens": False}
    params = LLM(
        with_generation_config(llama, tmp_path / "a", **stated)
    ).get_default_sampling_params()
    assert {key: getattr(params, key) for key in stated} == stated
    folder = with_generation_config(llama, tmp_path / "b", no_repeat_ngram_size=3, top_k=7)
    with pytest.raises(ValueError, match=r"no_repeat_ngram_size=3 .* hf_overrides"):
        LLM(folder)
    without = LLM(folder, hf_overrides={"no_repeat_ngram_size": None})
    assert without.get_default_sampling_params().top_k == 7
    assert generated(LLM(folder, generation_config="vllm")) == generated(LLM(llama))


def test_qwens_recurrent_gate_is_read(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.QWEN3_5)
    usual, swish, sigmoid = (
        logits_of(LLM(folder, hf_overrides={"output_gate_type": kind}), TOKENS)
        for kind in (None, "swish", "sigmoid")
    )
    assert same_bits(usual, swish) and distance(sigmoid, usual) > 0.1
    with pytest.raises(ValueError, match="output_gate_type='relu'"):
        LLM(folder, hf_overrides={"output_gate_type": "relu"})


def test_nemotrons_layers_may_be_listed_as_layer_types(tmp_path):
    folder = tiny.make_checkpoint(tmp_path / "a", **tiny.NEMOTRON)
    others = "hybrid_override_pattern", "layers_block_type"
    kinds = ["linear_attention", "full_attention", "mlp", "linear_attention"]
    listed = tiny.copy_checkpoint(folder, tmp_path / "b", others, layer_types=kinds)
    assert same_bits(logits_of(LLM(listed), TOKENS), logits_of(LLM(folder), TOKENS))


def test_a_default_minimum_gives_way_to_a_lower_limit(llama, tmp_path):
    folder = with_generation_config(llama, tmp_path / "m", min_new_tokens=3)
    assert main(["generate", str(folder), "otter", "--max-tokens=1"]) == 0


def test_qwen3_coders_config_may_say_what_the_family_always_does(tmp_path):
    LLM(tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES["qwen3_moe"], use_qk_norm=True))
