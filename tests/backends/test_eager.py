"""Op by op: on PyTorch, on the native kernels, and on any mix of those and the reference."""

import logging

import ggufs
import numpy as np
import pytest
import tiny
import torch
from tiny import answers, distance, greedy, ids, logits_of, metrics_of, runner_of, same_bits

from forerun import LLM, BeamSearchParams, SamplingParams
from forerun.backends import pytorch
from forerun.config import CompilationConfig
from forerun.quantization.blocks import SCHEMES
from forerun.quantization.formats import FORMATS

TOKENS = tiny.random_tokens(90)
ON_PYTORCH = {"backend": "eager", "device": "cpu"}
SETTINGS = ["all", "none", "+RMSNorm +SiluAndMul", "all -RMSNorm", "+Attention", "-Linear"]


@pytest.fixture(autouse=True)
def uncompiled(request):
    """Compiling takes seconds for each op, so only one test does."""
    with torch.compiler.set_stance("default" if "compile" in request.node.name else "force_eager"):
        yield


@pytest.mark.parametrize("custom_ops", ["all", "none"])
@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 2e-3), ("half", 1e-2), ("bfloat16", 8e-2)]
)
def test_pytorch_matches_transformers(family, dtype, error, custom_ops):
    llm = LLM(family, dtype=dtype, compilation_config={"custom_ops": custom_ops}, **ON_PYTORCH)
    assert distance(logits_of(llm, TOKENS, 41), tiny.reference_logits(family, TOKENS)) < error


@pytest.mark.parametrize("name", [name for name in SCHEMES if name in FORMATS])
def test_quantized_weights_stay_so_on_the_device(name, tmp_path):
    sizes = {"intermediate_size": 1024} if name == "q1_0" else {}  # It must outweigh the cache.
    path = ggufs.with_random_blocks(tmp_path, name, **sizes)
    llm = LLM(path, num_gpu_blocks_override=6, **ON_PYTORCH)
    assert distance(logits_of(llm, TOKENS), logits_of(LLM(path, backend="eager"), TOKENS)) < 2e-3
    assert 0.9 < metrics_of(llm)["device_memory_bytes"] / runner_of(llm).model.layout.size < 1.2


@pytest.mark.sweep
def test_compiled_ops_match(llama, caplog):
    found = logits_of(LLM(llama, **ON_PYTORCH), TOKENS)
    assert distance(found, tiny.reference_logits(llama, TOKENS)) < 2e-3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 3
    assert "failed" not in caplog.text


def test_an_op_that_does_not_compile_still_runs(monkeypatch, caplog):
    def broken(graph, inputs):
        raise OSError("no compiler")

    usual = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: usual(f, backend=broken))
    assert pytorch._fused(lambda x: x + 1)(torch.ones(2)).tolist() == [2, 2]
    assert "runs unfused" in caplog.text


@pytest.mark.parametrize("quantization", [None, "q4_0"])
def test_native_kernels_once_for_each_op_give_the_same_bits(family, quantization):
    whole, stepwise = (LLM(family, quantization=quantization, enforce_eager=e) for e in (0, 1))
    assert same_bits(logits_of(stepwise, TOKENS, 37), logits_of(whole, TOKENS))


@pytest.mark.parametrize("place", [ON_PYTORCH, {"enforce_eager": True}, {"device": "toychip"}])
@pytest.mark.parametrize("method", ["ngram", "suffix", "lookahead", "draft_model", "arctic"])
def test_the_engines_features(llama, llm, place, method, tmp_path):
    config = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    if method in ("draft_model", "arctic"):
        config["model"] = tiny.make_speculator(tmp_path) if method == "arctic" else llama
    pages = 2 if "toychip" in place.values() else 7
    options = {"max_model_len": 100, "max_num_batched_tokens": 33, "num_gpu_blocks_override": pages}
    other = LLM(llama, speculative_config=config, **place, **options)
    prompts = [ids(TOKENS[:length] * 2) for length in (25, 27, 9, 30)]
    params = [greedy(30), SamplingParams(seed=1, n=2, top_k=3, max_tokens=20)] * 2
    for _ in range(2):
        assert answers(other.generate(prompts, params)) == answers(llm.generate(prompts, params))
    assert metrics_of(other)["spec_decode_num_draft_tokens"] and tiny.is_idle(other)
    beams = [each.beam_search(prompts[2], BeamSearchParams(3, 5))[0] for each in (other, llm)]
    assert [b.tokens for b in beams[0].sequences] == [b.tokens for b in beams[1].sequences]


@pytest.mark.parametrize("place", [ON_PYTORCH, {"enforce_eager": True}])
@pytest.mark.sweep
def test_every_setting_gives_the_same_text(smol, place):
    """But for near-ties, judged by the persistent kernel's own logits."""
    options = {"dtype": "float32", "max_model_len": 64}
    whole, prompt = LLM(smol, **options), "The three primary colours of light are"
    for setting in SETTINGS:
        llm = LLM(
            smol, compilation_config=CompilationConfig(custom_ops=[setting]), **place, **options
        )
        result = llm.generate(prompt, greedy(8))[0]
        tokens, start = result.outputs[0].token_ids, len(result.prompt_token_ids) - 1
        rows = logits_of(whole, result.prompt_token_ids + tokens[:-1])[start:]
        assert (rows.max(1) - rows[range(len(rows)), tokens]).max() < 0.02, setting


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"custom_ops": "+RMSNorm +SiluAndMul"}, {"the native kernels": "RMSNorm, SiluAndMul"}),
        ({"custom_ops": ["all", "-rms_norm"]}, {"the reference": "RMSNorm"}),
        ({"attention": "eager"}, {"the reference": "Attention"}),
        ({"attention": "CPU", "custom_ops": "none"}, {"the native kernels": "Attention"}),
        ({"attention": "ToyChip"}, {"toychip": "Attention"}),
        ({"device": "toychip"}, {"toychip": "RMSNorm, Attention, SiluAndMul"}),
        ({"backend": "toychip", "custom_ops": "+SiluAndMul"}, {"toychip": "SiluAndMul"}),
        (
            {"attention": "CPU", **ON_PYTORCH},
            {
                "the native kernels": "Attention",
                "PyTorch's tuned kernels": "RMSNorm, RotaryEmbedding, SiluAndMul",
            },
        ),
    ],
)
def test_where_each_op_runs_is_logged(llama, llm, options, expected, caplog):
    options = dict(options)
    options["compilation_config"] = {"custom_ops": options.pop("custom_ops", [])}
    options["attention_config"] = {"backend": options.pop("attention", None)}
    with caplog.at_level(logging.INFO, "forerun"):
        mixed = LLM(llama, **options)
    assert {f"on {label}: {names}" for label, names in expected.items()} <= set(caplog.messages)
    np.testing.assert_allclose(logits_of(mixed, TOKENS, 50), logits_of(llm, TOKENS), atol=0.02)
