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
    return engine_of(llm)._speculation.coordinator.sources[0].proposer.runner


def acceptance(llm):
    metrics = metrics_of(llm)
    return metrics["spec_decode_num_accepted_tokens"] / metrics["spec_decode_num_draft_tokens"]


@settings(max_examples=40)
@given(st.lists(requests(), min_size=1, max_size=5), engine_options())
@pytest.mark.sweep()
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
    proposer, seen = engine_of(llm)._speculation.coordinator.sources[0].proposer, []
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


def test_it_stops_where_a_further_token_would_not_pay(llama, tmp_path):
    """On this clock all steps take a second, and each draft token a tenth of one."""

    def lengths_with(draft):
        llm = LLM(llama, speculative_config={"model": draft, "quantization": "none"})
        drafter, now, lengths = engine_of(llm)._speculation.coordinator, [0.0], []
        source, backend = drafter.sources[0], tiny.runner_of(llm).backend
        propose, run = source.proposer.propose, backend.run

        def unlimited(contexts, _):
            (made,) = propose(contexts, [7])
            lengths.append(len(made.tokens))
            now[0] += lengths[-1] / 10
            return [made]

        backend.run = lambda step: (now.append(now.pop() + 1), run(step))[1]
        source.proposer.propose, source.prefill, drafter.clock = unlimited, None, lambda: now[0]
        llm.generate(PROMPTS[0], greedy(90))
        return lengths[4:]

    assert set(lengths_with(tiny.make_checkpoint(tmp_path, seed=1))) <= {1, 2}
    assert max(lengths_with(llama)) > 2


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
