"""What every family must pass. A new family's test is a few calls of these."""

import ggufs
import numpy as np
import tiny

from forerun import LLM
from forerun.export.gguf_file import write_gguf
from forerun.runner.model import Model

TOKENS = tiny.random_tokens(300)


def reference(folder):
    """transformers' logits, with our float16 cache, whose rounding random layers magnify."""
    with tiny.HalfCache():
        return tiny.reference_logits(folder, TOKENS)


def assert_matches(model, expected, **options):
    """Every logit of every row is near transformers', on both backends."""
    for backend in ("cpu", "eager"):
        llm = LLM(model, backend=backend, **options)
        found = tiny.logits_of(llm, TOKENS[: len(expected)])
        np.testing.assert_allclose(found, expected, atol=0.03)


def exported(folder):
    write_gguf(Model.to_generate(folder), "float32", {}, folder / "ours.gguf", 2)
    return folder / "ours.gguf"


def check_folder(folder):
    """It matches transformers, and neither chunks nor a prefix hit nor drafts change a bit."""
    assert_matches(folder, reference(folder))
    prompt, params = tiny.ids(TOKENS[:40] * 2), tiny.greedy(8, logprobs=1)
    expected = tiny.answers(LLM(folder).generate(prompt, params))
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    llm = LLM(folder, max_num_batched_tokens=11, speculative_config=drafts)
    assert [tiny.answers(llm.generate(prompt, params)) for _ in range(2)] == [expected] * 2


def check_gguf(folder, **conversion):
    """So does its file in llama.cpp's conventions, which `ggufs.convert` writes, and our own."""
    expected = reference(folder)
    assert_matches(ggufs.convert(folder, folder / "theirs.gguf", **conversion), expected)
    assert_matches(exported(folder), expected, tokenizer=folder)
