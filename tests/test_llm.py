import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch

from forerun import LLM, BeamSearchParams, SamplingParams


def test_the_base_install_imports_no_framework(llama):
    program = (
        "import sys, forerun.cli.main\n"
        "forerun.LLM(sys.argv[1]).chat([{'role': 'user', 'content': 'a'}])\n"
        "print({'torch', 'transformers', 'gguf', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, llama], text=True) == "set()\n"


def test_results_keep_the_order_of_the_prompts(llm):
    lengths = [9, 1, 4]
    results = llm.generate(
        ["a", tiny.ids(np.array([5, 6])), "c"], [tiny.greedy(n) for n in lengths]
    )
    assert [result.prompt for result in results] == ["a", None, "c"]
    assert [len(result.outputs[0].token_ids) for result in results] == lengths
    assert llm.generate([]) == []


def test_logprobs_match_transformers(llama, llm):
    prompt = tiny.random_tokens(20)
    params = SamplingParams(seed=1, max_tokens=5, logprobs=2, prompt_logprobs=0, top_k=5)
    result = llm.generate(tiny.ids(prompt), params)[0]
    output = result.outputs[0]
    tokens = prompt + output.token_ids
    expected = torch.tensor(tiny.reference_logits(llama, tokens)).log_softmax(1).numpy()
    assert result.prompt_logprobs[0] is None
    for position, entries in enumerate(result.prompt_logprobs[1:] + output.logprobs):
        assert tokens[position + 1] in entries
        for token, entry in entries.items():
            assert entry.logprob == pytest.approx(expected[position, token], abs=0.02)
    own = [entries[t].logprob for t, entries in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(own))


def test_seeds(llama, llm):
    def samples(llm, **fields):
        outputs = llm.generate("a", SamplingParams(n=3, ignore_eos=True, **fields))[0].outputs
        return [tuple(output.token_ids) for output in outputs]

    assert samples(llm, seed=1) == samples(llm, seed=1) != samples(llm, seed=2)
    assert len(set(samples(llm) + samples(llm))) == 6
    assert samples(LLM(llama, seed=4)) == samples(LLM(llama, seed=4)) != samples(LLM(llama, seed=5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantization": "awq"}, "quantization must be one of"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"block_size": 24}, "multiple of 16"),
        ({"max_num_seqs": 0}, "max_num_seqs must be"),
        ({"max_model_len": 2000}, "the model's context is 1024"),
        ({"backend": "tpu"}, "backend must be one of cpu"),
        ({"enable_lora": True}, "enable_lora=True is not supported"),
    ],
)
def test_a_bad_argument(llama, arguments, message):
    with pytest.raises(ValueError, match=message):
        LLM(llama, **arguments)


def test_vllm_arguments(llama):
    llm = LLM(llama, gpu_memory_utilization=0.5, trust_remote_code=True, dtype=torch.half)
    assert tiny.runner_of(llm).model.format_name == "float16"
    with pytest.raises(TypeError, match="quantisation"):
        LLM(llama, quantisation="q4_0")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        (tiny.ids([333]), "from 0 to 332"),
        (tiny.ids([1.5]), "integer"),
        ({"prompt": "a", "multi_modal_data": {}}, "multi_modal_data"),
        (7, "must be a string"),
        ("\ud800", "not valid Unicode"),
        ("a " * 2000, "no room for output"),
    ],
)
def test_a_bad_prompt(llm, prompt, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(prompt)


def test_close(llama):
    with LLM(llama) as llm:
        assert llm.generate("a")[0].finished
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_vllm_arguments_of_calls(llm):
    assert llm.generate("a", lora_request=None)[0].finished
    assert llm.beam_search("a", BeamSearchParams(2, 2, temperature=0.0), use_tqdm=False)[
        0
    ].sequences
    with pytest.raises(ValueError, match="lora_request='mine' is not supported"):
        llm.chat([{"role": "user", "content": "a"}], lora_request="mine")


def test_defaults_of_the_model(llama, tmp_path, caplog):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_p": 0, "top_k": 7}')
    assert LLM(folder).get_default_sampling_params() == SamplingParams(top_k=7)
    assert "generation_config.json: top_p must be" in caplog.text
    assert LLM(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()
