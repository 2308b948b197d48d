"""What every family must pass. A new family's test is a few calls of these."""

from contextlib import nullcontext

import ggufs
import numpy as np
import pytest
import tiny

from forerun import LLM, native
from forerun.export.gguf_file import write_gguf
from forerun.runner.model import Model

TOKENS = tiny.random_tokens(300)


def reference(folder):
    """transformers' logits, with our float16 cache, whose rounding random layers magnify."""
    model = tiny.reference_model(folder)
    latent = [each for each in model.modules() if hasattr(each, "expand_kv")]
    for each in latent:  # There the cache holds what keys and values are made from.
        each.expand_kv = lambda *parts, own=each.expand_kv: own(*(p.half().float() for p in parts))
    with tiny.torch.inference_mode(), nullcontext() if latent else tiny.HalfCache():
        return model(tiny.torch.tensor([TOKENS])).logits[0].numpy()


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


def edited(path, keys=None, tensors=lambda each: each):
    """A copy of a GGUF file with these keys of its architecture, and with its tensors changed."""
    stored, values = ggufs.contents(path)
    name = stored["general.architecture"]
    for key, value in (keys or {}).items():
        stored[key if key.startswith(("general.", "tokenizer.")) else f"{name}.{key}"] = value
    target = path.with_name(f"edited-{len(list(path.parent.iterdir()))}.gguf")
    return ggufs.write(target, stored, tensors(values))


def check_everywhere(folder):
    """The instruction set, the emulated GPU and preemption change no bit."""
    expected = tiny.logits_of(LLM(folder), TOKENS)
    for isa in native.core().supported_isas():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FORERUN_ISA", isa)
            assert tiny.same_bits(tiny.logits_of(LLM(folder), TOKENS), expected)
    assert tiny.same_bits(tiny.logits_of(LLM(folder, **tiny.ON_GPU), TOKENS), expected)
    prompts = [tiny.ids(TOKENS[at : at + 60]) for at in range(0, 240, 60)]
    params = tiny.greedy(40, logprobs=1)
    answers = tiny.answers(LLM(folder).generate(prompts, params))
    on_gpu = LLM(folder, **tiny.ON_GPU).generate(prompts[0], params)
    assert tiny.answers(on_gpu) == answers[:1]
    cramped = LLM(folder, max_model_len=128, block_size=16, num_gpu_blocks_override=16)
    assert tiny.answers(cramped.generate(prompts, params)) == answers
    assert tiny.metrics_of(cramped)["num_preemptions"] > 0


def check_ranks(folder):
    """Two ranks match transformers."""
    with LLM(folder, tensor_parallel_size=2) as ranks:
        (found,) = ranks.generate(tiny.ids(TOKENS), tiny.greedy(1, prompt_logprobs=0))
    logprobs = tiny.torch.tensor(reference(folder)).log_softmax(1).numpy()
    own = [each[t].logprob for t, each in zip(TOKENS[1:], found.prompt_logprobs[1:], strict=True)]
    np.testing.assert_allclose(own, logprobs[np.arange(len(own)), TOKENS[1:]], atol=0.03)
