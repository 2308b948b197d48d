"""No tile, chunk, page or neighbour changes a bit. Only a GPU can show that in full."""

import random

import pytest
import tiny
from on_triton import DEVICE, load, lookup, needs_gpu, oracle
from tiny import answers, distance, greedy, ids, logits_of, runner_of, same_bits

from forerun.backends.step import Span, StateUse, Step
from forerun.graph.variants import PLAIN

pytest.importorskip("triton")

IS_REHEARSAL = DEVICE == "cpu"
TOKENS = tiny.random_tokens(40 if IS_REHEARSAL else 700)
WIDE = ["bfloat16", "q4_0", "experts and delta rule"]


@pytest.mark.sweep()
def test_segments_merge_alike_in_one_task_and_in_several(shallow, tuned):
    tuned(segment=64)
    tokens, llm = tiny.random_tokens(135), load(shallow)
    backend, pages = runner_of(llm).backend, [tuple(range(9))]
    whole = backend.run(Step((Span(tuple(tokens), 0, pages, 70),), ["logits"])).logits.copy()
    assert distance(whole, logits_of(oracle(shallow), tokens)[65:]) < 3e-3
    for start, end in [(127, 129), (134, 135)]:
        span = Span(tuple(tokens[start:end]), start, pages, end - start)
        assert same_bits(
            backend.run(Step((span,), ["logits"])).logits, whole[start - 65 : end - 65]
        )


@pytest.mark.parametrize("storage", [{"dtype": "bfloat16"}, {"quantization": "q4_0"}], ids=str)
@pytest.mark.sweep("q4_0")
def test_splits_add_up_alike_in_one_task_and_in_several(storage, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, num_hidden_layers=1, intermediate_size=1100)
    options = {"load_format": "dummy", **storage}
    llm = load(folder, **options)
    backend, tokens = runner_of(llm).backend, tiny.random_tokens(17)
    assert max(task.parts for task in backend.plan(1).tasks) > 1
    backend.install(backend.plan(256))
    backend._installed[64, PLAIN] = backend._installed[
        256, PLAIN
    ]  # whose tasks each sum every split
    found = logits_of(llm, tokens)
    assert distance(found, logits_of(oracle(folder, **options), tokens)) < 2e-2
    assert same_bits(logits_of(llm, tokens[:1]), found[:1])


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "nemotron_h"])
@pytest.mark.sweep("qwen3_5")
def test_rejected_drafts_and_snapshots_leave_no_trace_in_a_state(name, tmp_path):
    settings = tiny.HYBRID_FAMILIES[name]
    if name == "qwen3_5":
        settings = settings | {"num_hidden_layers": 2, "layer_types": settings["layer_types"][:2]}
        settings |= {"linear_num_value_heads": 2}
    llm, tokens = load(tiny.make_checkpoint(tmp_path, **settings)), tuple(tiny.random_tokens(6))
    expected = logits_of(llm, tokens)

    def run(own, start, state):
        span = Span(own, start, [(0,)], len(own), state=state)
        return runner_of(llm).backend.run(Step((span,), ["logits"])).logits

    # Three tokens, with a snapshot after two, and a draft whose second token is wrong.
    assert same_bits(run((*tokens[:4], 7), 0, StateUse(-1, 0, 0, 3, [(2, 1)]))[:4], expected[:4])
    assert same_bits(run(tokens[4:], 4, StateUse(0, 0, 3, 6)), expected[4:])
    assert same_bits(run(tokens[2:3], 2, StateUse(1, 0, 2, 3)), expected[2:3])


@pytest.fixture(scope="module", params=["q4_0"] if IS_REHEARSAL else WIDE)
def wide(request, tmp_path_factory):
    """Enough tasks in each op for blocks to run side by side."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    sizes |= {"num_key_value_heads": 4, "head_dim": 64, "num_hidden_layers": 4, "vocab_size": 9000}
    settings = {"kind": "qwen3"} | ({"num_hidden_layers": 1} if IS_REHEARSAL else sizes)
    if " " in request.param:
        settings |= tiny.HYBRID_FAMILIES["qwen3_5_moe"]
    folder = tiny.make_checkpoint(tmp_path_factory.mktemp("wide"), **settings)
    storage = {"quantization": "q4_0"} if request.param == "q4_0" else {"dtype": "bfloat16"}
    storage |= {"load_format": "dummy", "max_model_len": len(TOKENS) + 4}
    return lambda **options: load(folder, **storage | options)


@needs_gpu
def test_repeats_give_the_same_bits(wide):
    llm = wide()
    backend = runner_of(llm).backend
    for rows in (1, 9, 200):
        expected = logits_of(llm, TOKENS[:rows])
        for _ in range(1 if IS_REHEARSAL else 200):
            backend.cache[:] = backend.scratch[:] = float("nan")
            assert same_bits(logits_of(llm, TOKENS[:rows]), expected)


@needs_gpu
def test_chunks_and_pages_change_no_bit(wide):
    llm = wide(num_gpu_blocks_override=70)
    expected = logits_of(llm, TOKENS, chunk=16 if IS_REHEARSAL else 1)
    for chunk in (17,) if IS_REHEARSAL else (2, 16, 17, 65, 256):
        runner_of(llm).backend.cache[:] = float("nan")
        pages = random.Random(chunk).sample(range(70), 44)
        assert same_bits(logits_of(llm, TOKENS, chunk, pages), expected)


@needs_gpu
def test_batch_mates_lookup_and_preemption_change_no_token(wide):
    count, params = (2, greedy(2)) if IS_REHEARSAL else (20, greedy(80))
    prompts, alone = [ids(TOKENS[: 3 + 11 * index]) for index in range(count)], wide()
    expected = [answers(alone.generate(each, params))[0] for each in prompts]
    for options in ({}, lookup(7), {"num_gpu_blocks_override": 44}):
        assert answers(wide(**options).generate(prompts, params)) == expected
