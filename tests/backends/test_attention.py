"""Long contexts that threads share, and the KV cache in int8."""

import logging

import pytest
import tiny
import torch
import transformers
from tiny import logits_of, runner_of, same_bits

from forerun import LLM
from forerun.layout import Opcode

TOKENS = tiny.random_tokens(1300)


@pytest.mark.parametrize("dtype", ["auto", "int8"])
@pytest.mark.parametrize(
    "settings", [{}, tiny.EXPERT_FAMILIES["gpt_oss"] | {"sliding_window": 600}], ids=["", "sinks"]
)
def test_sharing_positions_changes_no_bit(tmp_path, settings, dtype):
    folder = tiny.make_checkpoint(tmp_path, **settings, max_position_embeddings=2048)
    expected = logits_of(LLM(folder, num_threads=1, kv_cache_dtype=dtype), TOKENS)
    for threads, chunk in (3, 1), (5, 4), (7, 13):
        llm = LLM(folder, num_threads=threads, kv_cache_dtype=dtype)
        plan = runner_of(llm).backend.plan(1)
        attending = (t for t in plan.tasks if plan.instructions[t.instruction][0] == Opcode.ATTEND)
        assert {task.parts for task in attending} == {threads}
        assert same_bits(logits_of(llm, TOKENS, chunk), expected)


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *rest, **options):
        def rounded(block):
            scale = block.abs().amax(-1, keepdim=True) / 127
            return (block / scale).round() * scale

        both = (torch.cat([rounded(b) for b in each.split(32, -1)], -1) for each in (keys, values))
        return super().update(*both, *rest, **options)


@pytest.mark.parametrize("head_dim", [20, 44, 64])
def test_int8_is_transformers_with_a_rounded_cache(tmp_path, head_dim):
    folder = tiny.make_checkpoint(tmp_path, head_dim=head_dim, num_hidden_layers=1)
    with torch.inference_mode():
        model, ids = tiny.reference_model(folder), torch.tensor([TOKENS[:300]])
        rounded = model(ids, past_key_values=RoundingCache()).logits[0].numpy()
        plain = model(ids).logits[0].numpy()
    found = logits_of(LLM(folder, kv_cache_dtype="int8"), TOKENS[:300])
    assert tiny.distance(found, rounded) < 0.1 * tiny.distance(plain, rounded)


def test_int8_holds_more_tokens_and_reuses_prefixes(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, head_dim=64)
    plain, small = (
        LLM(folder, kv_cache_memory_bytes=4 << 20, kv_cache_dtype=dtype)
        for dtype in ("float16", "q8_0")
    )
    pages = [runner_of(llm).backend.config.num_pages[0] for llm in (plain, small)]
    assert pages[1] == pytest.approx(pages[0] * 16 / 9, abs=2)
    params = tiny.greedy(20, logprobs=1)
    first, again = (small.generate(tiny.ids(TOKENS[:90]), params) for _ in range(2))
    assert again[0].num_cached_tokens == 80 and tiny.answers(first) == tiny.answers(again)


def test_fp8_gets_int8_with_a_notice(llama, caplog):
    with caplog.at_level(logging.WARNING, "forerun"):
        assert runner_of(LLM(llama, kv_cache_dtype="fp8")).config.kv_cache_dtype == "int8"
    assert "gets int8" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "int8", "backend": "eager"}, "cannot run a KV cache in int8"),
    ],
)
def test_refusals(llama, options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(llama, **options)
