"""The persistent kernel: in Triton's interpreter, or on the GPU that FORERUN_TEST_GPU names.

Nothing here may need the native core or the network.
"""

import dataclasses
import json
import random

import numpy as np
import pytest
import tiny
from on_triton import DEVICE, assert_greedy, load, lookup, oracle
from tiny import (
    answers,
    distance,
    greedy,
    ids,
    is_idle,
    logits_of,
    metrics_of,
    runner_of,
)

from forerun import LLM, SamplingParams
from forerun.backends.eager.attention import PagedAttention
from forerun.backends.recorder import Recorder
from forerun.backends.step import Lookup, MultiStep, PageCopy, Span, Step
from forerun.backends.triton.steps import _scramble
from forerun.graph.variants import PLAIN
from forerun.graph.verifier import verify
from forerun.quantization.formats import FORMATS
from forerun.runner import component
from forerun.speculation.ngram import NgramProposer
from forerun.speculation.protocol import Context

pytest.importorskip("triton")

TOKENS = tiny.random_tokens(20 if DEVICE == "cpu" else 300)
LOOP = [5, 9, 7, 5, 9, 8] * 2


@pytest.fixture(scope="module", params=tiny.ALL_FAMILIES)
def family(request, tmp_path_factory):
    """With windows that a few tokens go past, and few layers."""
    settings = dict(tiny.ALL_FAMILIES[request.param])
    if "sliding_window" in settings:
        settings["sliding_window"] = 11
    if request.param == "gemma3":
        settings |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    if request.param == "gemma4 moe":  # With the usual weights, two experts tie at an early token.
        settings["seed"] = 1
    return tiny.make_checkpoint(tmp_path_factory.mktemp("family"), **settings)


@pytest.mark.sweep("gpt_oss")
def test_every_family_matches_the_oracle(family, monkeypatch):
    """The kernel rounds queries to float16 for the matrix units, so here the oracle does too."""
    mix = PagedAttention.mix
    monkeypatch.setattr(PagedAttention, "mix", lambda s, q, *rest: mix(s, np.float16(q), *rest))
    llm = load(family, max_num_batched_tokens=512)
    backend = runner_of(llm).backend
    backend.cache[:] = backend.scratch[:] = backend.states[:] = float("nan")
    pages = random.Random(0).sample(range(32), 19)
    found = logits_of(llm, TOKENS, len(TOKENS) - 3, pages)
    assert tiny.worst_row(found, logits_of(oracle(family), TOKENS)) < 3e-3


@pytest.mark.sweep("mistral")
def test_every_family_in_a_batch_with_speculation(family):
    llm = load(family, **lookup())
    results = llm.generate([ids(LOOP), ids([3, 4])], [greedy(4), greedy(3)])
    assert [len(each.outputs[0].token_ids) for each in results] == [4, 3]
    assert_greedy(family, results)
    assert is_idle(llm)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.sweep("q4_0", "q6_k", "bfloat16")
def test_every_format(name, tmp_path, monkeypatch):
    monkeypatch.setattr(component, "choose_format", lambda *_: FORMATS[name])
    sizes = {"num_hidden_layers": 1, "intermediate_size": 300, "tie_word_embeddings": True}
    folder = tiny.make_checkpoint(tmp_path, **sizes)
    llms = load(folder, load_format="dummy"), oracle(folder, load_format="dummy")
    for length in (3, 17):  # for both sizes of tile
        found, expected = (logits_of(llm, TOKENS[:length]) for llm in llms)
        assert distance(found, expected) < (1e-3 if name == "float32" else 2e-2)


def test_the_argmax_has_two_stages_and_takes_the_lowest_of_a_tie(tmp_path):
    """A dummy's head repeats a few panels, so each logit comes many times."""
    folder = tiny.make_checkpoint(tmp_path, num_hidden_layers=1, vocab_size=2500)
    backend = runner_of(load(folder, load_format="dummy")).backend
    assert len(backend.program.argmax_parts) == 3
    step = Step((Span((7, 8), 0, [(0,)], 2),), ["logits"])
    result = backend.run(step)
    assert (result.logits[0] == result.logits[0].max()).sum() > 3
    assert result.argmax_ids == result.logits.argmax(1).tolist()
    backend.cache[:] = float("nan")
    assert backend.run(Step((Span((9,), 2, [(0,)], 1),))).argmax_ids == [-1]


def test_one_launch_runs_many_tokens_and_stops_on_the_device(shallow):
    llm = load(shallow)
    results = llm.generate(ids(LOOP), greedy(9))
    assert_greedy(shallow, results)
    assert metrics_of(llm)["steps"] == 2
    tokens = results[0].outputs[0].token_ids
    stop = tokens[3]
    ahead = MultiStep([[LOOP[-1]]], [5], [{stop, 1}], None)
    span = Span((LOOP[-1],), len(LOOP) - 1, [(0,)], 1)
    iterations = runner_of(llm).backend.run(Step((span,), multi_step=ahead)).multi_step[0]
    assert [token for each in iterations for token in each.argmax_ids] == tokens[
        : tokens.index(stop) + 1
    ]


def noise_of(key, position, size):
    """The sampler's Gumbel noise, in NumPy."""
    key = _scramble(key ^ position)

    def scrambled(bits):
        bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
        bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
        return bits ^ bits >> 16

    bits = scrambled(np.arange(size, dtype=np.uint32) + np.uint32(key % 2**32))
    uniform = (scrambled(bits ^ np.uint32(key >> 32)) + 0.5) / 2**32
    return -np.log(-np.log(1 - uniform))


def test_it_draws_as_the_sampler_does_and_runs_ahead(shallow):
    llm, params = (
        load(shallow),
        SamplingParams(temperature=2, seed=5, max_tokens=6, ignore_eos=True),
    )
    tokens = llm.generate(ids([3, 4]), params)[0].outputs[0].token_ids
    assert metrics_of(llm)["steps"] == 2
    key, rows = _scramble(_scramble(5)), logits_of(llm, [3, 4, *tokens[:-1]])[1:]
    assert tokens == [(x / 2 + noise_of(key, 2 + i, len(x))).argmax() for i, x in enumerate(rows)]
    if not tiny.GPU:  # The host's sampler needs the native core.
        assert LLM(shallow).generate(ids([3, 4]), params)[0].outputs[0].token_ids == tokens


def test_running_ahead_stops_where_longrope_switches(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.FAMILIES["phi3"], num_hidden_layers=1)
    prompt, params = ids(tiny.random_tokens(62)), greedy(5)
    assert answers(load(folder).generate(prompt, params)) == answers(
        oracle(folder).generate(prompt, params)
    )


def test_stops_and_a_full_cache_while_running_ahead(shallow):
    prompts = [ids(tiny.random_tokens(14, seed)) for seed in (1, 2)]
    reference = oracle(shallow)
    text = reference.generate(prompts[0], greedy(6))[0].outputs[0].text
    params = [greedy(6, stop=text[-3:-1]), greedy(5)]
    llm = load(shallow, max_model_len=32, num_gpu_blocks_override=2)
    assert answers(llm.generate(prompts, params)) == answers(reference.generate(prompts, params))
    assert metrics_of(llm)["num_preemptions"] and is_idle(llm)


def test_lookup_on_the_device_drafts_as_the_host_does(shallow):
    """With the answer in its history, though not in its cache, so that drafts come true."""
    llm = load(shallow)
    answer = llm.generate(ids([7]), greedy(9))[0].outputs[0].token_ids
    history = [7, *answer[:3], 2, *answer[3:], *[3] * 1100, 4, 7]
    ahead = MultiStep([history], [9], [()], Lookup(1, 4, 4))
    iterations = (
        runner_of(llm)
        .backend.run(Step((Span((7,), 0, [(5,)], 1),), multi_step=ahead))
        .multi_step[0]
    )
    assert [token for each in iterations for token in each.argmax_ids] == answer
    assert len(iterations) < 5
    context, proposer, left = Context(list(history), 0, 333, None, 0), NgramProposer(1, 4), answer
    for _, tokens, _, _, drafted in iterations:  # The first is the host's own row.
        room = 0 if left is answer else min(4, len(left) - 1)
        draft = proposer.propose([context], [room])[0].tokens
        right = next((i for i, guess in enumerate(draft) if guess != left[i]), len(draft))
        assert (drafted, tokens) == (len(draft), left[: right + 1])
        context.tokens, left = context.tokens + tokens, left[len(tokens) :]


def test_drafts_on_the_device_are_counted(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, num_hidden_layers=1, vocab_size=6)  # It soon repeats.
    llm, prompts = load(folder, **lookup()), [ids([2, 3, 4, 5, 0, 1]), ids([4, 4])]
    results = llm.generate(prompts, greedy(12, detokenize=False))
    assert_greedy(folder, results)
    counts = metrics_of(llm)
    assert counts["spec_decode_num_draft_tokens"] > counts["spec_decode_num_accepted_tokens"] > 0
    assert counts["generation_tokens"] == 24 and counts["steps"] <= 3


def test_a_speculator_runs_on_it(llama, tmp_path):
    from forerun.speculation.drafters.speculator import SpeculatorModel, SpeculatorRunner

    folder, results = tiny.make_speculator(tmp_path), []
    hidden = np.random.default_rng(0).standard_normal((2, 72), np.float32)
    for runner in map(runner_of, (load(llama), oracle(llama))):
        head = SpeculatorModel.load(str(folder), None, runner.model, "auto", None)
        speculator = SpeculatorRunner(head, runner.platform, 4, 1)
        first = speculator.run(0, [3, 4], speculator.first_states(hidden))
        results.append(speculator.run(1, [6, 9], speculator.next_states(first, [0, 1])).logits)
    assert distance(*results) < 3e-3


def test_its_attention_alone_and_copied_pages(shallow):
    options = {
        "attention_config": {"backend": "TRITON"},
        "compilation_config": {"custom_ops": "none"},
    }
    results = []
    for llm in (
        load(shallow),
        LLM(shallow, backend="eager", device=DEVICE, **options),
        oracle(shallow),
    ):
        backend = runner_of(llm).backend
        backend.run(Step((Span((3, 4, 5), 0, [(0,)], 0),)))
        results.append(
            backend.run(Step((Span((6,), 3, [(2,)], 1),), ["logits"], [PageCopy(0, 0, 2)])).logits
        )
    assert max(distance(each, results[2]) for each in results[:2]) < 3e-3


def test_a_launch_that_only_compiles_runs_nothing(shallow):
    backend = runner_of(load(shallow)).backend
    backend.prepare(1)
    backend.scratch[:] = 7
    backend._compile(backend._installed[1, PLAIN])
    assert (backend.scratch == 7).all()


def test_a_stall_is_an_error_and_the_engine_goes_on(shallow):
    llm = load(shallow)
    backend = runner_of(llm).backend
    plan, backend.most_polls = backend.plan(1), 10 if DEVICE == "cpu" else 10_000
    backend.install(dataclasses.replace(plan, event_sizes=[1 + n for n in plan.event_sizes]))
    with pytest.raises(TimeoutError, match="stalled at task"):
        llm.generate(ids([3]), greedy(1))
    backend.install(plan)
    assert_greedy(shallow, llm.generate(ids([3]), greedy(2)))


@pytest.mark.parametrize(
    "span", [Span((333,), 0, [(0,)], 1), Span((3,), 16, [(0,)], 1), Span((3,), 0, [(1 << 20,)], 1)]
)
def test_a_bad_index_never_reaches_the_kernel(shallow, span):
    with pytest.raises(ValueError, match=r"outside|too few pages"):
        runner_of(load(shallow)).backend.run(Step((span,)))


@pytest.mark.sweep("qwen3]", "qwen3_5_moe", "small", "nemotron_h moe")
def test_its_plans_have_no_race(family, tuned):
    tuned(tasks=64)
    backend = runner_of(load(family)).backend
    for plan in map(backend.plan, (1, 16, 256)):
        assert len(plan.tasks) > len(plan.instructions)
        verify(plan)


def test_profile(shallow, tmp_path):
    llm = load(shallow)
    recorder = Recorder()
    recorder.attach(runner_of(llm).backend)
    llm.generate(ids([3]), greedy(3))
    summary = recorder.finish(tmp_path / "trace.json")
    assert "3 steps" in summary and "LINEAR up_proj, gated" in summary
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert all(event.get("dur", 0) >= 0 for event in events)
    assert metrics_of(llm)["device_memory_bytes"] > runner_of(llm).model.layout.size


@pytest.mark.sweep
def test_dump(shallow, tmp_path):
    load(shallow, dump_plan=tmp_path).generate(ids([3]), greedy(1))
    assert json.loads((tmp_path / "plan-1-rows.json").read_text())["tasks"]
    assert "tt.func" in (tmp_path / "kernel-1-rows.ttgir").read_text()
