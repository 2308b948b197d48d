"""The bits of a position's logits depend only on the tokens before it."""

import ctypes
import ctypes.util
import dataclasses
import platform
import random

import ggufs
import numpy as np
import pytest
import tiny
import torch
from tiny import logits_of, runner_of, same_bits

from forerun import LLM, native
from forerun.backends.step import Span, Step
from forerun.graph.planner import row_bucket
from forerun.graph.verifier import verify
from forerun.quantization.formats import FLOAT_FORMATS, FORMATS, QUANTIZATIONS

TOKENS = tiny.random_tokens(300)  # Past the first chunk of attention.


@pytest.fixture(
    scope="module",
    params=[
        *FORMATS,
        *tiny.FAMILIES,
        "qwen2_moe",
        "gpt_oss",
        "qwen3_5",
        "gemma4 small",
        "nemotron_h moe",
        *(pytest.param(name, marks=pytest.mark.sweep()) for name in ("deepseek", "qwen4")),
        "int8 cache",
    ],
)
def load(request, llama, tmp_path_factory):
    """Llama in each format, and each family with all that sets it apart."""
    name, folder = request.param, tmp_path_factory.mktemp("model")
    model, storage = llama, {"dtype" if name in FLOAT_FORMATS else "quantization": name}
    if name in tiny.NATIVE_FAMILIES:
        model = tiny.make_checkpoint(folder, **tiny.NATIVE_FAMILIES[name])
        storage = {"quantization": "q8_0"}
    elif name == "int8 cache":
        model = tiny.make_checkpoint(folder, **tiny.FAMILIES["qwen2"] | {"head_dim": 44})
        storage = {"kv_cache_dtype": "int8"}
    elif name not in (*FLOAT_FORMATS, *QUANTIZATIONS):
        model, storage = ggufs.with_random_blocks(folder, name), {}
    return lambda **options: LLM(model, **storage | options)


@pytest.fixture(scope="module")
def expected(load):
    """One row at a time, on one thread."""
    return logits_of(load(num_threads=1), TOKENS, chunk=1)


@pytest.mark.parametrize("chunk", [2, 3, 5, 7, 16, 17, 63, 65, 256])
def test_chunk_size(load, expected, chunk):
    assert same_bits(logits_of(load(), TOKENS, chunk), expected)


@pytest.mark.parametrize("threads", [2, 3, 8, 64])
def test_thread_count(load, expected, threads):
    assert same_bits(logits_of(load(num_threads=threads), TOKENS, 130), expected)


@pytest.mark.parametrize("isa", native.core().supported_isas())
@pytest.mark.parametrize("chunk", [1, 6, 100])
@pytest.mark.sweep("-1-avx", "-100-(?!scalar)", "q4_0-6")
def test_instruction_set(load, expected, isa, chunk, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", isa)
    assert same_bits(logits_of(load(), TOKENS, chunk), expected)


@pytest.mark.parametrize("block_size", [16, 48])
def test_page_placement_among_pages_full_of_nan(load, expected, block_size):
    llm = load(block_size=block_size, num_gpu_blocks_override=70)
    runner_of(llm).backend.cache[:] = 0xFFFF
    pages = random.Random(1).sample(range(70), 19)
    assert same_bits(logits_of(llm, TOKENS, 37, pages), expected)


def test_batch_mates(load, expected):
    backend, rng = runner_of(load()).backend, random.Random(2)
    sequences = [tiny.random_tokens(900, seed=1), TOKENS, tiny.random_tokens(900, seed=2)]
    done, rows = [0, 0, 0], []
    while done[1] < len(TOKENS):
        spans = []
        for index, tokens in enumerate(sequences):
            part = tuple(tokens[done[index] :][: rng.randint(1, 30)])
            outputs = len(part) if tokens is TOKENS else rng.randint(0, len(part))
            pages = [list(range(index, 180, 3))] * len(backend.config.num_pages)
            spans.append(
                Span(
                    part,
                    done[index],
                    pages,
                    outputs,
                    index > 0,
                    0,
                    tiny.state_use(done[index], part, index),
                )
            )
            done[index] += len(part)
        logits = backend.run(Step(tuple(spans), ["logits"])).logits
        rows.append(logits[spans[0].num_outputs :][: spans[1].num_outputs].copy())
    assert same_bits(np.concatenate(rows), expected)


def test_fusion(load, expected, monkeypatch):
    fused = len(runner_of(load()).backend.plan(1).instructions)
    monkeypatch.setattr("forerun.graph.fusion.fuse", lambda graph, formats: graph)
    llm = load()
    assert len(runner_of(llm).backend.plan(1).instructions) > fused
    assert same_bits(logits_of(llm, TOKENS, 70), expected)


def shuffled(plan, rng):
    """The tasks in a random order that the events allow."""
    missing, left, order = list(plan.event_sizes), list(plan.tasks), []
    while left:
        ready = [
            i for i, task in enumerate(left) if not any(missing[e] for e in plan.waits_of(task))
        ]
        order.append(left.pop(rng.choice(ready)))
        missing[order[-1].signal] -= 1
    return dataclasses.replace(plan, tasks=order)


@pytest.mark.parametrize("rows", [1, 9, 200])
@pytest.mark.sweep("-9", "q4_0")
def test_task_order_with_poisoned_scratch(load, expected, rows):
    plan = runner_of(load(num_threads=5)).backend.plan(row_bucket(rows))
    alone = load(num_threads=1, num_gpu_blocks_override=64)  # One worker keeps to the order.
    backend = runner_of(alone).backend
    for seed in range(4):
        reordered = shuffled(plan, random.Random(seed))
        assert reordered.tasks != plan.tasks
        verify(reordered)
        backend.install(reordered)
        backend.scratch[:] = 0xFF
        backend.cache[:] = 0xFFFF
        assert same_bits(logits_of(alone, TOKENS[:rows], is_long=True), expected[:rows])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant is x86's")
def test_float_mode_of_the_caller(load, expected):
    llm, libm = load(), ctypes.CDLL(ctypes.util.find_library("m"))
    logits_of(llm, TOKENS)
    libm.fesetround(0x800)  # upward
    torch.set_flush_denormal(True)
    try:
        found = logits_of(llm, TOKENS)
    finally:
        libm.fesetround(0)
        torch.set_flush_denormal(False)
    assert same_bits(found, expected)


def test_eager_oracle_agrees(load, expected):
    eager = load(backend="eager", kv_cache_dtype="auto")
    error = np.sqrt(np.mean((logits_of(eager, TOKENS, 41) - expected) ** 2, axis=1))
    # Only the native backend rounds activations to 8 bits, which can send a row to another expert.
    model = runner_of(eager).model
    share = 0.7 if model.expert_bytes else 0.98
    is_rounded = model.is_quantized or runner_of(load()).config.kv_cache_dtype == "int8"
    assert np.quantile(error, share) < (0.15 if is_rounded else 2e-3)
    assert model.expert_bytes or error.max() < 3 * (0.15 if is_rounded else 2e-3)
