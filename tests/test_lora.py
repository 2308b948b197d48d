"""LoRA adapters, against peft."""

import asyncio
import json
import shutil

import gguf
import ggufs
import numpy as np
import openai
import peft
import pytest
import quantized
import safetensors.torch
import tiny
import torch
from loopback import serving
from mock_hub import MockHub
from tiny import answers, distance, greedy, ids

from forerun import LLM, AsyncLLM, BeamSearchParams, EngineArgs, LoRARequest, SamplingParams, native
from forerun.cli.main import main

TOKENS = tiny.random_tokens(90)
SCORED = SamplingParams(seed=3, max_tokens=12, ignore_eos=True, logprobs=1)


def make_adapter(base, folder, seed=0, **settings):
    """Saves a random adapter, and returns the request for it and peft's logprobs with it."""
    settings = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | settings
    torch.manual_seed(seed)
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    model = peft.get_peft_model(tiny.reference_model(base), config).eval()
    model.save_pretrained(folder)
    with torch.inference_mode():
        expected = model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(1).numpy()
    return LoRARequest(folder.name, seed + 1, str(folder)), expected


def logprobs(llm, request=None):
    params = greedy(1, prompt_logprobs=-1, detokenize=False)
    rows = llm.generate(ids(TOKENS), params, lora_request=request)[0].prompt_logprobs[1:]
    return np.array([[row[token].logprob for token in sorted(row)] for row in rows])


def agrees(llm, request, expected, share=0.01):
    """Says whether the error is small beside the adapter's own effect."""
    return distance(logprobs(llm, request), expected) < share * distance(logprobs(llm), expected)


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    kinds = [{}, {"r": 16, "target_modules": ["q_proj", "v_proj"]}, {"r": 33}]
    return [make_adapter(llama, folder / f"a{i}", i, **each) for i, each in enumerate(kinds)]


@pytest.mark.parametrize("name", ["llama3", "gemma3", "phi3", "qwen3_5", "gemma4 small"])
def test_families(tmp_path, name):
    settings = tiny.ALL_FAMILIES[name] | (tiny.rope("default") if name == "phi3" else {})
    base = tiny.make_checkpoint(tmp_path / "base", **settings)
    assert agrees(LLM(base, enable_lora=True), *make_adapter(base, tmp_path / "a"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {"use_rslora": True}),
        ("llama3", {"rank_pattern": {"up_proj": 9}, "alpha_pattern": {r"1\.mlp\.gate_proj": 40}}),
        ("llama3", {"target_modules": ["gate_proj", "lm_head"]}),
        ("mixtral", {"target_modules": ["q_proj", "o_proj"]}),
    ],
)
def test_settings(tmp_path, family, settings):
    base = tiny.make_checkpoint(tmp_path / "base", **tiny.ALL_FAMILIES[family])
    request, expected = make_adapter(base, tmp_path / "a", **settings)
    assert agrees(LLM(base, enable_lora=True), request, expected, 0.05)


def test_on_quantized_weights_gguf_and_ranks(tmp_path):
    base = tiny.make_checkpoint(tmp_path / "base", **tiny.ROUND_SIZES)
    plain = quantized.gptq(base, desc_act=True)
    case = make_adapter(plain, tmp_path / "a")
    assert agrees(LLM(base, enable_lora=True), *case, 0.1)
    assert agrees(LLM(ggufs.convert(plain, tmp_path / "m.gguf"), enable_lora=True), *case)
    with LLM(plain, enable_lora=True, tensor_parallel_size=3) as llm:
        assert agrees(llm, *case)


def as_gguf(request, path, architecture="llama"):
    """By the conventions of llama.cpp's convert_lora_to_gguf.py."""
    writer, names = (
        gguf.GGUFWriter(path, architecture),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
    )
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 7)
    tensors = safetensors.torch.load_file(f"{request.lora_path}/adapter_model.safetensors")
    for name, values in tensors.items():
        module, half = name.removeprefix("base_model.model.").split(".lora_")
        if half[0] == "B" and module.endswith(("q_proj", "k_proj")):
            values = values.reshape(-1, 2, 10, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{half[0].lower()}", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return LoRARequest("gguf", 9, path)


def test_a_gguf_adapter_is_the_same_adapter(llama, adapters, tmp_path):
    llm, (request, _) = LLM(llama, enable_lora=True), adapters[0]
    assert np.array_equal(logprobs(llm, as_gguf(request, tmp_path / "a")), logprobs(llm, request))
    with pytest.raises(ValueError, match="an adapter for qwen2, but the model is llama"):
        logprobs(llm, as_gguf(request, tmp_path / "b", "qwen2"))


@pytest.mark.parametrize("quantization", [None, "q4_0"])
def test_each_request_of_a_mixed_batch_has_the_bits_that_it_has_alone(
    llama, adapters, quantization, monkeypatch
):
    requests = [None, *(each for each, _ in adapters)] * 3
    prompts = [ids(TOKENS[: 90 - 7 * index]) for index in range(len(requests))]
    alone = LLM(
        llama,
        quantization=quantization,
        enable_lora=True,
        enable_prefix_caching=False,
        num_threads=1,
    )
    plain = LLM(llama, quantization=quantization)
    expected = [
        (alone if request else plain).generate(prompt, SCORED, lora_request=request)[0]
        for prompt, request in zip(prompts, requests, strict=True)
    ]
    drafts = {"method": "ngram", "adaptive": False, "prompt_lookup_min": 1}
    crowded = {"max_num_batched_tokens": 37, "num_gpu_blocks_override": 20, "num_threads": 3}
    for index, isa in enumerate(native.core().supported_isas()):
        monkeypatch.setenv("FORERUN_ISA", isa)
        options = crowded if index % 2 else {"speculative_config": drafts}
        llm = LLM(llama, quantization=quantization, enable_lora=True, **options)
        assert answers(llm.generate(prompts, SCORED, lora_request=requests)) == answers(expected)


def test_the_prefix_cache_goes_by_content(llama, adapters, tmp_path):
    llm, request = LLM(llama, enable_lora=True), LoRARequest("same", 1, tmp_path / "a")

    def cached(request):
        return llm.generate(ids(TOKENS), SCORED, lora_request=request)[0].num_cached_tokens

    assert [cached(None), cached(adapters[0][0]), cached(adapters[0][0])] == [0, 0, 80]
    shutil.copytree(adapters[0][0].lora_path, request.lora_path)
    assert cached(request) == 80
    path = tmp_path / "a/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 3}))
    assert cached(request) == 0


def test_more_adapters_than_are_kept(llama, tmp_path):
    requests = [make_adapter(llama, tmp_path / str(i), i, r=2)[0] for i in range(12)]
    llm = LLM(llama, enable_lora=True)
    together = llm.generate(["otter"] * 12, SCORED, lora_request=requests)
    in_turn = [llm.generate("otter", SCORED, lora_request=each)[0] for each in requests * 2]
    assert answers(in_turn) == answers(together) * 2
    assert len(tiny.runner_of(llm).backend._adapters) == 9


def test_every_way_to_ask(llama, adapters):
    llm, (request, _) = LLM(llama, enable_lora=True), adapters[0]
    messages, params = [{"role": "user", "content": "otter"}], greedy(8)
    result = llm.chat(messages, params, lora_request=request)[0]
    prompt, text = ids(result.prompt_token_ids), result.outputs[0].text
    assert text != llm.chat(messages, params)[0].outputs[0].text
    assert (
        "".join(p.outputs[0].text for p in llm.stream(messages, params, lora_request=request))
        == text
    )
    beams = llm.beam_search(prompt, BeamSearchParams(1, 8, True), lora_request=request)
    assert beams[0].sequences[0].tokens[-8:] == result.outputs[0].token_ids

    async def ask():
        engine = AsyncLLM(EngineArgs(llama, enable_lora=True))
        return [each async for each in engine.generate(prompt, params, "a", lora_request=request)]

    assert asyncio.run(ask())[-1].outputs[0].text == text
    modules = (
        f"one={request.lora_path}",
        json.dumps({"name": "two", "path": adapters[1][0].lora_path}),
    )
    with serving(llama, "--served-model-name=base", "--lora-modules", *modules) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        assert [each.id for each in client.models.list()] == ["base", "one", "two"]
        fields = {"temperature": 0, "max_tokens": 8, "extra_body": {"ignore_eos": True}}
        one, base = (
            client.chat.completions.create(model=name, messages=messages, **fields)
            for name in ("one", "base")
        )
        assert one.model == "one"
        assert one.choices[0].message.content == text != base.choices[0].message.content
        plain = client.completions.create(model="one", prompt=result.prompt_token_ids, **fields)
        assert plain.choices[0].text == text


def test_an_adapter_beside_merged_weights_is_applied_once(llama, adapters, tmp_path):
    request, expected = adapters[0]
    merged = peft.PeftModel.from_pretrained(tiny.reference_model(llama), request.lora_path)
    merged.merge_and_unload().save_pretrained(tmp_path)
    tiny.save_tokenizer(shutil.copytree(request.lora_path, tmp_path, dirs_exist_ok=True))
    for options in {}, {"enable_lora": False}:
        assert distance(logprobs(LLM(tmp_path, **options)), expected) < 1e-3


def test_a_base_that_cannot_be_loaded_gets_advice(llama, adapters, tmp_path):
    settings = {"quantization_config": {"quant_method": "bitsandbytes"}}
    base = tiny.copy_checkpoint(llama, tmp_path / "base", **settings)
    file = shutil.copytree(adapters[0][0].lora_path, tmp_path / "a") / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(base)})
    )
    with pytest.raises(ValueError, match=r"bitsandbytes.*the plain one.*lora_request"):
        LLM(file.parent)


def test_an_adapter_as_the_model(llama, adapters, tmp_path):
    request, expected = adapters[0]
    beside = shutil.copytree(
        request.lora_path, shutil.copytree(llama, tmp_path / "m"), dirs_exist_ok=True
    )
    for llm in LLM(request.lora_path), LLM(beside), LLM(request.lora_path, tensor_parallel_size=2):
        with llm:
            assert distance(logprobs(llm), expected) < 1e-3
    assert np.array_equal(logprobs(LLM(beside, enable_lora=False)), logprobs(LLM(llama)))
    assert main(["compare", request.lora_path]) != 0
    hub, text = (
        MockHub(tmp_path, {"a/lora": beside.parent / "alone"}),
        LLM(beside).generate("otter", greedy(5)),
    )
    shutil.copytree(request.lora_path, tmp_path / "alone")
    words = "generate", "a/lora", "otter", "--temperature=0", "--max-tokens=5", "--ignore-eos"
    assert hub.forerun(*words).stdout == text[0].outputs[0].text + "\n"
    hub.stop()
    assert hub.forerun(*words).stdout == text[0].outputs[0].text + "\n"


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True is not supported"),
        ({"peft_type": "IA3"}, {}, "peft_type='IA3' is not supported"),
        ({"init_lora_weights": "pissa"}, {}, "'pissa' is not supported"),
        ({"alora_invocation_tokens": [4]}, {}, "alora_invocation_tokens"),
        ({"lora_alpha": "big"}, {}, "lora_alpha must be"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern has"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(333, 72)}, "modules_to_save"),
        ({}, {f"{Q}.lora_A.weight": None}, "q_proj.weight lacks its A"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(5, 70)}, r"do not fit the model's \[120, 72\]"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(())}, "do not fit"),
        ({}, {f"{Q}.lora_B.weight": torch.ones(120, 5) / 0}, "holds NaN"),
        (
            {},
            {f"{Q.replace('0', '2')}.lora_{half}.weight": torch.ones(1, 1) for half in "AB"},
            "layers.2.self_attn.q_proj.weight, but the model has no such matrix",
        ),
    ],
)
def test_an_adapter_that_cannot_be_applied(llama, adapters, tmp_path, settings, tensors, message):
    folder = shutil.copytree(adapters[0][0].lora_path, tmp_path / "a")
    config, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    tensors = safetensors.torch.load(file.read_bytes()) | tensors
    safetensors.torch.save_file({k: v for k, v in tensors.items() if v is not None}, file)
    llm = LLM(llama, enable_lora=True)
    with pytest.raises(ValueError, match=message):
        llm.generate("a", lora_request=LoRARequest("a", 1, folder))
    assert llm.generate("a")[0].finished


def test_requests_and_engines_that_cannot_have_one(llama, llm, adapters):
    request = adapters[2][0]
    for engine, given, message in [
        (llm, request, "needs enable_lora=True"),
        (llm, [request, None], "1 prompts but 2 lora_request"),
        (LLM(llama, enable_lora=True, max_lora_rank=32), request, r"rank 33.*max_lora_rank \(32"),
        (LLM(llama, enable_lora=True), LoRARequest("a", 1, llama), "is no adapter"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.generate("a", lora_request=given)
