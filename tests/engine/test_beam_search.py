import pytest
import tiny
import torch
import transformers

from forerun import LLM, BeamSearchParams


@pytest.mark.parametrize(
    "options", [{}, {"enable_prefix_caching": False}, {"num_gpu_blocks_override": 4}]
)
def test_agrees_with_transformers(llama, options):
    prompts = [tiny.random_tokens(length, length) for length in (3, 16, 30)]
    llm = LLM(llama, **options)
    results = llm.beam_search(
        list(map(tiny.ids, prompts)), BeamSearchParams(4, 20, ignore_eos=True)
    )
    settings = transformers.GenerationConfig(
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=20,
        eos_token_id=-1,
        pad_token_id=0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    for prompt, result in zip(prompts, results, strict=True):
        expected = tiny.reference_model(llama).generate(torch.tensor([prompt]), settings)
        assert [beam.tokens for beam in result.sequences] == expected.sequences.tolist()
        scores = [beam.cum_logprob / 20 for beam in result.sequences]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=2e-3)
    assert tiny.is_idle(llm)


def test_a_beam_ends_at_eos(llama, llm, tmp_path):
    first = llm.generate("a", tiny.greedy(1))[0].outputs[0].token_ids[0]
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {first}}}')
    best = LLM(folder).beam_search("a", BeamSearchParams(3, 9, length_penalty=0))[0].sequences[0]
    assert (best.tokens[-1], best.text, best.finish_reason) == (first, "<s>a", "stop")
