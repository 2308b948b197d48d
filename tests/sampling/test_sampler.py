from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from forerun import SamplingParams, native
from forerun.sampling.sampler import Sampler

LOGITS = (np.random.default_rng(0).standard_normal(77) * 2).astype(np.float32)


def their_probabilities(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(float(temperature)),
            transformers.MinPLogitsWarper(min_p),
            transformers.TopKLogitsWarper(top_k or len(logits)),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    return warpers(None, torch.tensor(logits[None], dtype=torch.float64))[0].softmax(0).numpy()


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 3, "top_k": 9},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"temperature": 2, "min_p": 0.1, "top_k": 30, "top_p": 0.8},
    ],
)
@pytest.mark.parametrize("varied", ["seed", "index", "position"])
def test_draws_follow_the_distribution(filters, varied):
    params, draws = SamplingParams(**filters), 8000
    fixed = Sampler(params, 5, 0)
    draw = {
        "seed": lambda i: Sampler(params, i, 0).pick(LOGITS, [], 0),
        "index": lambda i: fixed.pick(LOGITS, [], i),
        "position": lambda i: fixed.pick(LOGITS, range(i), 0),
    }[varied]
    counts = np.bincount([draw(i) for i in range(draws)], minlength=len(LOGITS))
    expected = draws * their_probabilities(LOGITS, **filters)
    assert not counts[expected == 0].any()
    common = expected > 5
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 4.5 * np.sqrt(2 * common.sum())


def test_the_tail_of_a_large_vocabulary_is_drawn():
    logits = np.zeros(150_000, np.float32)
    logits[7] = np.log(150_000)  # as likely as all others together
    sampler = Sampler(SamplingParams(), 0, 0)
    counts = Counter(sampler.pick(logits, [], index) for index in range(2000))
    assert 900 < counts[7] < 1100 and len(counts) > 890


@given(st.integers(0, 1 << 64), st.floats(0.05, 5), st.floats(0.05, 1), st.integers(0, 400))
def test_every_instruction_set_draws_alike(seed, temperature, top_p, top_k):
    logits = np.random.default_rng(seed).standard_normal(1501).astype(np.float32).round(1)
    results = set()
    for isa in map(native.core().Isa, native.core().supported_isas()):
        token = isa.sample(logits, temperature, 0.01, top_k, top_p, seed % (1 << 64), 0, 0)
        results.add((token, *isa.logprobs(logits, token, 3)))
    assert len(results) == 1


def test_ties_go_to_the_lowest_id():
    logits = np.array([0, 2, 1, 2, 2], np.float32)
    assert Sampler(SamplingParams(temperature=0), 0, 0).pick(logits, [], 0) == 1
    sampler = Sampler(SamplingParams(top_k=2), 0, 0)
    assert {sampler.pick(logits, [], index) for index in range(99)} == {1, 3}


def test_logprobs():
    entries = Sampler(SamplingParams(), 0, 0).logprobs(LOGITS, 5, 3)
    expected, order = (
        torch.tensor(LOGITS).double().log_softmax(0).numpy(),
        np.argsort(-LOGITS).tolist(),
    )
    assert [token for token, _, _ in entries] == [5, *order[:3]]
    for token, logprob, rank in entries:
        assert (logprob, rank) == (pytest.approx(expected[token], abs=1e-6), order.index(token) + 1)


@given(st.lists(st.integers(0, 76), max_size=60), st.lists(st.integers(0, 76), max_size=60))
def test_penalties_follow_bias_and_see_their_own_tokens(prompt, output):
    params = SamplingParams(
        temperature=0,
        logit_bias={3: 4.0},
        repetition_penalty=1.7,
        frequency_penalty=-0.6,
        presence_penalty=0.9,
    )
    expected = LOGITS.astype(float)
    expected[3] += 4
    for token in set(prompt + output):
        expected[token] *= 1 / 1.7 if expected[token] > 0 else 1.7
    for token, count in Counter(output).items():
        expected[token] -= -0.6 * count + 0.9
    assert Sampler(params, 0, len(prompt)).pick(LOGITS, prompt + output, 0) == expected.argmax()


def test_masks():
    best, second, third = np.argsort(-LOGITS)[:3].tolist()
    assert Sampler(SamplingParams(allowed_token_ids=[4]), 0, 0).pick(LOGITS, [], 0) == 4
    sampler = Sampler(SamplingParams(temperature=0), 0, 0, banned_runs=[[best], [8, 9, second]])
    assert sampler.pick(LOGITS, [7, 9], 0) == second
    assert sampler.pick(LOGITS, [8, 9], 0) == third


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "n": [0, 1.5, True],
        "temperature": [-1, float("nan"), float("inf"), "1", None, 10**400],
        "top_p": [0, 1.1],
        "top_k": [-2, 2.5],
        "min_p": [-0.1, 2],
        "seed": [1 << 64, "x"],
        "presence_penalty": [2.1],
        "frequency_penalty": [-2.1],
        "repetition_penalty": [0],
        "max_tokens": [0],
        "min_tokens": [-1, 17],
        "stop": ["", [""], [3], 3],
        "stop_token_ids": [[-1], 3, "12"],
        "ignore_eos": ["no"],
        "logprobs": [-2],
        "logit_bias": [{"x": 1}, {1: float("nan")}, [1]],
        "allowed_token_ids": [[]],
        "bad_words": [[""]],
    }.items(),
)
def test_a_bad_value_names_its_field(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            SamplingParams(**{name: value})
