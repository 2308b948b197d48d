import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import transformers

from forerun import LLM, BeamSearchParams, SamplingParams
from forerun.config import AttentionBackendEnum, AttentionConfig
from forerun.llm import engine_of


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
        ({"quantization": "bitsandbytes"}, "quantization must be one of"),
        ({"quantization": "awq"}, "is for a checkpoint that is quantized so"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"block_size": 24}, "multiple of 16"),
        ({"max_num_seqs": 0}, "max_num_seqs must be"),
        ({"max_model_len": 2000}, "the model's context is 1024"),
        ({"backend": "tpu"}, "backend must be one of cpu"),
        ({"enable_lora": "yes"}, "enable_lora must be"),
        ({"enable_sleep_mode": True}, "enable_sleep_mode=True is not supported"),
        ({"logprobs_mode": "processed_logits"}, "it must be 'raw_logprobs'"),
        ({"scheduling_policy": "priority"}, "it must be 'fcfs'"),
        ({"hf_overrides": lambda config: config}, "hf_overrides must be a dict"),
        ({"structured_outputs_config": {"colour": 1}}, "the key 'colour'"),
        ({"attention_backend": "FLASH"}, "must be one of CPU, EAGER, TRITON, CPU_ATTN"),
        ({"attention_backend": "CPU", "attention_config": {"backend": "EAGER"}}, "different"),
        ({"hf_token": 7}, "hf_token must be"),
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
        ({"prompt": "a", "multi_modal_data": {"audio": 1}}, "multi_modal_data"),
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
    with pytest.raises(ValueError, match="lora_request must be a LoRARequest"):
        llm.chat([{"role": "user", "content": "a"}], lora_request="mine")


def test_defaults_of_the_model(llama, tmp_path, caplog):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_p": 0, "top_k": 7}')
    assert LLM(folder).get_default_sampling_params() == SamplingParams(top_k=7)
    assert "generation_config.json: top_p must be" in caplog.text
    assert LLM(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_harmless_vllm_arguments_change_nothing(llama, llm, caplog):
    ported = LLM(
        llama,
        limit_mm_per_prompt={"image": 0},
        language_model_only=True,
        disable_cascade_attn=True,
        max_lora_rank=16,
        enable_sleep_mode=False,
        model_impl="auto",
        logprobs_mode="raw_logprobs",
        scheduling_policy="fcfs",
        structured_outputs_config={"backend": "auto"},
        tokenizer_revision=None,
    )
    assert tiny.answers(ported.generate("a", tiny.greedy(5))) == tiny.answers(
        llm.generate("a", tiny.greedy(5))
    )
    assert not caplog.text
    LLM(llama, enable_log_requests=True)
    assert "enable_log_requests=True has no effect" in caplog.text


def test_vllm_fields_of_sampling_params():
    assert SamplingParams(extra_args=None, best_of=1, logits_processors=[]) == SamplingParams()
    for name, value in {"extra_args": {"a": 1}, "best_of": 3, "truncate_prompt_tokens": 9}.items():
        with pytest.raises(ValueError, match=f"{name}=.* is not supported"):
            SamplingParams(**{name: value})
    with pytest.raises(TypeError, match="max_token"):
        SamplingParams(max_token=3)


def test_vllm_names_of_attention_backends(llama, llm):
    assert AttentionBackendEnum["CPU_ATTN"] is AttentionBackendEnum.CPU_ATTN
    assert AttentionBackendEnum.CPU_ATTN is AttentionBackendEnum.CPU
    assert AttentionBackendEnum["TRITON_ATTN"] is AttentionBackendEnum.TRITON

    def kind(llm):
        return type(engine_of(llm).backends[0])

    flash = AttentionConfig(backend=AttentionBackendEnum.FLASH_ATTN)
    assert kind(LLM(llama, attention_config=flash)) is kind(llm)
    assert kind(LLM(llama, attention_backend="CPU_ATTN")) is kind(llm)
    assert kind(LLM(llama, attention_backend="EAGER")) is not kind(llm)


@pytest.mark.parametrize(
    ("content_format", "expected"),
    [("auto", "text:a;parts:b;"), ("string", "text:a;text:b;"), ("openai", "parts:a;parts:b;")],
)
def test_chat_template_content_format(llm, content_format, expected):
    template = (
        "{% for m in messages %}{% if m.content is string %}text:{{ m.content }}{% else %}parts:"
        "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %};{% endfor %}"
    )
    contents = ["a", [{"type": "text", "text": "b"}]]
    messages = [{"role": "user", "content": content} for content in contents]
    options = {"chat_template": template, "chat_template_content_format": content_format}
    assert llm.chat(messages, tiny.greedy(1), **options)[0].prompt == expected


def test_a_chat_prompt_gets_the_bos_that_its_template_leaves_out(llm, monkeypatch):
    tokenizer = llm.get_tokenizer()
    monkeypatch.setattr(tokenizer, "chat_adds_bos", True)
    result = llm.chat([{"role": "user", "content": "a"}], chat_template="{{ 'otter' }}")[0]
    assert result.prompt_token_ids == tokenizer.encode("otter")


def test_positional_arguments_of_beam_search_params():
    assert BeamSearchParams(4, 32, False, 0.0) == BeamSearchParams(4, 32)
    expected = BeamSearchParams(4, 32, length_penalty=2.0)
    assert BeamSearchParams(4, 32, False, 0.0, 2.0) == expected
    assert BeamSearchParams(4, 32, False, 0.0, length_penalty=2.0) == expected
    expected = dataclasses.replace(expected, include_stop_str_in_output=True)
    assert BeamSearchParams(4, 32, False, 0.0, 2.0, True) == expected
    with pytest.raises(ValueError, match="temperature"):
        BeamSearchParams(4, 32, False, 0.7)


def test_beams_that_would_end_at_once(llama, llm, tmp_path):
    prompt = tiny.random_tokens(5)
    first = llm.generate(tiny.ids(prompt), tiny.greedy(1))[0].outputs[0].token_ids[0]
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": first}))
    hasty, tokenizer = LLM(folder), llm.get_tokenizer()

    def beams(**fields):
        params = BeamSearchParams(3, 4, length_penalty=0, **fields)
        return hasty.beam_search(tiny.ids(prompt), params)[0].sequences

    assert beams()[0].text == tokenizer.decode(prompt)
    assert beams(include_stop_str_in_output=True)[0].text == tokenizer.decode([*prompt, first])
    settings = transformers.GenerationConfig(
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=4,
        min_new_tokens=4,
        eos_token_id=[first, tokenizer.eos_token_id],
        pad_token_id=0,
    )
    expected = tiny.reference_model(llama).generate(torch.tensor([prompt]), settings)
    assert [beam.tokens for beam in beams(min_tokens=4)] == expected.tolist()
    assert min(len(beam.tokens) for beam in beams(min_tokens=2)) > len(prompt) + 2
