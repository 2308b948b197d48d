"""Pages behind a sliding window are freed, and no answer changes for it."""

import json

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import engine_options, requests
from tiny import answers, greedy, ids, is_idle, random_tokens, runner_of

from forerun import LLM, BeamSearchParams, SamplingParams
from forerun.cache.sizing import most_held, size_cache
from forerun.config.arguments import EngineArgs
from forerun.graph.caches import CacheGroup, KvCache


@pytest.fixture(scope="module", params=["gemma3", "mistral"])
def windowed(request, tmp_path_factory):
    """One model has windowed and full layers, and the other only windowed ones."""
    options = tiny.FAMILIES[request.param] | {"sliding_window": 19}
    return tiny.make_checkpoint(tmp_path_factory.mktemp("windowed"), **options)


def assert_greedy(llm, results):
    """The backend alone, with every page in place, is the independent check."""
    for result in results:
        output, length = result.outputs[0].token_ids, len(result.prompt_token_ids)
        logits = tiny.logits_of(llm, result.prompt_token_ids + output[:-1])
        assert logits[length - 1 :].argmax(1).tolist() == output


@pytest.mark.parametrize("backend", ["cpu", "eager", "toychip"])
def test_freed_pages_are_never_read(windowed, backend):
    llm = LLM(windowed, backend=backend, max_num_batched_tokens=8, max_model_len=400)
    results = llm.generate([ids(random_tokens(150, seed)) for seed in range(2)], greedy(40))
    assert_greedy(LLM(windowed, backend=backend), results)
    assert is_idle(llm)


def test_a_sequence_holds_one_window(windowed):
    llm = LLM(windowed, max_num_batched_tokens=16)
    pool = runner_of(llm).pools[-1]
    held = [pool.num_pages - pool.num_free for _ in llm.stream(ids(random_tokens(600)), greedy(99))]
    assert max(held) == 3


def test_any_mix(windowed):
    alone = LLM(windowed, enable_prefix_caching=False, max_num_seqs=1)

    @settings(max_examples=25)
    @given(st.lists(requests(), min_size=1, max_size=5), engine_options(), st.booleans())
    def check(mix, options, drafts):
        prompts, params = map(list, zip(*mix, strict=True))
        config = {"model": windowed, "adaptive": False} if drafts else None
        llm = LLM(windowed, speculative_config=config, **options)
        expected = answers(alone.generate(prompts, params))
        for _ in range(2):
            assert answers(llm.generate(prompts, params)) == expected
        assert is_idle(llm)

    check()


def test_a_draft_model_with_a_window_reads_a_long_prompt(windowed):
    config = {"model": windowed, "quantization": "none", "adaptive": False}
    config["num_speculative_tokens"] = 3
    llm = LLM(windowed, speculative_config=config, max_num_batched_tokens=8)
    counts = llm.generate(ids(random_tokens(300)), greedy(41))[0].outputs[0].spec_decode_metrics
    assert counts.num_accepted_tokens == counts.num_draft_tokens >= 27


def test_beams_fork_every_group(windowed):
    prompt, params = ids(random_tokens(70)), BeamSearchParams(3, 20, ignore_eos=True)
    llm = LLM(windowed)
    for beam in llm.beam_search(prompt, params)[0].sequences:
        scores = llm.generate(ids(beam.tokens), greedy(1, prompt_logprobs=0))[0].prompt_logprobs
        logprobs = [scores[at][beam.tokens[at]].logprob for at in range(70, 90)]
        assert beam.cum_logprob == sum(logprobs)


@pytest.fixture(scope="module")
def long_gemma(tmp_path_factory):
    """It has Gemma 3 4B's pattern of layers and its window, and heads of the least size."""
    folder = tmp_path_factory.mktemp("long-gemma")
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 16)
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1)
    config = {"model_type": "gemma3_text", "vocab_size": 333, "num_hidden_layers": 34, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"sliding_window": 1024}))
    return folder


@pytest.mark.sweep()
def test_gemma_at_32000_tokens_takes_under_a_quarter(long_gemma):
    llm, tokens = LLM(long_gemma, load_format="dummy"), random_tokens(32_000)
    first, again = (llm.generate(ids(tokens), greedy(3, logprobs=2)) for _ in range(2))
    assert again[0].num_cached_tokens == 31_984 and answers(again) == answers(first)
    pools = runner_of(llm).pools
    every_position = 32_000 * sum(pool.group.position_bytes for pool in pools)
    assert sum(pool.num_touched * pool.page_bytes for pool in pools) < every_position / 4


def test_prompts_hit_where_they_end_and_where_they_branch(tmp_path):
    options = tiny.FAMILIES["gemma3"] | {"max_position_embeddings": 4096}
    folder = tiny.make_checkpoint(tmp_path, **options)
    llm, plain, shared = LLM(folder), LLM(folder, enable_prefix_caching=False), random_tokens(200)

    def cached(tokens, params):
        results = llm.generate(ids(tokens), params)
        assert answers(results) == answers(plain.generate(ids(tokens), params))
        return results[0].num_cached_tokens

    one = greedy(1, logprobs=1)
    # The first prompt's window has long left the shared part. The second shows that it is shared.
    assert [cached(shared + random_tokens(1500, seed), one) for seed in (1, 2, 3)] == [0, 0, 192]
    prompt, long_answer = (
        random_tokens(100, 4),
        SamplingParams(seed=0, max_tokens=1500, min_tokens=1500),
    )
    assert [cached(prompt, long_answer), cached(prompt, one)] == [0, 96]


@given(
    st.lists(st.sampled_from([0, 20, 500]), min_size=1, unique=True),
    st.integers(1 << 12, 1 << 22),
    st.integers(2, 20_000),
)
def test_one_sequence_always_fits_within_the_budget(windows, budget, context):
    groups = [CacheGroup(window, (KvCache(0, 1, 16, window),)) for window in sorted(windows)]
    config = EngineArgs("m", kv_cache_memory_bytes=budget)
    pages, length, _ = size_cache(config, context, groups, 0, 1 << 30)
    assert 0 < length <= context and 16 * 64 * sum(pages) <= budget
    assert all(most_held(g, length, config) <= n for g, n in zip(groups, pages, strict=True))
