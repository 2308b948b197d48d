"""No argument crashes the native core."""

import contextlib
import dataclasses
import random

import numpy as np
import pytest
import tiny

from forerun import LLM, native
from forerun.backends.step import Span, Step
from forerun.graph.variants import Variant

EXTREMES = [-(1 << 63), -(1 << 31), -2, -1, 0, 1, 2, 15, 16, 33, 1 << 20, 1 << 31, (1 << 63) - 1]


@pytest.fixture
def backend(llama):
    llm = LLM(llama, quantization="q4_0", num_gpu_blocks_override=8, max_model_len=128)
    return tiny.runner_of(llm).backend


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (Span((333,), 0, [(0,)], 1), "vocabulary"),
        (Span((-1,), 0, [(0,)], 1), "vocabulary"),
        (Span((5,), 0, [(8,)], 1), "page index"),
        (Span((5,), 0, [(-1,)], 1), "page index"),
        (Span((5,), 16, [(0,)], 1), "too few pages"),
        (Span((5,), -1, [(0,)], 1), "position"),
        (Span((5,), 1 << 62, [(0,)], 1), "position"),
        (Span((5,), 0, [(0,)], 2), "more outputs"),
        (Span((5,), 3, [(0,)], 1, first_seen=4), "its own rows"),
        (Span((5,), 3, [(0,)], 1, first_seen=-1), "its own rows"),
        (Span(("five",), 0, [(0,)], 1), "integers"),
    ],
)
def test_bad_spans(backend, span, cause):
    with pytest.raises(ValueError, match=cause):
        backend.run(Step((span,)))


def test_damaged_plans_are_refused_or_stay_within_their_memory(backend):
    plan, rng, refused = backend.plan(16), random.Random(0), 0
    step = Step((Span(tuple(range(11)), 20, [(3, 1)], 2), Span((7,), 0, [(7,)], 1)))
    for _ in range(3000):
        table = rng.choice(["buffers", "instructions", "tasks"])
        records = list(getattr(plan, table))
        index = rng.randrange(len(records))
        field = rng.choice(records[index]._fields)
        value = rng.choice([*EXTREMES, getattr(rng.choice(records), field)])
        records[index] = records[index]._replace(**{field: value})
        try:
            backend.install(dataclasses.replace(plan, **{table: records}))
            backend.run(step)
        except ValueError:
            refused += 1
    assert 1500 < refused < 3000


def test_sampling_any_bits():
    kernels, rng = native.kernels(), np.random.default_rng(0)
    special = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 3e38, -3e38, 1e-45], np.float32)
    for _ in range(2000):
        size = int(rng.integers(1, 70))
        logits = rng.standard_normal(size).astype(np.float32)
        logits[rng.integers(size, size=3)] = rng.choice(special, 3)
        temperature, min_p, top_p = rng.choice([0, 1e-30, 1e-5, 0.5, 1, 1e300, np.nan], 3)
        with contextlib.suppress(ValueError):
            token = kernels.sample(logits, temperature, min_p, size // 2, top_p, 1, 2, 3)
            assert token == -1 or np.isfinite(logits[token])
        with contextlib.suppress(ValueError):
            entries = kernels.logprobs(logits, int(rng.integers(-2, 72)), int(rng.integers(-2, 72)))
            assert all(0 <= token < size for token, _, _ in entries)


def test_unknown_instruction_set(llama, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "mmx")
    with pytest.raises(ValueError, match=r"FORERUN_ISA=mmx .* scalar"):
        LLM(llama)


@pytest.mark.parametrize(
    ("a_bytes", "b_bytes", "rank", "cause"),
    [(0, 0, 1, "does not fit"), (4, 0, 0, "does not fit"), (0, 0, -1, "rank"), (0, 0, 513, "rank")],
)
def test_bad_adapters(llama, a_bytes, b_bytes, rank, cause):
    backend = tiny.runner_of(LLM(llama, enable_lora=True)).backend
    program, plan, *_ = backend._installed(1, Variant(is_adapted=True))
    entry = np.zeros(a_bytes, np.uint8), np.zeros(b_bytes, np.uint8), rank, False, 1.0
    for count, fault in (len(plan.operands), cause), (1, "for each weight"):
        adapters = (native.core().Adapter([entry] * count),)
        with pytest.raises(ValueError, match=fault):
            program.run(backend._pool, (Span((5,), 0, [(0,)], 1),), backend.scratch, None, adapters)
