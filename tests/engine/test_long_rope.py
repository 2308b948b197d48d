"""LongRoPE's factors follow the position: short within the original context, and long past it."""

import ggufs
import numpy as np
import pytest
import scripted
import tiny
import torch
from tiny import answers, greedy, ids, is_idle, metrics_of, random_tokens

from forerun import LLM, BeamSearchParams

LIMIT = 64  # the original context
PROMPTS = [ids(random_tokens(length)) for length in (40, 63, 64, 65, 100)]
PARAMS = greedy(35, logprobs=2, prompt_logprobs=1)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("phi"), **tiny.FAMILIES["phi3"])


@pytest.fixture(scope="module")
def alone(phi):
    return LLM(phi, enable_prefix_caching=False, max_num_seqs=1).generate(PROMPTS, PARAMS)


def test_each_position_scores_as_transformers_does_on_the_tokens_before_it(phi, alone):
    reference = tiny.reference_model(phi)
    for result in alone:
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        with torch.inference_mode():  # transformers goes by the length of its input.
            short, long = (
                reference(torch.tensor([each])).logits[0].log_softmax(-1).numpy()
                for each in (tokens[:LIMIT], tokens)
            )
        assert np.abs(short - long[:LIMIT]).max() > 0.5
        scores = result.prompt_logprobs[1:] + result.outputs[0].logprobs
        found = [each[token].logprob for each, token in zip(scores, tokens[1:], strict=True)]
        expected = np.concatenate([short, long[LIMIT:]])[np.arange(len(found)), tokens[1:]]
        np.testing.assert_allclose(found, expected, atol=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_model_len": 140, "num_gpu_blocks_override": 9},
        {"max_num_batched_tokens": 7, "block_size": 48},
    ],
)
def test_batches_prefix_hits_and_preemption_change_nothing(phi, alone, options):
    llm = LLM(phi, **options)
    assert answers(llm.generate(PROMPTS, PARAMS)) == answers(alone)
    for _ in range(2):  # Without prompt_logprobs, it takes pages of both kinds from the cache.
        outputs = [each.outputs for each in llm.generate(PROMPTS, greedy(35, logprobs=2))]
        assert outputs == [each.outputs for each in alone]
    assert is_idle(llm)


def test_max_model_len_and_the_kind_of_file_change_nothing(phi, alone, tmp_path):
    expected = alone[0].outputs[0].token_ids
    short = LLM(phi, max_model_len=LIMIT).generate(PROMPTS[0], greedy(24))[0]
    assert short.outputs[0].token_ids == expected[:24]
    llm = LLM(ggufs.convert(phi, tmp_path / "model.gguf"))
    assert llm.generate(PROMPTS[0], greedy(35))[0].outputs[0].token_ids == expected


def test_a_sequence_is_read_again_once(phi):
    llm, rows = LLM(phi), []
    backend = tiny.runner_of(llm).backend
    run = backend.run
    backend.run = lambda step: rows.append(len(step.spans[0].tokens)) or run(step)
    llm.generate(ids(random_tokens(62)), greedy(6))
    assert rows == [62, 1, 1, 65, 1, 1]
    assert metrics_of(llm)["num_preemptions"] == 0


@pytest.mark.parametrize("method", ["oracle", "draft_model"])
def test_drafts_stop_at_the_crossing(phi, alone, method):
    config = {"proposer": scripted.Oracle(alone)}
    if method == "draft_model":
        config = {"model": phi, "quantization": "none"}
    llm = LLM(phi, speculative_config=config | {"adaptive": False, "num_speculative_tokens": 5})
    assert answers(llm.generate(PROMPTS, PARAMS)) == answers(alone)
    metrics = metrics_of(llm)
    assert metrics["spec_decode_num_accepted_tokens"] == metrics["spec_decode_num_draft_tokens"] > 0


def test_beams_cross_too(phi):
    llm = LLM(phi)
    best = llm.beam_search(ids(random_tokens(60)), BeamSearchParams(3, 9, True))[0].sequences[0]
    scores = llm.generate(ids(best.tokens), greedy(1, prompt_logprobs=0))[0].prompt_logprobs
    total = sum(
        each[token].logprob for each, token in zip(scores[60:], best.tokens[60:], strict=True)
    )
    assert best.cum_logprob == pytest.approx(total, abs=1e-9)
