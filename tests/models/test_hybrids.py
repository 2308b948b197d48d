"""Hybrid models and Gemma 4 against transformers, from each kind of file, on each backend."""

import json

import pytest
import tiny
import torch
import transformers
from tiny import HYBRID_FAMILIES, logits_of, same_bits, worst_row

from forerun import LLM
from forerun.cli.main import main
from forerun.evaluation.reference import Reference
from forerun.export.gguf_file import write_gguf
from forerun.graph.fusion import select_early
from forerun.graph.ops.attention import Attend
from forerun.runner.model import Model

TOKENS = tiny.random_tokens(90)


@pytest.mark.parametrize("name", HYBRID_FAMILIES)
def test_logits_match_transformers(name, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **HYBRID_FAMILIES[name])
    expected, found = tiny.reference_logits(folder, TOKENS), logits_of(LLM(folder), TOKENS)
    assert worst_row(found, expected) < 5e-3
    on_pytorch = {"backend": "eager", "device": "cpu", "compilation_config": {"custom_ops": "none"}}
    for options in ({"backend": "eager"}, on_pytorch):
        assert worst_row(logits_of(LLM(folder, **options), TOKENS, 37), expected) < 5e-3
    assert same_bits(logits_of(LLM(folder, enforce_eager=True), TOKENS), found)

    write_gguf(Model.to_generate(folder), "float32", {}, folder / "m.gguf", 2)
    converted = LLM(folder / "m.gguf", tokenizer=folder)
    assert worst_row(logits_of(converted, TOKENS), expected) < 5e-3
    rebuilt = Reference(tiny.runner_of(converted))  # as `forerun compare` gets it
    rebuilt.model.set_experts_implementation("eager")
    assert worst_row(rebuilt.logits(TOKENS), expected) < 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("granite4", {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_n_groups": 2}),
        ("nemotron_h", {"time_step_limit": [0.5, 0.9], "mlp_bias": True}),
        ("gemma4 dense", {"kind": "gemma4_unified_text", "global_head_dim": 512}),
    ],
)
def test_rarer_settings(name, settings, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **HYBRID_FAMILIES[name] | settings)
    assert worst_row(logits_of(LLM(folder), TOKENS), tiny.reference_logits(folder, TOKENS)) < 0.01


def test_the_text_half_of_multimodal_qwen(tmp_path):
    tiny.needs_new_transformers()
    text = tiny.SIZES | {key: value for key, value in tiny.QWEN3_5.items() if key != "kind"}
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "mrope_section": [1, 1, 1],
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model = tiny.randomize(transformers.Qwen3_5ForConditionalGeneration(config), 0).eval()
    model.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    with torch.inference_mode():
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    assert worst_row(logits_of(LLM(tmp_path), TOKENS), expected) < 5e-3


@pytest.mark.parametrize("name", HYBRID_FAMILIES)
@pytest.mark.sweep("qwen3_5_moe", "small")
def test_quantize_writes_the_weights_that_run(name, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.in_round_sizes(name))
    assert main(["quantize", str(folder), "-q", "q8_0", "-o", str(tmp_path / "m.gguf")]) == 0
    found, expected = (
        logits_of(LLM(each, quantization="q8_0"), TOKENS) for each in (tmp_path / "m.gguf", folder)
    )
    tiny.assert_near_though_rounded(found, expected, folder, TOKENS, 0.05)


@pytest.mark.parametrize("name", HYBRID_FAMILIES)
@pytest.mark.sweep("qwen3_5_moe", "granite4 dense")
def test_ranks(name, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **HYBRID_FAMILIES[name])
    with LLM(folder, tensor_parallel_size=3) as llm:
        found = logits_of(llm, TOKENS)
        assert worst_row(found, logits_of(LLM(folder), TOKENS)) < 3e-3
        assert same_bits(logits_of(llm, TOKENS[:40], chunk=7), found[:40])
        first, again = (llm.generate(tiny.ids(TOKENS), tiny.greedy(5, logprobs=1)) for _ in "12")
        assert tiny.answers(first) == tiny.answers(again) and again[0].num_cached_tokens == 80


def test_published_configs_load(tmp_path):
    kinds, count = ("qwen3_5", "gemma4", "lfm2", "granitemoehybrid", "nemotron_h"), 0
    for path in sorted(tiny.public_data("configs").glob("*.json")):
        if json.loads(path.read_text()).get("model_type", "").startswith(kinds):
            (tmp_path / "config.json").write_text(path.read_text())
            model = Model.to_generate(tmp_path, quantization="q4_0", load_format="dummy")
            assert 2e9 < sum(weight.num_values for weight in model.graph.weights) < 6e10, path
            count += 1
    assert count == 13


def test_a_prompts_rows_skip_the_layers_that_store_no_keys(tmp_path):
    settings = tiny.ALL_FAMILIES["gemma4 small"]
    graph = tiny.runner_of(LLM(tiny.make_checkpoint(tmp_path, **settings))).model.graph
    spared = [op for op in select_early(graph, True).ops if isinstance(op, Attend) and op.selected]
    assert len(spared) == 1 + settings["num_kv_shared_layers"]
