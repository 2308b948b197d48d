"""Whatever is drafted, the tokens and the logprobs' bits are those of plain decoding."""

from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scripted import Nonsense, Oracle
from strategies import engine_options, requests
from tiny import answers, greedy, ids, is_idle, metrics_of

from forerun import LLM, SamplingParams
from forerun.llm import engine_of
from forerun.outputs import SpecDecodeMetrics
from forerun.speculation import Proposer

PROMPT = ids(tiny.random_tokens(20))
# In a small cache, these are sure to be preempted and drafted for, which random ones are not.
CROWD = [
    (ids(tiny.random_tokens(30, seed, 12)), greedy(70, allowed_token_ids=list(range(2, 12))))
    for seed in range(5)
]


def pinned(folder, proposer, length=5, **options):
    config = {"proposer": proposer, "num_speculative_tokens": length, "adaptive": False}
    return LLM(folder, speculative_config=config, **options)


CONFIGS = {
    "ngram": lambda *_: {"method": "ngram", "prompt_lookup_min": 1},
    "suffix": lambda *_: {"method": "suffix"},
    "lookahead": lambda *_: {"method": "lookahead"},
    "auto": lambda *_: {"method": "auto", "prompt_lookup_max": 3},
    "draft_model": lambda folder, _: {"model": folder, "quantization": "q4_0"},
    "mlp_speculator": lambda folder, _: {
        "model": tiny.make_speculator(folder.parent / "speculator"),
        "skip_model_check": True,
        "num_speculative_tokens": 3,
    },
    "always right": lambda _, plain: {"proposer": Oracle(plain)},
    "always wrong": lambda _, plain: {"proposer": Oracle(plain, lambda _: False)},
    "right at times": lambda _, plain: {"proposer": Oracle(plain, lambda at: at % 5)},
    "nonsense": lambda *_: {"proposer": Nonsense()},
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.sweep("auto", "at times", "nonsense")
def test_any_mix(llama, llm, name, caplog, monkeypatch):
    monkeypatch.setattr("forerun.speculation.source.MOST_MISSES", 10**9)  # Drafters are random.
    totals = Counter()

    @settings(max_examples=40)
    @given(
        st.lists(requests(), min_size=1, max_size=5),
        engine_options(),
        st.integers(1, 20),
        st.booleans(),
    )
    @example(CROWD, {"max_model_len": 112, "num_gpu_blocks_override": 7}, 5, False)
    def check(mix, options, length, adaptive):
        prompts, params = map(list, zip(*mix, strict=True))
        plain = llm.generate(prompts, params)
        config = {"num_speculative_tokens": length, "adaptive": adaptive}
        fast = LLM(llama, speculative_config=config | CONFIGS[name](llama, plain), **options)
        for _ in range(2):  # The second time, caches hit and proposers have seen the answers.
            assert answers(fast.generate(prompts, params)) == answers(plain)
        assert is_idle(fast)
        totals.update(metrics_of(fast))

    check()
    assert not caplog.text
    assert totals["spec_decode_num_draft_tokens"] > 300 and totals["num_preemptions"]
    assert (totals["spec_decode_num_accepted_tokens"] > 0) == (name != "always wrong")


def test_a_right_draft_saves_steps_and_is_counted(llama, llm):
    plain = llm.generate(PROMPT, greedy(31))
    fast = pinned(llama, Oracle(plain))
    output = fast.generate(PROMPT, greedy(31))[0].outputs[0]
    assert output.spec_decode_metrics == SpecDecodeMetrics(5, 25, 25)
    assert metrics_of(fast)["steps"] == 1 + 5
    assert metrics_of(fast)["spec_decode_num_accepted_tokens"] == 25
    assert plain[0].outputs[0].spec_decode_metrics is None


@pytest.mark.parametrize("kind", ["stop_token_ids", "stop", "EOS"])
def test_a_stop_inside_an_accepted_run_ends_every_count(llama, llm, kind):
    letters = llm.get_tokenizer().convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    fields = {"allowed_token_ids": letters, "frequency_penalty": 2, "logprobs": 1}
    whole = llm.generate(PROMPT, greedy(31, **fields))
    fast, fourth = pinned(llama, Oracle(whole), length=20), whole[0].outputs[0].token_ids[3]
    stops = {"stop_token_ids": [fourth], "stop": whole[0].outputs[0].text[2:4]}
    if kind == "EOS":
        engine_of(fast).inputs.eos_tokens = frozenset([fourth])
    params = greedy(31, **fields, **{kind: stops[kind]} if kind in stops else {"ignore_eos": False})
    result = fast.generate(PROMPT, params)[0]
    output = result.outputs[0]
    assert len(output.token_ids) == len(output.logprobs) == 4
    assert output.spec_decode_metrics == SpecDecodeMetrics(1, 3, 3)
    assert result.metrics.num_generation_tokens == metrics_of(fast)["generation_tokens"] == 4


def test_drafting_stops_at_the_end_of_the_context(llama, llm):
    plain = llm.generate(PROMPT, greedy(40))
    fast = pinned(llama, Oracle(plain), length=30, max_model_len=32, num_gpu_blocks_override=2)
    output = fast.generate(PROMPT, greedy(None))[0].outputs[0]
    assert output.token_ids == plain[0].outputs[0].token_ids[:12]
    assert output.spec_decode_metrics == SpecDecodeMetrics(1, 10, 10)


def test_one_step_mixes_draft_lengths(llama, llm):
    class Uneven(Oracle):
        def draft(self, context, limit):
            return super().draft(context, limit)[: context.tokens[0] - 2]

    prompts = [ids([2, 9]), ids([3, 9]), ids([6, 9])]
    fast = pinned(llama, Uneven(llm.generate(prompts, greedy(11))))
    counts = [each.outputs[0].spec_decode_metrics for each in fast.generate(prompts, greedy(11))]
    assert [(each.num_drafts, each.num_accepted_tokens) for each in counts] == [
        (0, 0),
        (5, 5),
        (2, 8),
    ]


def test_rejected_tokens_never_enter_the_prefix_cache(llama, llm):
    class Constant(Proposer):
        def propose(self, contexts, limits):
            return [[9] * limit for limit in limits]

    fast = pinned(llama, Constant(), length=40)
    stream = fast.stream(PROMPT, greedy(99))
    first = next(stream).outputs[0].token_ids
    next(stream)
    stream.close()
    longer = ids(PROMPT["prompt_token_ids"] + first + [9] * 40)
    result = fast.generate(longer, greedy(3, logprobs=1))
    assert result[0].num_cached_tokens == 16
    assert answers(result) == answers(llm.generate(longer, greedy(3, logprobs=1)))


def test_samples_follow_the_distribution_of_the_model(llama):
    """Of the second and third tokens together, which a draft model is asked for."""
    allowed, draws = [4, 5, 6], 4000
    config = {"model": llama, "quantization": "q4_0", "adaptive": False}
    fast = LLM(llama, speculative_config=config)
    params = SamplingParams(n=draws, seed=0, max_tokens=4, allowed_token_ids=allowed, temperature=2)
    outputs = fast.generate(ids([7, 8]), params)[0].outputs
    counts = Counter(tuple(output.token_ids[:3]) for output in outputs)
    metrics = metrics_of(fast)
    assert (
        0.5
        < metrics["spec_decode_num_accepted_tokens"] / metrics["spec_decode_num_draft_tokens"]
        < 1
    )

    paths = torch.cartesian_prod(*[torch.tensor(allowed)] * 3)
    with torch.inference_mode():
        tokens = torch.cat([torch.tensor([[7, 8]] * len(paths)), paths], dim=1)
        logits = tiny.reference_model(llama)(tokens).logits[:, 1:4, allowed]
    chances = (logits / 2).softmax(2).gather(2, paths[..., None] - 4).prod(1)[:, 0].numpy()
    found = np.array([counts[tuple(path)] for path in paths.tolist()])
    assert ((found - draws * chances) ** 2 / (draws * chances)).sum() < 54  # 26 degrees, p = 0.001


@pytest.mark.parametrize("drafts", [lambda _: 1 / 0, lambda _: None, lambda _: [], lambda _: [7]])
def test_a_proposer_that_fails_is_dropped(llama, llm, caplog, drafts):
    class Faulty(Proposer):
        def propose(self, contexts, limits):
            return drafts(contexts)

    found = pinned(llama, Faulty()).generate(PROMPT, greedy(9))
    assert answers(found) == answers(llm.generate(PROMPT, greedy(9)))
    assert caplog.text.count("the proposer Faulty failed") == 1


def test_a_proposer_hears_of_each_step_and_of_the_end(llama, llm):
    events = []

    class Listener(Oracle):
        def observe(self, context, verdict):
            assert len(verdict.predictions) == len(verdict.draft) + 1
            events.append((len(context.tokens), verdict.num_accepted))

        def release(self, context):
            events.append(len(context.tokens))

    fast = pinned(llama, Listener(llm.generate(PROMPT, greedy(9)), lambda at: at != 3))
    fast.generate(PROMPT, greedy(9))
    assert events == [(24, 2), (29, 4), 29]
    stream = fast.stream(PROMPT, greedy(9))
    next(stream), next(stream), stream.close()
    assert events[3:] == [(24, 2), 24]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "must be a dict"),
        ({"method": "eagle"}, "must be one of auto, ngram"),
        ({"num_speculative_token": 3}, "no key 'num_speculative_token'"),
        ({"num_speculative_tokens": 0}, "num_speculative_tokens must be"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "window_size": 3}, "ngram does not take window_size"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 3}, "prompt_lookup_min .* from 1 to 3"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": "x"}, "prompt_lookup_max must be"),
        ({"suffix_decoding_min_token_prob": 2}, "suffix_decoding_min_token_prob must be"),
        ({"proposer": Proposer}, "must be an object"),
        ({"model": "./absent"}, "does not exist"),
    ],
)
def test_a_bad_config(llama, config, message):
    with pytest.raises(ValueError, match=message):
        LLM(llama, speculative_config=config)
