"""Ranks on GPUs give the bits of as many ranks on the CPU."""

import pytest
import tiny
from tiny import ON_GPU, answers, greedy, ids, logits_of, same_bits

from forerun import LLM, SamplingParams
from forerun.backends.cuda.platform import device_named

TOKENS = tiny.random_tokens(73)


@pytest.mark.parametrize(("name", "ranks"), [("llama3", 2), ("qwen3_5_moe", 2), ("gemma3", 3)])
@pytest.mark.sweep("qwen3_5_moe")
def test_the_bits_and_the_answers(name, ranks, tmp_path):
    if tiny.GPU and device_named(tiny.GPU).num_devices < ranks:
        pytest.skip("it needs a card for each rank")
    # Experts that are too narrow to cut go to the ranks whole.
    narrow = {"moe_intermediate_size": 32} if "moe" in name else {}
    folder, found = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[name] | narrow), []
    params = [greedy(3), SamplingParams(seed=1, max_tokens=3, top_p=0.8)]
    for options in (ON_GPU, {}):
        with LLM(
            folder,
            tensor_parallel_size=ranks,
            max_num_batched_tokens=70,
            quantization="q8_0",
            **options,
        ) as llm:
            results = llm.generate([ids(TOKENS[:5]), ids(TOKENS)], params)
            found.append((logits_of(llm, TOKENS, chunk=70), answers(results)))
    assert same_bits(found[0][0], found[1][0]) and found[0][1] == found[1][1]
