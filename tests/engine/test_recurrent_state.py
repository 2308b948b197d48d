"""Prefix hits, drafts, preemption, samples and beams leave a hybrid's answers as they are."""

import json

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Oracle
from strategies import engine_options, requests
from tiny import answers, greedy, ids, is_idle, metrics_of, random_tokens, runner_of

from forerun import LLM, BeamSearchParams, SamplingParams
from forerun.backends.step import Span, StateUse, Step
from forerun.cli.main import main
from forerun.evaluation import quality


@pytest.fixture(scope="module", params=["qwen3_5", "nemotron_h"])
def hybrid(request, tmp_path_factory):
    options = tiny.HYBRID_FAMILIES[request.param] | {"max_position_embeddings": 8192}
    return tiny.make_checkpoint(tmp_path_factory.mktemp("hybrid"), **options)


def poisoned(llm):
    runner_of(llm).backend.states[:] = np.nan
    return llm


@pytest.mark.sweep("qwen")
def test_any_mix(hybrid):
    alone = LLM(hybrid, enable_prefix_caching=False, max_num_seqs=1)

    @settings(max_examples=40)
    @given(st.lists(requests(), min_size=1, max_size=5), engine_options(), st.integers(0, 3))
    def check(mix, options, drafts):
        prompts, params = map(list, zip(*mix, strict=True))
        plain = alone.generate(prompts, params)
        configs = [
            {"model": hybrid},
            {"proposer": Oracle(plain, lambda at: at % 7)},
            {"method": "lookahead"},
        ]
        config = configs[drafts - 1] | {"adaptive": False} if drafts else None
        llm = poisoned(LLM(hybrid, speculative_config=config, **options))
        for _ in range(2):
            assert answers(llm.generate(prompts, params)) == answers(plain)
        assert is_idle(llm)

    check()


@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_a_rejection_at_every_place_of_a_draft(hybrid, backend):
    prompt, params = ids(random_tokens(21)), greedy(160, logprobs=0 if backend == "cpu" else None)
    plain = LLM(hybrid, backend=backend).generate(prompt, params)
    wrong = set(np.cumsum(range(1, 18)))
    config = {"proposer": Oracle(plain, lambda at: at not in wrong), "adaptive": False}
    llm = LLM(hybrid, backend=backend, speculative_config=config | {"num_speculative_tokens": 40})
    assert answers(llm.generate(prompt, params)) == answers(plain)
    assert metrics_of(llm)["spec_decode_num_accepted_tokens"] > 120
    longer = ids(plain[0].prompt_token_ids + plain[0].outputs[0].token_ids)
    found = llm.generate(longer, params)
    assert answers(found) == answers(LLM(hybrid, backend=backend).generate(longer, params))
    assert found[0].num_cached_tokens >= 160


def test_a_hybrid_drafts_for_itself(hybrid):
    config = {"model": hybrid, "quantization": "none", "adaptive": False}
    llm = LLM(
        hybrid,
        speculative_config=config | {"num_speculative_tokens": 30},
        max_num_batched_tokens=32,
    )
    counts = llm.generate(ids(random_tokens(100)), greedy(81))[0].outputs[0].spec_decode_metrics
    assert counts.num_accepted_tokens == counts.num_draft_tokens == 75


def test_what_a_prompt_reads_again(hybrid):
    llm, plain = poisoned(LLM(hybrid)), LLM(hybrid, enable_prefix_caching=False)

    def read(tokens, params=None):
        params = params or greedy(1, logprobs=1)
        results = llm.generate(ids(tokens), params)
        assert answers(results) == answers(plain.generate(ids(tokens), params))
        return len(tokens) - results[0].num_cached_tokens, results[0].outputs[0].token_ids

    assert [read(random_tokens(90, 9))[0] for _ in range(2)] == [90, 10]
    turn, new = random_tokens(4001), random_tokens(30, 1)
    _, answer = read(turn, greedy(100))
    assert read(turn + answer + new)[0] <= 30 + 16
    assert read(turn[:-3] + answer[70:] + new)[0] <= 60 + 24  # The template drops the reasoning.
    assert read(turn[:3900] + new)[0] <= 30 + 256  # an edit
    shared = [read(turn[:1000] + random_tokens(30, seed))[0] for seed in (2, 3)]  # a system prompt
    assert shared[0] <= 30 + 256 and shared[1] <= 30 + 16


def test_samples_and_beams_read_the_prompt_once(hybrid, monkeypatch):
    llm, prompt, rows = poisoned(LLM(hybrid)), ids(random_tokens(700)), []
    run = runner_of(llm).backend.run
    monkeypatch.setattr(
        runner_of(llm).backend,
        "run",
        lambda step: rows.extend(t for s in step.spans for t in s.tokens) or run(step),
    )
    llm.generate(prompt, SamplingParams(n=4, seed=0, max_tokens=1))
    assert len(rows) <= 700 + 3 * 16
    rows.clear()
    beams = llm.beam_search(prompt, BeamSearchParams(3, 20, ignore_eos=True))[0].sequences
    assert len(rows) <= 16 + 3 * 20
    for beam in beams:
        scores = llm.generate(ids(beam.tokens), greedy(1, prompt_logprobs=0))[0].prompt_logprobs
        assert beam.cum_logprob == sum(
            scores[at][beam.tokens[at]].logprob for at in range(700, 720)
        )


def test_snapshots_keep_within_the_budget(hybrid):
    budget = 5 * 4 * runner_of(LLM(hybrid)).model.graph.state_floats
    llm = LLM(hybrid, kv_cache_memory_bytes=budget, max_model_len=600)
    runner, prompts = runner_of(llm), [ids(random_tokens(550, seed)) for seed in range(6)]
    assert runner.backend.states.nbytes + runner.backend.cache.nbytes <= budget
    assert answers(llm.generate(prompts, greedy(20))) == answers(
        LLM(hybrid).generate(prompts, greedy(20))
    )
    assert is_idle(llm) and llm.generate(prompts[0], greedy(1))[0].num_cached_tokens < 544


@pytest.mark.parametrize(
    "state",
    [
        None,
        (0, 10**6, 40, 60),
        (-2, 0, 40, 60),
        (0, 1, 39, 60),
        (0, 0, 20, 60),
        (0, 0, 40, 41),
        (0, 0, 40, 61),
        (0, 0, 40, 60, [(61, 1)]),
        (0, 0, 40, 60, [(50, -1)]),
    ],
)
def test_the_core_refuses_a_state_that_does_not_fit(hybrid, state):
    span = Span((5,) * 20, 40, [range(4)], 1, state=state and StateUse(*state))
    with pytest.raises(ValueError, match=r"state|snapshot"):
        runner_of(LLM(hybrid)).backend.run(Step((span,)))


def test_bench_and_perplexity_run(hybrid, tmp_path, capsys):
    words = ["--measure", "turn,drafts", "--context-tokens", "300", "--rounds", "2"]
    assert main(["bench", str(hybrid), *words, "--json", str(tmp_path / "out.json")]) == 0
    figures = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert all(figures[key]["forerun"]["ratio"]["median"] > 0 for key in ("turn", "drafts"))
    assert "second turn" in capsys.readouterr().out
    llm, tokens = poisoned(LLM(hybrid, max_num_batched_tokens=32)), random_tokens(100)
    scored = np.concatenate(list(quality.scorer_of(runner_of(llm))(tokens, 40)))
    assert tiny.same_bits(scored, tiny.logits_of(LLM(hybrid), tokens)[40:])


def test_an_edit_is_cheap_in_a_pool_that_old_chats_have_filled(hybrid):
    llm, prompt = LLM(hybrid, max_model_len=2048, max_num_seqs=2), random_tokens(2000)
    for seed in range(runner_of(llm).state_pool.num_pages):
        llm.generate(ids(random_tokens(40, seed + 1)), greedy(20))
    llm.generate(ids(prompt), greedy(1))
    edited = llm.generate(ids([*prompt[:1500], 7, 8, 9, *prompt[1500:]]), greedy(1))[0]
    assert edited.num_cached_tokens > 1500 - 256
