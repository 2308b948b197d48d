"""A model that is split between a GPU and the CPU has the CPU's bits, within the GPU's limit."""

import json
import logging

import peft
import pytest
import seeing
import tiny
import torch
from drafters import Pair
from random_shapes import MTP, random_deployment
from tiny import ON_GPU, answers, greedy, ids, logits_of, runner_of, same_bits

from forerun import LLM, LoRARequest, SamplingParams, machine
from forerun.backends.cuda.device import DeviceFullError
from forerun.backends.cuda.platform import device_named
from forerun.cli.main import main
from forerun.engine import loading
from forerun.graph.splitting import Split

TOKENS = tiny.random_tokens(61)
PROMPTS = [ids(TOKENS[:40]), ids([5, 9, 7] * 4), ids(TOKENS[:37])]
PARAMS = [greedy(9, logprobs=0), SamplingParams(seed=1, max_tokens=12, top_k=5), greedy(5)]
LOOKUP = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3, "adaptive": False}
SMALL = {"max_model_len": 128, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 16}
WIDE = {"intermediate_size": 2048, "num_hidden_layers": 3}
MANY = {"num_experts": 24, "num_experts_per_tok": 3, "moe_intermediate_size": 192}
SHAPES = {
    "dense": tiny.FAMILIES["llama3"] | WIDE,
    "hybrid": tiny.ALL_FAMILIES["qwen3_5"] | {"intermediate_size": 2048},
    "experts": tiny.ALL_FAMILIES["qwen3_5_moe"] | MANY,
}


def backend_of(llm):
    return runner_of(llm).backend


def streaming(llm, is_on):
    """Has every step of many rows stream the CPU's weights, or none."""
    backend_of(llm)._streams = lambda rows: is_on and rows > 16
    return llm


def limits_of(folder, count, **options):
    """Returns limits that each give another split, from the largest down."""
    settings = {**ON_GPU, **SMALL, **options}
    whole, found = LLM(folder, gpu_memory_bytes=1 << 25, **settings), {}
    for limit in range(2 * runner_of(whole).model.layout.size + (4 << 20), 0, -(1 << 17)):
        args = loading.EngineArgs(folder, gpu_memory_bytes=limit, **settings)
        try:
            found[loading.place(loading.describe(args), limit).split] = limit
        except ValueError:
            break
    limits = [limit for split, limit in found.items() if split.on_cpu]
    assert len(limits) > 1
    return [*limits[: -1 : max(1, len(limits) // count)], limits[-1]]


@pytest.mark.parametrize("name", tiny.ALL_FAMILIES)
@pytest.mark.sweep(r"^gemma4 moe", "gpt_oss", "nemotron_h moe")
def test_every_family_with_all_its_layers_on_the_cpu(name, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[name])
    ours = LLM(folder, n_gpu_layers=0, quantization="q8_0", **ON_GPU)
    expected = logits_of(LLM(folder, quantization="q8_0"), TOKENS[:23])
    assert runner_of(ours).placement.split.on_cpu
    for streams in (False, True):
        assert same_bits(logits_of(streaming(ours, streams), TOKENS[:23], 20), expected)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.sweep("dense", "experts")
def test_any_split_with_drafts_and_batches_stays_within_its_limit(name, tmp_path, request):
    folder = tiny.make_checkpoint(tmp_path, **SHAPES[name])
    expected = answers(LLM(folder).generate(PROMPTS, PARAMS))
    limits = limits_of(folder, 99 if request.config.getoption("--full") else 2)
    for number, limit in enumerate(limits):
        with LLM(
            folder, gpu_memory_bytes=limit, speculative_config=LOOKUP, **SMALL, **ON_GPU
        ) as llm:
            assert answers(streaming(llm, number % 2).generate(PROMPTS, PARAMS)) == expected
            budget = runner_of(llm).platform.budget
            assert budget.taken == tiny.metrics_of(llm)["device_memory_bytes"] <= limit
        assert budget.taken == 0


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "nemotron_h moe"])
@pytest.mark.sweep("gpt_oss")
def test_no_answer_depends_on_a_cache_that_churns(name, tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.backends.cuda.crossing.HALF_LIFE", 0.5)
    monkeypatch.setattr("forerun.runner.placement.choose_split", with_two_slots)
    folder = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[name])
    ours = streaming(LLM(folder, quantization="q8_0", **SMALL, **ON_GPU), False)
    theirs = LLM(folder, quantization="q8_0")
    for chunk in (1, 3, 20):
        assert same_bits(*(logits_of(each, TOKENS[:24], chunk) for each in (ours, theirs)))
    hits, misses, uploads = backend_of(ours).crossings.relay.counts
    assert hits > 20 and misses > 20 and uploads > 2 * len(runner_of(ours).model.graph.layers) + 4


def with_two_slots(model, *_):
    experts = frozenset(weight for weight in model.layout.formats if weight.experts)
    return Split(experts, experts, 2)


def test_a_step_crosses_without_python(llama, traffic):
    llm = LLM(llama, n_gpu_layers=0, **ON_GPU)
    logits_of(llm, TOKENS[:1])
    assert traffic["step"] == 0 and traffic["downloads"] == 2  # the logits, and the pick


def test_adapters_images_and_drafters(llama, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, r=5, target_modules="all-linear")
    peft.get_peft_model(tiny.reference_model(llama), config).save_pretrained(tmp_path / "lora")
    requests = [LoRARequest("a", 1, str(tmp_path / "lora")), None, None]
    sighted, pair = seeing.make_checkpoint(tmp_path / "eyes", "smolvlm"), Pair("mtp", tmp_path)
    question, found = seeing.asking(seeing.picture(20, 17), "a"), []
    for options in (ON_GPU | {"n_gpu_layers": 1}, {}):
        adapted = LLM(llama, enable_lora=True, **options)
        results = streaming(adapted, True).generate(PROMPTS, PARAMS, lora_request=requests)
        results += LLM(sighted, **options).chat(question, PARAMS[0])
        results += pair.load(**options).generate(PROMPTS[1], PARAMS[0])
        found.append(answers(results))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("flags", "layers", "only_experts"),
    [
        ({"cpu_moe": True}, {0, 1}, True),
        ({"n_cpu_moe": 1}, {0}, True),
        ({"n_gpu_layers": 1}, {0}, False),
        ({"n_gpu_layers": 99}, set(), True),
        ({"cpu_offload_gb": 1e-6}, {0}, True),
    ],
)
def test_the_flags_of_vllm_and_llama_cpp(flags, layers, only_experts, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES["mixtral"])
    deployment = loading.describe(loading.EngineArgs(folder, **flags, **ON_GPU))
    split = loading.place(deployment, 1 << 30).split
    assert {int(weight.name.split(".")[2]) for weight in split.on_cpu} == layers
    assert all(weight.experts for weight in split.on_cpu) == only_experts and not split.slots


def test_mlps_leave_a_12_gb_card_before_layers_and_experts_before_either():
    def placed(shape, gib, **settings):
        settings |= {"device": "emulated", "gpu_memory_bytes": gib << 30}
        return loading.place(random_deployment(shape, "q4_k_m", **settings), gib << 30)

    dense, small = placed("qwen3-8b", 4), placed("qwen3-8b", 2)
    assert all(".mlp." in weight.name for weight in dense.split.on_cpu)
    assert dense.size.max_model_len >= 4096 and any("attn" in w.name for w in small.split.on_cpu)
    mixture = placed("qwen3.5-35b-a3b", 11, speculative_config=MTP)
    assert all(weight.experts for weight in mixture.split.on_cpu) and mixture.split.slots > 64
    assert mixture.size.max_model_len >= 32768 and mixture.max_rows == 2048


def test_a_small_card_gives_the_context_what_is_left():
    def context(mib):
        settings = {"device": "emulated", "gpu_memory_bytes": mib << 20}
        placed = loading.place(random_deployment("qwen3-8b", "q4_k_m", **settings), mib << 20)
        return placed.size.max_model_len

    assert 0 < context(1400) < context(1500) < 4096


def test_adapters_have_room_and_idle_ones_make_way(tmp_path):
    folder, requests = tiny.make_checkpoint(tmp_path / "model", **SHAPES["dense"]), []
    for number in range(1, 4):
        config = peft.LoraConfig(init_lora_weights=False, r=16, target_modules="all-linear")
        adapted = peft.get_peft_model(tiny.reference_model(folder), config)
        adapted.save_pretrained(tmp_path / str(number))
        requests.append(LoRARequest(str(number), number, str(tmp_path / str(number))))
    ours = LLM(folder, enable_lora=True, gpu_memory_bytes=7 << 20, **ON_GPU)
    theirs = LLM(folder, enable_lora=True)
    for request in [*requests, requests[0]]:
        found, expected = (
            each.generate(ids([5]), greedy(1, logprobs=0), lora_request=request)
            for each in (ours, theirs)
        )
        assert answers(found) == answers(expected)


def test_the_load_and_info_say_what_lies_where(tmp_path, caplog, capsys):
    folder = tiny.make_checkpoint(tmp_path, **SHAPES["dense"])
    limit = limits_of(folder, 1)[0]
    caplog.set_level(logging.INFO, "forerun")
    llm = LLM(folder, gpu_memory_bytes=limit, **SMALL, **ON_GPU)
    placement = runner_of(llm).placement
    assert caplog.text.count("tokens are on the GPU") == 1
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    main(["info", str(folder), "--json", f"--gpu-memory-bytes={limit}", *flags])
    told = json.loads(capsys.readouterr().out)
    assert (told["cpu_bytes"], told["disk_bytes"]) == (placement.cpu_weight_bytes, 0)
    assert tiny.metrics_of(llm)["device_memory_bytes"] <= told["gpu_bytes"] <= limit


def test_too_little_memory_anywhere_is_named(tmp_path, monkeypatch, capsys):
    folder = tiny.make_checkpoint(tmp_path / "dense", **SHAPES["dense"])
    with pytest.raises(ValueError, match=r"still needs .* for the context. Raise gpu_memory_bytes"):
        LLM(folder, gpu_memory_bytes=200_000, **ON_GPU)
    monkeypatch.setattr(machine, "available_memory", lambda: 500_000)
    main(["info", str(folder), "--gpu-memory-bytes=1G", "-ngl", "0"])
    assert "RAM that is available" in capsys.readouterr().out
    folder = tiny.make_checkpoint(tmp_path / "experts", **SHAPES["experts"])
    main(["info", str(folder), "--gpu-memory-bytes=1G", "--cpu-moe"])
    (verdict,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("fits"))
    assert "yes" not in verdict and "disk" in verdict


def test_it_is_placed_again_if_the_memory_goes_meanwhile(tmp_path, monkeypatch):
    folder, device = tiny.make_checkpoint(tmp_path, **SHAPES["dense"]), device_named("emulated")
    size, allocate, free = limits_of(folder, 1)[0], device.allocate, [1 << 30]

    def taken_by_another(wanted, is_constant=False):
        if free[0] > size:
            free[0] = size
            raise DeviceFullError("the GPU is full")
        return allocate(wanted, is_constant)

    monkeypatch.setattr(device, "memory", lambda: (free[0], 1 << 30))
    monkeypatch.setattr(device, "allocate", taken_by_another)
    llm = LLM(folder, device="emulated", gpu_memory_bytes=size * 2, **SMALL)
    assert runner_of(llm).placement.split.on_cpu
    assert same_bits(*(logits_of(each, TOKENS[:3]) for each in (llm, LLM(folder))))
