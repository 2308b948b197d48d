"""SmolLM2-135M against transformers in float32."""

import pytest
import tiny
import torch
import transformers

from forerun import LLM, BeamSearchParams
from forerun.evaluation.prompts import built_in, read_prompts

PROMPTS = [sample.prompt for sample in read_prompts(built_in("compare"))]
NEAR_TIE = 0.02


@pytest.fixture(scope="module")
def reference(smol):
    return tiny.reference_model(smol)


@pytest.fixture(scope="module")
def their_tokenizer(smol):
    return transformers.AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="module")
def their_runs(reference, their_tokenizer):
    """For each prompt: its tokens, 32 greedy tokens, and the logits that they came from."""
    batch = their_tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    options = {"output_logits": True, "return_dict_in_generate": True}
    run = reference.generate(**batch, do_sample=False, max_new_tokens=32, **options)
    answers, runs = run.sequences[:, batch.input_ids.shape[1] :].tolist(), []
    for prompt, answer, logits in zip(PROMPTS, answers, torch.stack(run.logits, 1), strict=True):
        end = [*answer, their_tokenizer.eos_token_id].index(their_tokenizer.eos_token_id) + 1
        runs.append((their_tokenizer.encode(prompt), answer[:end], logits))
    return runs


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, [32] * 10),
        ({"max_num_seqs": 2, "max_num_batched_tokens": 2, "dtype": "float16"}, [5, 32, 20] * 4),
    ],
)
def test_greedy_tokens(smol, their_runs, options, lengths):
    params = [tiny.greedy(length, ignore_eos=False) for length in lengths[:10]]
    results = LLM(smol, **{"num_threads": 1} | options).generate(PROMPTS, params)
    matches = 0
    for result, (prompt, expected, logits), length in zip(
        results, their_runs, lengths, strict=False
    ):
        assert result.prompt_token_ids == prompt
        found = result.outputs[0].token_ids
        if found == expected[:length]:
            matches += 1
            continue
        at = next(
            i for i, pair in enumerate(zip(found, expected, strict=False)) if len(set(pair)) > 1
        )
        assert logits[at, expected[at]] - logits[at, found[at]] < NEAR_TIE
    assert matches >= 8


@pytest.mark.parametrize("prompt", PROMPTS[:3], ids="012")
@pytest.mark.sweep("0")
def test_beam_search(smol, reference, their_tokenizer, prompt):
    expected = reference.generate(
        torch.tensor([their_tokenizer.encode(prompt)]),
        generation_config=transformers.GenerationConfig(
            num_beams=3, num_return_sequences=3, max_new_tokens=14, eos_token_id=-1, pad_token_id=0
        ),
    )
    found = LLM(smol).beam_search([prompt], BeamSearchParams(3, 14, ignore_eos=True))[0]
    assert [beam.tokens for beam in found.sequences] == expected.tolist()


def test_chat(smol, their_tokenizer):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    llm = LLM(smol, quantization="Q8_0")
    result = llm.chat(messages, tiny.greedy(40, ignore_eos=False))[0]
    expected = their_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert result.prompt_token_ids == expected["input_ids"]
    assert "Paris" in result.outputs[0].text


def test_bits_are_the_same_on_every_instruction_set(smol, monkeypatch):
    from forerun import native

    tokens = tiny.random_tokens(5, vocabulary=49152)
    results = []
    for isa in native.core().supported_isas():
        monkeypatch.setenv("FORERUN_ISA", isa)
        results.append(tiny.logits_of(LLM(smol, quantization="q8_0"), tokens))
    assert all(tiny.same_bits(results[0], other) for other in results)
