"""The GPU picks the sampler's tokens, so rows of logits stay on it."""

import math
from functools import cache

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import requests
from tiny import ON_GPU, answers, greedy, ids

from forerun import LLM, SamplingParams, StructuredOutputsParams
from forerun.backends.backend import BackendConfig
from forerun.backends.cuda import backend as cuda
from forerun.backends.cuda.platform import CudaPlatform
from forerun.backends.picks import NO_TOKEN, RULED_OUT, Change, Edit, Pick
from forerun.backends.step import Span, Step
from forerun.graph.graph import LOGITS, Graph
from forerun.graph.ops.rows import Input, Select
from forerun.sampling.sampler import Sampler

ROW_BYTES = 4 * tiny.SIZES["vocab_size"]
LOOKUP = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 4, "adaptive": False}
on_host = Sampler(SamplingParams(), 0, 0).follow


@cache
def picker(size):
    """Returns a backend whose logits are its input."""
    graph = Graph({LOGITS: Select(Input("x", size))})
    return CudaPlatform(device=ON_GPU["device"]).build(BackendConfig(graph, {}, {}, (), 16, 80, 1))


def on_device(picks, rows):
    spans = tuple(Span((0,), 0, (), 1, picks=[pick]) for pick in picks)
    return picker(rows.shape[1]).run(Step(spans, inputs={"x": rows}))


@st.composite
def rows_and_picks(draw):
    size, rng = (
        draw(st.sampled_from([1, 33, 1024, 9001])),
        np.random.default_rng(draw(st.integers(0, 999))),
    )
    row = rng.normal(0, draw(st.sampled_from([0, 1e-40, 0.3, 4])), size).astype(np.float32)
    row = np.round(row) if draw(st.booleans()) else row  # with ties, and zeros of both signs
    row[rng.random(size) < draw(st.sampled_from([0, 0.99]))] = -np.inf
    unique = rng.permutation(size)[:40]
    edits = [
        Edit(Change.KEEP_ONLY, rng.integers(0, size, size)),
        Edit(Change.BAN, np.array([row.argmax()] * 2)),
        Edit(Change.ADD, unique, rng.normal(0, 5, len(unique)).astype(np.float32)),
        Edit(Change.PENALIZE, rng.integers(0, size, 700), np.float32(1.3)),
    ]
    return row, Pick(
        draw(st.integers(0, 2**64 - 1)),
        draw(st.integers(0, 3)),
        draw(st.integers(0, 10**6)),
        draw(st.sampled_from([0, 0.01, 0.7, 1, 1e35])),
        draw(st.sampled_from([0, 0, 0.05, 1])),
        draw(st.sampled_from([0, -1, 1, 2, 20, 700, 10**9])),
        draw(st.sampled_from([1, 0.95, 0.3, 1e-9])),
        [each for each in edits if draw(st.booleans())],
        rng.random(size) < 0.3 if draw(st.booleans()) else None,
    )


@settings(max_examples=150)
@given(rows_and_picks())
def test_any_pick_is_the_samplers(case):
    row, pick = case
    failure = RULED_OUT if np.isfinite(row).any() else NO_TOKEN
    expected = token if (token := on_host(pick, row)) >= 0 else failure
    assert on_device([pick], row[None]).argmax_ids == [expected]


def test_many_draws_from_a_long_flat_row():
    rows = np.random.default_rng(0).normal(0, 0.5, (70, 9001)).astype(np.float32)
    picks = [Pick(5, 0, n, 1, top_p=[1, 0.5][n % 2], wants_chance=True) for n in range(70)]
    result = on_device(picks, rows)
    assert result.argmax_ids == list(map(on_host, picks, rows))
    chances = np.exp(rows) / np.exp(rows).sum(axis=1, keepdims=True)
    assert result.chances == pytest.approx(chances[range(70), result.argmax_ids], rel=1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_ban_does_not_hide_logits_that_are_not_finite(value):
    row = np.float32([[0] * 32 + [value]])
    assert on_device([Pick(edits=[Edit(Change.BAN, np.array([32]))])], row).argmax_ids == [NO_TOKEN]


@pytest.mark.parametrize(
    "pick", [Pick(allowed=np.ones(32, bool)), Pick(edits=[Edit(Change.BAN, np.array([33]))])]
)
def test_a_pick_for_another_vocabulary_is_refused(pick):
    with pytest.raises(ValueError, match=r"each logit|outside the vocabulary"):
        on_device([pick], np.zeros((1, 33), np.float32))


@pytest.mark.parametrize("config", [None, LOOKUP], ids=["plain", "drafts"])
def test_any_mix_of_requests(llama, llm, config):
    ours = LLM(llama, speculative_config=config, **ON_GPU)

    @settings(max_examples=6)
    @given(st.lists(requests(), min_size=1, max_size=3))
    def check(mix):
        prompts, params = map(list, zip(*mix, strict=True))
        assert answers(ours.generate(prompts, params)) == answers(llm.generate(prompts, params))

    check()


@pytest.mark.parametrize("config", [None, LOOKUP], ids=["plain", "drafts"])
def test_no_row_of_logits_comes_back_unless_it_is_asked_for(llama, llm, config, traffic):
    grammar = StructuredOutputsParams(regex="(the |heron ){3,}")
    usual = {"seed": 4, "max_tokens": 7, "top_k": 9, "top_p": 0.9}
    params = [
        SamplingParams(**usual, repetition_penalty=1.4, frequency_penalty=-1, logit_bias={5: 3}),
        SamplingParams(**usual, structured_outputs=grammar),
        greedy(7, structured_outputs=grammar),
    ]
    ours, prompts = LLM(llama, speculative_config=config, **ON_GPU), [ids([5, 9, 7] * 2)] * 3
    assert answers(ours.generate(prompts, params)) == answers(llm.generate(prompts, params))
    assert traffic["largest"] < ROW_BYTES and traffic["pick"]
    params[1].logprobs = 0
    assert answers(ours.generate(prompts, params)) == answers(llm.generate(prompts, params))
    assert ROW_BYTES <= traffic["largest"] < (6 if config else 2) * ROW_BYTES


def test_a_grammar_among_more_rows_than_the_device_keeps(llama, llm):
    grammar = StructuredOutputsParams(regex="[a-c]{9}")
    params = SamplingParams(n=66, seed=1, max_tokens=2, structured_outputs=grammar)
    ours = LLM(llama, max_num_seqs=66, **ON_GPU)
    assert answers(ours.generate(ids([5]), params)) == answers(llm.generate(ids([5]), params))


def test_a_model_whose_positions_are_an_input(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "MULTI_STEP_SECONDS", 1e4)
    folder = tiny.make_checkpoint(tmp_path, "opt", ffn_dim=107, word_embed_proj_dim=72, head_dim=12)
    expected = answers(LLM(folder).generate(ids([5, 9]), greedy(6)))
    for config in (None, {"model": folder, "adaptive": False}):
        ours = LLM(folder, speculative_config=config, **ON_GPU)
        assert answers(ours.generate(ids([5, 9]), greedy(6))) == expected
    assert tiny.metrics_of(ours)["spec_decode_num_accepted_tokens"]


def test_parameters_that_rule_out_every_token(llama, llm):
    params = SamplingParams(allowed_token_ids=[7], stop_token_ids=[7], min_tokens=1)
    for each in (LLM(llama, **ON_GPU), llm):
        assert "rule out every token" in each.generate(ids([5]), params)[0].outputs[0].stop_reason


@pytest.mark.parametrize("name", ["llama3", "qwen3_5", "gemma3"])
@pytest.mark.sweep("qwen3_5")
def test_several_tokens_in_a_launch_end_at_any_stop(name, tmp_path, traffic, monkeypatch):
    monkeypatch.setattr(cuda, "MULTI_STEP_SECONDS", 1e4)
    folder = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[name])
    ours, theirs = LLM(folder, **ON_GPU), LLM(folder)
    prompts = [ids(tiny.random_tokens(length)) for length in (5, 11)]
    params = [SamplingParams(seed=n, top_k=50, max_tokens=24, ignore_eos=True) for n in (1, 2)]
    tokens = theirs.generate(prompts[0], params[0])[0].outputs[0].token_ids
    params[0].stop_token_ids = [tokens[9]]
    found, expected = (each.generate(prompts, params) for each in (ours, theirs))
    assert answers(found) == answers(expected) and found[0].outputs[0].finish_reason == "stop"
    assert traffic["step"] == traffic["downloads"] <= 5
    later = ids([*prompts[1]["prompt_token_ids"], *found[1].outputs[0].token_ids, 4])
    found, expected = (each.generate(later, greedy(1, logprobs=0)) for each in (ours, theirs))
    assert answers(found) == answers(expected) and found[0].num_cached_tokens
