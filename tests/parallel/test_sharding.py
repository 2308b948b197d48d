"""Tensor parallelism on ranks that `LLM` starts itself."""

import json
import shutil

import ggufs
import pytest
import safetensors.torch
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tiny import answers, distance, greedy, ids, logits_of, metrics_of, runner_of, same_bits

from forerun import LLM, BeamSearchParams, SamplingParams
from forerun.graph.ops.attention import query_heads

TOKENS = tiny.random_tokens(150)


@given(st.integers(1, 12), st.integers(1, 8), st.data())
def test_each_head_has_one_rank(kv_heads, group, data):
    ranks = data.draw(st.integers(1, kv_heads * group))
    ranges = query_heads(kv_heads * group, kv_heads, ranks)
    assert [head for each in ranges for head in range(*each)] == list(range(kv_heads * group))
    assert len(ranges) == ranks
    for begin, end in ranges:
        assert begin < end
        assert begin % group == end % group == 0 or begin // group == (end - 1) // group


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.sweep("gemma3-3", "phi3-2", "llama3-4")
def test_every_family_matches_one_rank_and_repeats(family, ranks):
    with LLM(family, tensor_parallel_size=ranks) as llm:
        found = logits_of(llm, TOKENS)
        assert distance(found, logits_of(LLM(family), TOKENS)) < 1e-3
        assert same_bits(logits_of(llm, TOKENS), found)
        beginning = logits_of(llm, TOKENS[:40], chunk=7, pages=[9, 2, 5], is_long=True)
        assert same_bits(beginning, found[:40])


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q4_k", "q6_k"])
@pytest.mark.sweep("q4_k")
def test_blocks_keep_their_values_where_a_cut_falls_inside_one(name, llama, tmp_path):
    """The oracle rounds no activations, so only the order of the sums differs."""
    path = ggufs.with_random_blocks(tmp_path, name) if "k" in name else llama
    options = {"quantization": None if "k" in name else name}
    expected = logits_of(LLM(path, backend="eager", **options), TOKENS)
    with LLM(path, backend="eager", tensor_parallel_size=3, **options) as llm:
        assert distance(logits_of(llm, TOKENS), expected) < 1e-3
    with LLM(path, tensor_parallel_size=3, num_threads=2, dump_plan=tmp_path, **options) as llm:
        assert distance(logits_of(llm, TOKENS), expected) < 0.06
    plan = json.loads((tmp_path / "rank-1/plan-256-rows.json").read_text())
    assert {"PAD", "ALL_REDUCE"} <= {each["opcode"] for each in plan["instructions"]}


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "eager", "device": "cpu", "compilation_config": {"custom_ops": "+Attention"}},
        {"backend": "triton", "device": "cpu"},
        {"enforce_eager": True},
    ],
    ids=["gloo", "triton", "op by op"],
)
def test_other_backends(llama, options):
    expected = logits_of(LLM(llama, backend="eager", quantization="q8_0"), TOKENS[:4])
    with LLM(llama, tensor_parallel_size=2, quantization="q8_0", **options) as llm:
        error = distance(logits_of(llm, TOKENS[:4]), expected)
    # The native kernels round activations to 8 bits, and Triton's to bfloat16.
    assert error < {None: 0.06, "triton": 2e-2, "eager": 3e-3}[options.get("backend")]


def test_batching_and_every_proposer_change_nothing(llama, tmp_path):
    prompts = [ids(TOKENS[:length] * 2) for length in (25, 27, 9, 30)]
    params = [greedy(25, logprobs=2), SamplingParams(seed=1, n=2, top_p=0.5, max_tokens=20)] * 2
    options = {"tensor_parallel_size": 2, "max_model_len": 100}
    with LLM(llama, max_num_seqs=1, **options) as llm:
        expected = answers(llm.generate(prompts, params))
        beams = [each.beam_search(prompts[2], BeamSearchParams(3, 5)) for each in (llm, LLM(llama))]
        assert beams[0][0].sequences[0].tokens == beams[1][0].sequences[0].tokens
    configs = [{"method": method} for method in ("ngram", "suffix", "lookahead")]
    for config in [*configs, {"model": llama}, {"model": tiny.make_speculator(tmp_path)}]:
        config |= {"adaptive": False}
        with LLM(llama, speculative_config=config, num_gpu_blocks_override=9, **options) as llm:
            assert answers(llm.generate(prompts, params)) == expected
            assert metrics_of(llm)["spec_decode_num_draft_tokens"]


@pytest.mark.sweep()
def test_a_real_model_whose_heads_do_not_divide(smol, empty_cache):
    prompt = "The capital of France is"
    with LLM(smol, tensor_parallel_size=2) as llm:
        text, whole = llm.generate(prompt, greedy(12))[0].outputs[0].text, runner_of(llm).model
    sizes = [file.stat().st_size for file in empty_cache.glob("*.weights")]
    assert len(sizes) == 2 and max(sizes) < 0.8 * whole.layout.size
    assert text == LLM(smol).generate(prompt, greedy(12))[0].outputs[0].text


def presharded(source, target, world):
    """Cut as another tool would, with only `lm_head.weight` of a tied pair."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    if "lm_head.weight" not in tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    def piece(name, tensor, rank):
        layer, kind = name.split(".")[-2:]
        if layer in ("o_proj", "down_proj"):
            return tensor.chunk(world, 1)[rank].contiguous() if kind == "weight" else tensor
        stacked = {"qkv_proj": [120, 40, 40], "gate_up_proj": len(tensor) // 2}
        parts = tensor.split(stacked.get(layer, len(tensor)))
        return tiny.torch.cat([p.chunk(world)[rank] for p in parts]) if "_proj" in layer else tensor

    for rank in range(world):
        own = {name: piece(name, tensor, rank) for name, tensor in tensors.items()}
        safetensors.torch.save_file(own, target / f"model{rank}-mp{world}.safetensors")
    return target


@pytest.mark.parametrize("name", ["llama3", "qwen3", "phi3"])
@pytest.mark.sweep("phi3")
def test_presharded_folders(name, tmp_path):
    whole = tiny.make_checkpoint(tmp_path / "whole", **tiny.FAMILIES[name], intermediate_size=128)
    folder = presharded(whole, tmp_path / "cut", 2)
    for ranks in (1, 2, 3):
        found, expected = (LLM(each, tensor_parallel_size=ranks) for each in (folder, whole))
        assert same_bits(logits_of(found, TOKENS), logits_of(expected, TOKENS))
    (folder / "model1-mp2.safetensors").unlink()
    with pytest.raises(ValueError, match=r"rank 1 on .* lacks model1-mp2\.safetensors"):
        LLM(folder, tensor_parallel_size=2)
