"""Reads raw logits out of a model, and digests them. It needs no PyTorch."""

import hashlib
import json
from pathlib import Path

import numpy as np

from forerun import SamplingParams
from forerun.backends.step import Span, StateUse, Step
from forerun.llm import engine_of

RECORD = Path(__file__).parent / "backends/recorded_bits.json"
QUESTION = "What is the capital of France?"
TOKENS = [2 + index * index % 331 for index in range(300)]
SAMPLES = SamplingParams(n=2, seed=5, top_p=0.9, max_tokens=24, ignore_eos=True, logprobs=2)


def runner_of(llm):
    return engine_of(llm).runner


def state_use(start, tokens, slot=0):
    """It goes on in the same slot, with no draft and no snapshot."""
    return StateUse(slot if start else -1, slot, start, start + len(tokens))


def logits_of(llm, tokens, chunk=256, pages=None, is_long=None):
    """Straight from the backend, past the scheduler: [tokens, vocabulary].

    As in transformers, the number of tokens chooses LongRoPE's factors, unless `is_long` does.
    """
    runner = runner_of(llm)
    if is_long is None:
        is_long = len(tokens) > runner.short_rope_limit
    pages = [list(pages or range(-(-len(tokens) // runner.config.block_size)))] * len(runner.pools)
    rows = []
    for start in range(0, len(tokens), chunk):
        part = tuple(tokens[start : start + chunk])
        span = Span(part, start, pages, len(part), is_long, 0, state_use(start, part))
        step = Step((span._replace(history=tokens[:start]),), ["logits"])
        rows.append(runner.backend.run(step).logits.copy())
    return np.concatenate(rows)


def digests(llm):
    with llm:
        logits = logits_of(llm, TOKENS)
        outputs = llm.generate({"prompt_token_ids": TOKENS[:70]}, SAMPLES)[0].outputs
    assert np.isfinite(logits).all() and len(set(logits.argmax(1))) > 3
    samples = [(each.token_ids, each.cumulative_logprob.hex()) for each in outputs]
    found = {"logits": logits.tobytes(), "samples": json.dumps(samples).encode()}
    return {key: hashlib.sha256(data).hexdigest()[:24] for key, data in found.items()}


def real_answer(llm):
    """A seeded answer of a chat model, with every bit of its logprob."""
    params = SamplingParams(seed=3, temperature=0.3, max_tokens=8, logprobs=1)
    with llm:
        output = llm.chat([{"role": "user", "content": QUESTION}], params)[0].outputs[0]
    return [output.text, output.cumulative_logprob.hex()]
