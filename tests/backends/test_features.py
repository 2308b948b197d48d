"""Each feature on each backend: it does what it does on the CPU, or it is refused by name."""

import numpy as np
import peft
import pytest
import seeing
import tiny
import torch
from drafters import Eagle3
from on_triton import DEVICE
from tiny import greedy, ids, runner_of

from forerun import LLM, LoRARequest
from forerun.speculation.picking import Picker
from forerun.speculation.source import Source

BACKENDS = {
    "cpu": {},
    "op by op": {"enforce_eager": True},
    "numpy": {"backend": "eager"},
    "pytorch": {"backend": "eager", "device": "cpu", "compilation_config": {"custom_ops": "none"}},
    "plug-in": {"backend": "toychip"},
    "cuda": tiny.ON_GPU,
    "triton": {"backend": "triton", "device": DEVICE, "max_model_len": 512},
}
PROMPT, SCORED = ids(tiny.random_tokens(70)), greedy(3, logprobs=0, prompt_logprobs=0)
pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.usefixtures("quicker_interpreter"),
]


def assert_alike(found, expected, backend):
    assert backend != "cuda" or tiny.answers(found) == tiny.answers(expected)
    (tokens, ours), (wanted, theirs) = (seeing.logprobs_of(each[0]) for each in (found, expected))
    assert tokens == wanted and abs(ours - theirs).max() < 0.03


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5", "gemma4 dense", "deepstack"])
@pytest.mark.sweep("smolvlm-(?!triton)", "qwen3_5-(numpy|triton)", "dense-numpy")
def test_images(name, backend, tmp_path):
    folder = seeing.make_checkpoint(tmp_path, name)
    llm, question = LLM(folder, **BACKENDS[backend]), seeing.asking(seeing.picture(20, 17), "a")
    if backend == "triton" and name != "smolvlm":
        with pytest.raises(ValueError, match="the triton backend cannot run"):
            llm.chat(question, SCORED)
    else:
        assert_alike(llm.chat(question, SCORED), LLM(folder).chat(question, SCORED), backend)
        assert runner_of(llm).placement.encoder_platform.name == ("cpu", "cuda")[backend == "cuda"]


def test_adapters(backend, llama, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, r=5, target_modules="all-linear")
    peft.get_peft_model(tiny.reference_model(llama), config).save_pretrained(tmp_path)
    if backend == "triton":
        with pytest.raises(ValueError, match="the triton backend cannot run LoRA adapters"):
            LLM(llama, enable_lora=True, **BACKENDS[backend])
        return
    ours, theirs = (LLM(llama, enable_lora=True, **each) for each in (BACKENDS[backend], {}))
    for request in (LoRARequest("a", 1, str(tmp_path)), None):
        results = (each.generate(PROMPT, SCORED, lora_request=request) for each in (ours, theirs))
        assert_alike(*results, backend)


def test_drafters(backend, llama, tmp_path, monkeypatch):
    """The drafter gets the same states, and so has the same logits."""
    torch.manual_seed(0)
    Eagle3(llama, tmp_path / "own")
    config = {"model": tmp_path / "own", "adaptive": False, "quantization": "none"}
    rows, extend = [], Picker.extend
    monkeypatch.setattr(Picker, "extend", lambda *a: rows.append(a[2].copy()) or extend(*a))
    drafts, propose = [], Source.propose
    monkeypatch.setattr(Source, "propose", lambda *a: drafts.extend(d := propose(*a)) or d)
    found, expected = (
        LLM(llama, speculative_config=config, **each).generate(PROMPT, greedy(6))[0].outputs[0]
        for each in (BACKENDS[backend], {})
    )
    assert found.token_ids == expected.token_ids and len(rows) > 8
    if backend == "cuda":  # Its logits stay on the device.
        ours, theirs = drafts[: len(drafts) // 2], drafts[len(drafts) // 2 :]
        assert [each.tokens for each in ours] == [each.tokens for each in theirs]
    else:
        assert tiny.worst_row(*np.split(np.array(rows), 2)) < 0.01


@pytest.mark.parametrize("name", ["llama3", "qwen3_5"])
@pytest.mark.sweep("llama3", "qwen3_5-(?!triton)")
def test_the_prefix_folder(name, backend, tmp_path):
    folder = tiny.make_checkpoint(tmp_path / "model", **tiny.ALL_FAMILIES[name])
    if backend == "plug-in":
        with pytest.raises(ValueError, match="a plug-in's cache cannot be read"):
            LLM(folder, prefix_cache_dir=tmp_path / "prefixes", **BACKENDS[backend])
        return
    results = []
    for _ in range(2):
        with LLM(folder, prefix_cache_dir=tmp_path / "prefixes", **BACKENDS[backend]) as llm:
            results += llm.generate(PROMPT, greedy(2, logprobs=0))
    assert [each.num_cached_tokens for each in results] == [0, 64]
    first, again = (each.outputs[0].cumulative_logprob for each in results)
    assert np.isclose(first, again, atol=1e-3) and (backend != "cuda" or first == again)
