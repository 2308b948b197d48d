"""Loads a model on the persistent kernel, and on the eager backend that it is checked against."""

import pytest
import tiny
from tiny import logits_of

from forerun import LLM

DEVICE = tiny.GPU or "cpu"
needs_gpu = pytest.mark.skipif(tiny.GPU is None, reason="the interpreter runs one block at a time")


def load(folder, **options):
    return LLM(folder, backend="triton", device=DEVICE, **{"max_model_len": 512} | options)


def oracle(folder, **options):
    return LLM(folder, backend="eager", **{"max_model_len": 512} | options)


def lookup(length=3):
    config = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": length}
    return {"speculative_config": config | {"adaptive": False}}


def assert_greedy(folder, results):
    """Each token is the oracle's, or all but tied with it."""
    reference = oracle(folder)
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
        rows = logits_of(reference, prompt + output[:-1])[len(prompt) - 1 :]
        assert (rows.max(1) - rows[range(len(rows)), output]).max() < 0.02
