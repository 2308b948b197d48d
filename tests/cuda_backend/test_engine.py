"""The engine gives the CPU's answers on a GPU, with all that it does around a step."""

import json
from pathlib import Path

import ggufs
import peft
import pytest
import quantized
import tiny
import torch
from tiny import ON_GPU, answers, ids, runner_of

from forerun import LLM, LoRARequest, SamplingParams
from forerun.backends.cuda import self_test
from forerun.backends.cuda.device import DeviceFullError
from forerun.backends.cuda.emulated import EmulatedDevice
from forerun.backends.cuda.memory import Budget
from forerun.backends.cuda.platform import device_named
from forerun.backends.cuda.self_test import compare, miniature_of
from forerun.backends.cuda.source import KernelSet
from forerun.backends.step import Span, Step
from forerun.checkpoints.packed import PackedLayout
from forerun.cli.main import main
from forerun.quantization.formats import COMPACT_FORMATS, FORMATS, bits_per_weight
from forerun.quantization.ggml import TYPES
from forerun.runner.model import Model

SHARED = tiny.random_tokens(37)
PROMPTS = [ids(SHARED + tiny.random_tokens(n, seed=n)) for n in (1, 9, 30)] + [ids([5, 9, 7] * 4)]
SAMPLED = SamplingParams(n=2, seed=3, max_tokens=6, ignore_eos=True, logprobs=1, prompt_logprobs=0)
LOOKUP = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 5, "adaptive": False}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 7, "num_gpu_blocks_override": 8, "max_model_len": 128},
        {"speculative_config": LOOKUP},
    ],
    ids=["batches and forks", "chunks and preemption", "drafts"],
)
def test_the_answers_are_the_cpus(llama, llm, options):
    with LLM(llama, **ON_GPU, **options) as ours:
        assert answers(ours.generate(PROMPTS, SAMPLED)) == answers(llm.generate(PROMPTS, SAMPLED))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "granite4 dense"])
@pytest.mark.sweep("granite")
def test_hybrids_with_drafts_and_prefixes(name, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[name])
    ours, theirs = LLM(folder, speculative_config=LOOKUP, **ON_GPU), LLM(folder)
    for prompts in (PROMPTS[2:], PROMPTS[1:3]):
        found, expected = (
            each.generate(prompts, tiny.greedy(7, logprobs=0)) for each in (ours, theirs)
        )
        assert answers(found) == answers(expected)
    assert found[1].num_cached_tokens


@pytest.mark.parametrize("quantization", [None, "q4_0"])
def test_adapters_in_one_batch(llama, quantization, tmp_path):
    requests = [None]
    for number, (rank, dtype) in enumerate([(5, torch.float32), (33, torch.float16)], 1):
        torch.manual_seed(number)
        config = peft.LoraConfig(init_lora_weights=False, r=rank, target_modules="all-linear")
        adapted = peft.get_peft_model(tiny.reference_model(llama), config)
        adapted.to(dtype).save_pretrained(tmp_path / str(number))
        requests.append(LoRARequest(str(number), number, str(tmp_path / str(number))))
    found, expected = (
        LLM(llama, enable_lora=True, max_lora_rank=64, quantization=quantization, **each).generate(
            [PROMPTS[3]] * 3, tiny.greedy(3, logprobs=0), lora_request=requests
        )
        for each in (ON_GPU, {})
    )
    assert answers(found) == answers(expected)
    assert len({each.outputs[0].cumulative_logprob for each in found}) == 3


def test_a_draft_model_and_its_target_both_fit_a_full_device(llama, monkeypatch):
    free = 2 * Budget().partial_bytes + (9 << 20)
    monkeypatch.setattr(EmulatedDevice, "memory", lambda _: (free, 2 * free))
    llm = LLM(llama, speculative_config={"model": llama}, device="emulated")
    placement = runner_of(llm).placement
    assert placement.draft.size.num_pages >= placement.size.num_pages
    models = (placement, placement.draft)
    working = placement.platform.working_bytes(
        placement.model.graph, placement.model.layout.formats, 512
    )
    assert sum(each.weight_bytes + each.cache_bytes + working for each in models) <= free


def test_a_passing_lack_of_memory_fails_only_its_step(llama, monkeypatch):
    def full(*_):
        raise DeviceFullError("the GPU is full")

    backend, step = runner_of(LLM(llama, **ON_GPU)).backend, Step((Span((3, 4), 0, [[0]], 1),))
    with monkeypatch.context() as patch, pytest.raises(DeviceFullError):
        patch.setattr(backend.device, "allocate", full)
        backend.run(step)
    assert backend.run(step).argmax_ids[0] >= 0


def test_the_self_test_has_each_format_in_few_layers(tmp_path):
    model = Model.to_generate(
        tiny.make_checkpoint(tmp_path, num_hidden_layers=9, **tiny.ROUND_SIZES)
    )
    formats = {w: FORMATS["q5_k" if ".8." in w.name else "q4_k"] for w in model.layout.formats}
    miniature, device = miniature_of(model.graph, formats), device_named(ON_GPU["device"])
    assert len(miniature.graph.caches) == 2 and {*miniature.formats.values()} == {*formats.values()}
    compare(miniature, KernelSet.of(model.graph, formats), device)


@pytest.mark.sweep
@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("name", ["flash_next", "deepseek", "gpt_oss"])
def test_the_self_test_of_a_mixture(tmp_path, monkeypatch, name, is_cut):
    tiny.needs_new_transformers()
    settings = (tiny.NATIVE_FAMILIES | {"flash_next": tiny.FLASH_NEXT})[name]
    model = Model.to_generate(tiny.make_checkpoint(tmp_path, **settings))
    if is_cut:
        monkeypatch.setattr(self_test, "MOST_EXPERT_VALUES", model.expert_bytes // 4 // 3)
    graph, formats = model.graph, model.layout.formats
    miniature = miniature_of(graph, formats)
    assert any(weight.experts < weight.whole.experts for weight in miniature.formats) == is_cut
    compare(miniature, KernelSet.of(graph, formats), device_named(ON_GPU["device"]))


@pytest.mark.parametrize("shape", ["qwen3.8-flash-next-4-layers", "glm-4.7-flash-3-layers"])
def test_the_self_test_of_a_large_mixture_fits_a_small_card(shape):
    count = "n_routed_experts" if "glm" in shape else "num_experts"
    folder = Path(__file__).parents[2] / "benchmarks" / "shapes" / shape
    options = {"load_format": "dummy", "quantization": "q4_0", "hf_overrides": {count: 512}}
    model = Model.to_generate(folder, **options)
    miniature = miniature_of(model.graph, model.layout.formats)
    assert PackedLayout.of(miniature.graph.weights, miniature.formats).size < 2e9


def test_a_prefix_is_reused(llama, llm):
    ours = LLM(llama, **ON_GPU)
    results = [ours.generate(prompt, tiny.greedy(2, logprobs=0))[0] for prompt in PROMPTS[:2]]
    assert [each.num_cached_tokens for each in results] == [0, 32]
    assert answers(results) == answers(llm.generate(PROMPTS[:2], tiny.greedy(2, logprobs=0)))


def test_a_page_has_the_cpus_bytes(llama):
    backends = [runner_of(LLM(llama, kv_cache_dtype="int8", **o)).backend for o in (ON_GPU, {})]
    for each in backends:
        each.run(Step((Span(tuple(SHARED[:16]), 0, [[3]], 0),)))
    assert backends[0].read(0, 3).tobytes() == backends[1].read(0, 3).tobytes()


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span((333,), 0, [[0]], 1), "outside the vocabulary"),
        (Span((3,), 0, [[1 << 20]], 1), "outside the cache"),
        (Span((3,), 16, [[0]], 1), "too few pages"),
        (Span((3,) * 600, 0, [range(40)], 1), "more rows"),
    ],
)
def test_a_bad_step_is_refused_and_the_next_runs(llama, span, message):
    backend = runner_of(LLM(llama, **ON_GPU)).backend
    with pytest.raises(ValueError, match=message):
        backend.run(Step((span,)))
    assert backend.run(Step((Span((3,), 0, [[0]], 1),))).argmax_ids[0] >= 0


def test_each_format_takes_little_more_than_its_files_bytes():
    kinds = [kind for kind in TYPES.values() if kind.name in FORMATS]
    for name, values, size, _ in kinds:
        ours = bits_per_weight(COMPACT_FORMATS.get(name, FORMATS[name]))
        assert round(ours * values / (8 * size), 2) <= 1.06, name
    assert len(kinds) > 20


def test_the_device_holds_what_was_placed_and_gets_it_back(tmp_path):
    llm = LLM(ggufs.with_random_blocks(tmp_path, "q4_k"), **ON_GPU)
    runner, memory = runner_of(llm), runner_of(llm).backend.memory
    placed, model = runner.placement, runner.model
    least = placed.weight_bytes + placed.cache_bytes
    working = runner.platform.working_bytes(model.graph, model.layout.formats, runner.max_rows)
    assert least < runner.backend.device_bytes < least + working
    llm.close()
    assert memory.size == 0


def test_a_profile_and_a_plan(llama, tmp_path, capsys):
    flags = ["--device", ON_GPU["device"], "--profile", tmp_path / "trace", "--dump-plan", tmp_path]
    main(["generate", str(llama), " ".join(tiny.CORPUS), "--max-tokens", "3", *map(str, flags)])
    assert "LINEAR up_proj, gated" in "".join(capsys.readouterr())
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert all(each["dur"] >= 0 for each in events if "dur" in each)
    # Embedding, the head and the argmax have four phases with the selection, and a layer five.
    assert len(json.loads((tmp_path / "plan-1-rows.json").read_text())["event_sizes"]) <= 4 + 2 * 6


def test_act_order_runs_in_its_own_bytes(tmp_path):
    quantized.gptq(tiny.make_checkpoint(tmp_path, **tiny.ROUND_SIZES), desc_act=True)
    ours, theirs = LLM(tmp_path, **ON_GPU), LLM(tmp_path)
    assert runner_of(ours).placement.weight_bytes == runner_of(theirs).placement.weight_bytes
    assert tiny.same_bits(*(tiny.logits_of(each, SHARED[:20], 18) for each in (ours, theirs)))
