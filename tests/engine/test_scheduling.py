"""However requests are batched, cached or preempted, each gets the answer that it gets alone."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import engine_options, requests
from tiny import answers, ids, is_idle, metrics_of, random_tokens

from forerun import LLM, SamplingParams
from forerun.llm import engine_of


@pytest.fixture(scope="module")
def alone(llama):
    llm = LLM(llama, quantization="q8_0", enable_prefix_caching=False, max_num_seqs=1)
    return lambda prompts, params: answers(llm.generate(prompts, params))


@settings(max_examples=60)
@given(st.lists(requests(), min_size=1, max_size=6), engine_options())
def test_any_mix(llama, alone, mix, options):
    prompts, params = map(list, zip(*mix, strict=True))
    llm = LLM(llama, quantization="q8_0", **options)
    expected = alone(prompts, params)
    assert answers(llm.generate(prompts, params)) == expected
    assert answers(llm.generate(prompts, params)) == expected  # now from the prefix cache
    assert is_idle(llm)


def test_preemption(llama, alone):
    prompts = [ids(random_tokens(20, seed)) for seed in range(5)]
    params = SamplingParams(
        seed=3, max_tokens=70, ignore_eos=True, frequency_penalty=0.5, logprobs=2, prompt_logprobs=1
    )
    llm = LLM(llama, quantization="q8_0", num_gpu_blocks_override=8, max_model_len=128)
    assert answers(llm.generate(prompts, params)) == alone(prompts, params)
    assert metrics_of(llm)["num_preemptions"] >= 3


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16), (32, 16), (33, 32)])
def test_prefix_hits_around_a_page(llama, alone, length, cached):
    llm, tokens = LLM(llama, quantization="q8_0"), random_tokens(40)
    llm.generate(ids(tokens), tiny.greedy(1))
    params = tiny.greedy(5, logprobs=3)
    results = llm.generate(ids(tokens[:length]), params)
    assert results[0].num_cached_tokens == cached
    assert answers(results) == alone(ids(tokens[:length]), params)

    params = tiny.greedy(5, prompt_logprobs=2)
    results = llm.generate(ids(tokens[:length]), params)
    assert len(results[0].prompt_logprobs) == length
    assert answers(results) == alone(ids(tokens[:length]), params)

    llm.reset_prefix_cache()
    assert llm.generate(ids(tokens), tiny.greedy(1))[0].num_cached_tokens == 0


def test_a_page_is_known_by_all_tokens_before_it(llama):
    llm, shared = LLM(llama), random_tokens(17)
    llm.generate(ids(random_tokens(16, 1) + shared), tiny.greedy(1))
    assert (
        llm.generate(ids(random_tokens(16, 2) + shared), tiny.greedy(1))[0].num_cached_tokens == 0
    )


def test_requests_join_as_others_leave(llama):
    llm = LLM(llama, max_num_seqs=2)
    llm.generate([ids([5]), ids([6]), ids([7])], [tiny.greedy(20), tiny.greedy(5), tiny.greedy(15)])
    assert metrics_of(llm)["steps"] == 20


def test_a_request_that_can_never_fit_is_refused(llama, caplog):
    with pytest.raises(ValueError, match="room for 32 tokens, but max_model_len is 100"):
        LLM(llama, num_gpu_blocks_override=2, max_model_len=100)
    llm = LLM(llama, num_gpu_blocks_override=2)
    assert "lowered from 1024 to 32" in caplog.text
    with pytest.raises(ValueError, match=r"32 tokens, .* max_model_len \(32\)"):
        llm.generate(ids(random_tokens(32)))
    output = llm.generate(ids(random_tokens(30)), tiny.greedy(None))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (2, "length")


def test_a_long_prompt_holds_up_no_stream(llama):
    llm = LLM(llama, max_num_batched_tokens=16)
    engine = engine_of(llm)
    short, long = (
        engine.inputs.request(engine.inputs.prompt(ids(random_tokens(length))), tiny.greedy(50))
        for length in (3, 600)
    )
    engine.add_requests([short, long])
    for step in range(1, 41):
        engine.step()
        assert short.metrics.num_generation_tokens == step
    assert not long.metrics.num_generation_tokens
