import json

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from strategies import engine_options, requests
from tiny import answers, greedy, ids, metrics_of

from forerun import LLM, SamplingParams
from forerun.llm import engine_of

PROMPTS = [ids(tiny.random_tokens(20 + seed, seed)) for seed in range(4)]


def with_draft(target, draft, **options):
    config = {"model": draft, "quantization": "none", "adaptive": False}
    return LLM(target, speculative_config=config, **options)


def draft_runner(llm):
    return engine_of(llm)._speculation.drafter.sources[0].proposer.runner


def acceptance(llm):
    metrics = metrics_of(llm)
    return metrics["spec_decode_num_accepted_tokens"] / metrics["spec_decode_num_draft_tokens"]


@settings(max_examples=40)
@given(st.lists(requests(), min_size=1, max_size=5), engine_options())
def test_a_copy_of_the_target_is_always_right(llama, mix, options):
    """So its cache is right after hits, preemption and cut drafts, and it shares the noise."""
    llm = with_draft(llama, llama, **options)
    for _ in range(2):
        llm.generate(*map(list, zip(*mix, strict=True)))
    metrics = metrics_of(llm)
    assert metrics["spec_decode_num_accepted_tokens"] == metrics["spec_decode_num_draft_tokens"]
    assert draft_runner(llm).cache_usage == 0


def test_its_cache_is_right_after_rejections(llama):
    config = {"model": llama, "quantization": "q4_0", "adaptive": False}
    llm, alone = LLM(llama, speculative_config=config), LLM(llama, quantization="q4_0")
    proposer, seen = engine_of(llm)._speculation.drafter.sources[0].proposer, []
    proposer.observe = lambda context, verdict: seen.append(
        (context.tokens[: -verdict.num_accepted - 1], verdict.draft)
    )
    llm.generate(PROMPTS, greedy(60))
    assert acceptance(llm) < 0.7
    for tokens, draft in seen:
        assert alone.generate(ids(tokens), greedy(len(draft)))[0].outputs[0].token_ids == draft


def test_it_drafts_for_the_whole_batch_at_once(llama):
    llm, spans = with_draft(llama, llama), []
    backend = draft_runner(llm).backend
    run = backend.run
    backend.run = lambda step: spans.append(len(step.spans)) or run(step)
    llm.generate(PROMPTS, greedy(17))
    assert spans == [4] * 14


def test_it_stops_when_unsure(llama):
    llm = LLM(llama, speculative_config={"model": llama, "quantization": "none"})
    proposer, lengths = engine_of(llm)._speculation.drafter.sources[0].proposer, []
    engine_of(llm)._speculation.drafter.sources[0].reading = None  # It could never afford that.
    propose = proposer.propose
    proposer.propose = lambda contexts, _: [
        lengths.append(len(draft.tokens)) or draft for draft in propose(contexts, [7])
    ]
    llm.generate(PROMPTS[0], greedy(30))
    assert lengths and max(lengths) < 4  # A random model is never sure.


@pytest.fixture(scope="module")
def padded(llama, tmp_path_factory):
    folder = tiny.copy_checkpoint(llama, tmp_path_factory.mktemp("padded") / "m", vocab_size=352)
    tensors = load_file(folder / "model.safetensors")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = tensors[name][[*range(333), *range(19)]]
        tensors[name][333:] *= 1.5  # so that the padding is chosen at times
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("temperature", [0, 1])
def test_vocabularies_that_differ_by_padding(llama, padded, temperature):
    params = SamplingParams(
        temperature=temperature, seed=1, max_tokens=50, ignore_eos=True, repetition_penalty=1.1
    )
    for target, draft in ((llama, padded), (padded, llama)):
        llm, plain = with_draft(target, draft), LLM(target).generate(PROMPTS, params)
        assert answers(llm.generate(PROMPTS, params)) == answers(plain)
        assert acceptance(llm) > 0.15
    assert max(token for result in plain for token in result.outputs[0].token_ids) >= 333


def test_drafting_stops_at_the_end_of_its_context(llama, llm, tmp_path):
    short = tiny.copy_checkpoint(llama, tmp_path / "short", max_position_embeddings=30)
    fast = with_draft(llama, short)
    results = fast.generate(PROMPTS[0], greedy(40))
    assert answers(results) == answers(llm.generate(PROMPTS[0], greedy(40)))
    assert results[0].outputs[0].spec_decode_metrics.num_accepted_tokens == 8


def test_another_tokenizer_is_refused(llama, tmp_path):
    other = tiny.copy_checkpoint(llama, tmp_path / "other")
    definition = json.loads((other / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(ValueError, match=r"another tokenizer .* is 'b' there, and 'a' in"):
        with_draft(llama, other)
