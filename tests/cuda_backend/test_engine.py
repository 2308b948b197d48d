"""The engine gives the CPU's answers on a GPU, with all that it does around a step."""

import json

import ggufs
import peft
import pytest
import quantized
import tiny
import torch
from tiny import ON_GPU, answers, ids, runner_of

from forerun import LLM, LoRARequest, SamplingParams
from forerun.backends.step import Span, Step
from forerun.cli.main import main
from forerun.llm import engine_of
from forerun.quantization.formats import COMPACT_FORMATS, FORMATS, bits_per_weight
from forerun.quantization.ggml import TYPES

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


def test_a_draft_model_runs_there_too(llama, llm):
    config = {"model": llama, "num_speculative_tokens": 3, "adaptive": False}
    ours = LLM(llama, speculative_config=config, **ON_GPU)
    found, expected = (each.generate(PROMPTS[0], tiny.greedy(9)) for each in (ours, llm))
    assert answers(found) == answers(expected)
    assert [type(each).__name__ for each in engine_of(ours).backends] == ["CudaBackend"] * 2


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
    working = runner.platform.working_bytes(model.graph, model.layout, runner.max_rows)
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
