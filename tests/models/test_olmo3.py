"""OLMo 3 against transformers, and its calls."""

import json

import ggufs
import pytest
import tiny
from chatting import CHATML, PORT, scripted
from families import TOKENS, assert_matches, check_folder, check_gguf, exported, reference

from forerun import LLM
from forerun.runner.model import Model

PLAIN, YARN = tiny.rope("default")["rope_parameters"], tiny.YARN["rope_parameters"]
# Published configs state the amplitude, but at YaRN's own value, which would hide a fault.
STATED = YARN | {"attention_factor": 1.1, "beta_fast": 8.0, "beta_slow": 2.0}
SLIDING, FULL = "sliding_attention", "full_attention"


def made(folder, wide=YARN, local=PLAIN, **settings):
    tiny.needs_new_transformers()  # Earlier ones scale the local layers too.
    usual = {"num_hidden_layers": 5, "sliding_window": 19}
    usual["rope_parameters"] = {FULL: wide, SLIDING: local}
    return tiny.make_checkpoint(folder, "olmo3", **usual | settings)


def converters_keys(folder):
    """Adds what llama.cpp's converter writes, and `ggufs.convert` does not."""
    config = json.loads((folder / "config.json").read_text())
    wide, local = (config["rope_parameters"][kind] for kind in (FULL, SLIDING))

    def edit(writer):
        writer.add_sliding_window_pattern([kind == SLIDING for kind in config["layer_types"]])
        writer.add_rope_freq_base_swa(local["rope_theta"])
        if "attention_factor" in wide:
            writer.add_rope_scaling_yarn_attn_factor(wide["attention_factor"])
            writer.add_rope_scaling_yarn_beta_fast(wide["beta_fast"])
            writer.add_rope_scaling_yarn_beta_slow(wide["beta_slow"])

    return {"arch": "olmo2", "edit": edit}


@pytest.mark.parametrize(
    "settings",
    [
        {"wide": PLAIN, "attention_bias": True, "tie_word_embeddings": True},
        {"wide": STATED},
        {"layer_types": [FULL, SLIDING, FULL, SLIDING, SLIDING]},
    ],
    ids=["plain", "yarn", "own pattern"],
)
def test_from_each_kind_of_file(tmp_path, settings):
    folder = made(tmp_path, **settings)
    check_folder(folder)
    check_gguf(folder, **converters_keys(folder))


@pytest.mark.parametrize(
    "older",
    [{"rope_theta": 500.0, "rope_scaling": YARN | {"rope_theta": None}}, tiny.YARN],
    ids=["as published", "as transformers 5.0 saves it"],
)
def test_an_older_config_scales_only_the_global_layers(tmp_path, older):
    folder, newer = made(tmp_path / "made"), ["rope_parameters", "layer_types"]
    bare = tiny.copy_checkpoint(folder, tmp_path / "bare", newer, **older)
    assert_matches(bare, reference(folder))
    assert_matches(exported(bare), reference(folder), tokenizer=folder)


def test_the_defaults_are_transformers(tmp_path):
    keys = ["rope_parameters", "layer_types", "rms_norm_eps", "sliding_window"]
    folder = tiny.copy_checkpoint(made(tmp_path / "made"), tmp_path / "bare", keys)
    assert_matches(folder, reference(folder))


def test_an_override_scales_the_global_layers_and_stretches_the_context(tmp_path):
    short = {"max_position_embeddings": 64}
    folder, scaled = made(tmp_path / "plain", PLAIN, **short), made(tmp_path / "scaled", **short)
    overrides = {"rope_scaling": {key: YARN[key] for key in YARN if key != "rope_theta"}}
    assert_matches(folder, reference(scaled), hf_overrides=overrides)
    assert Model.to_generate(scaled).context_length == 1024 > len(TOKENS)


def test_a_scaling_beside_the_kinds_is_refused(tmp_path):
    both = {"rope_parameters": YARN | {FULL: PLAIN, SLIDING: PLAIN}}
    with pytest.raises(ValueError, match="rope_type='yarn' is not supported"):
        LLM(tiny.copy_checkpoint(made(tmp_path / "made"), tmp_path / "both", **both))


@pytest.mark.parametrize("period", [None, 2])
def test_a_file_may_give_its_windows_a_period_or_no_pattern(tmp_path, period):
    kinds = [SLIDING if (layer + 1) % (period or 4) else FULL for layer in range(5)]
    folder = made(tmp_path, layer_types=kinds)
    edit = period and (lambda writer: writer.add_sliding_window_pattern(period))
    path = ggufs.convert(folder, folder / "m.gguf", arch="olmo2", edit=edit)
    assert_matches(path, reference(folder))


def test_local_layers_with_their_own_rope_are_read_but_not_written(tmp_path):
    based = made(tmp_path / "based", local=PLAIN | {"rope_theta": 90.0})
    path = ggufs.convert(based, based / "m.gguf", **converters_keys(based))
    assert_matches(path, reference(based))
    for folder in based, made(tmp_path / "scaled", local=YARN):
        assert_matches(folder, reference(folder))
        with pytest.raises(ValueError, match="cannot hold this model's RoPE"):
            exported(folder)


@pytest.mark.parametrize("settings", [tiny.rope("default"), tiny.YARN], ids=["plain", "yarn"])
def test_a_file_of_olmo2_has_no_local_layers(tmp_path, settings):
    folder = tiny.make_checkpoint(tmp_path, "olmo2", num_hidden_layers=5, **settings)
    assert_matches(ggufs.convert(folder, folder / "m.gguf"), reference(folder))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_read_and_enforced(roomy, tmp_path, monkeypatch, choice):
    tags = ["<function_calls>", "</function_calls>"]
    script = 'tide(port="Oban")\ntide(port="Wick")'.join(tags)
    tools = [{"type": "function", "function": {"name": "tide", "parameters": PORT, "strict": True}}]
    with scripted(roomy, tmp_path, monkeypatch, f"{{# {tags[0]} #}}{CHATML}", tags) as model:
        message = model.chat(script, tools=tools, tool_choice=choice, max_tokens=99)["message"]
    assert not message["content"]
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "tide", "arguments": json.dumps({"port": port})} for port in ("Oban", "Wick")
    ]
