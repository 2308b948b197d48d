"""Which backend and device a setting gives, and what it says when it cannot."""

import logging
import subprocess
import sys

import pytest
import tiny
import torch

from forerun import LLM
from forerun.backends import choice
from forerun.backends.cuda import card
from forerun.backends.triton.platform import TritonPlatform
from forerun.config import AttentionBackendEnum, AttentionConfig, CompilationConfig
from forerun.config.arguments import EngineArgs
from forerun.config.devices import ALL_OPS, tuned_ops
from forerun.runner.model import Model
from forerun.runner.placement import place_model


def test_auto_imports_no_pytorch_without_a_gpu(llama, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    script = (
        "import sys, forerun.backends.choice as c; c.GPU_DRIVERS = c.NVIDIA_DRIVERS = ()\n"
        f"from forerun import LLM; LLM({str(llama)!r}, device='auto').generate('a')\n"
        f"LLM({str(llama)!r}, enforce_eager=True).generate('a')\n"
        "assert not {'torch', 'triton'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("capability", "expected", "message"),
    [
        (None, "cpu", "runs on: cpu"),
        ((7, 5), "cpu", "runs on: cpu"),
        ((8, 0), "triton", "runs on: triton on cuda"),
    ],
)
def test_after_cuda_auto_takes_triton_only_where_that_runs(
    capability, expected, message, monkeypatch, caplog
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for drivers in ("GPU_DRIVERS", "NVIDIA_DRIVERS"):
        monkeypatch.setattr(choice, drivers, [__file__])
    monkeypatch.setattr("forerun.backends.cuda.platform.card", lambda _: card.card(99))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")
    monkeypatch.setattr("forerun.backends.pytorch.checked_device", lambda name: name)
    monkeypatch.setattr("forerun.backends.pytorch._fault_of_triton", lambda: "")
    with caplog.at_level(logging.INFO, "forerun"):
        assert choice.chosen_platform(EngineArgs("m")).name == expected
    assert message in caplog.text
    assert choice.chosen_platform(EngineArgs("m", device="xpu")).label == "op by op on xpu"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda"}, "the cuda backend cannot run on the device cuda: .* needs no GPU"),
        ({"backend": "cuda", "device": "cpu"}, "its devices are cuda, cuda:N and emulated"),
        ({"device": "emulated", "attention_backend": "EAGER"}, "no choice of kernels"),
        ({"device": "xpu", "backend": "eager"}, "PyTorch cannot use the device 'xpu'"),
        ({"device": "mps"}, "PyTorch cannot use the device 'mps'"),
        ({"device": "spyre"}, "PyTorch cannot use the device 'spyre'.*plug-ins are toychip"),
        ({"device": "cuda", "backend": "cpu"}, "the backend cpu cannot run on the device cuda"),
        ({"backend": "triton"}, "it needs a GPU, or TRITON_INTERPRET=1"),
        ({"backend": "tpu"}, "one of cpu, cuda, eager, triton, toychip"),
        ({"attention_config": {"backend": "FLASH"}}, "one of CPU, EAGER, TRITON, .*TOYCHIP"),
        ({"compilation_config": {"custom_ops": ["+Norm"]}}, "one of Embedding, RMSNorm, "),
        ({"compilation_config": {"custom_ops": ["all", "none"]}}, "contradicts itself"),
        ({"compilation_config": {"custom_opts": []}}, "the key 'custom_opts'"),
        ({"enforce_eager": True, "dump_plan": "plans"}, "op by op, there is no plan"),
        ({"device": "toychip", "block_size": 32}, "a multiple of 64 on toychip"),
        ({"device": "toychip", "dtype": "bfloat16"}, "computes in float32 or float16"),
    ],
)
def test_refusals(llama, arguments, message, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match=message):
        LLM(llama, **arguments)


def test_custom_ops():
    def chosen(*entries):
        return tuned_ops(CompilationConfig(custom_ops=list(entries)))

    assert chosen() == chosen("all") == tuned_ops({"cudagraph_mode": 0}) == tuned_ops(3) == ALL_OPS
    assert chosen("none") == set()
    assert chosen("+RMSNorm", "+SiluAndMul") == chosen("none,+rms_norm +silu_and_mul")
    assert chosen("+RMSNorm +SiluAndMul") == {"RMSNorm", "SiluAndMul"}
    assert chosen("all", "-RMSNorm") == chosen("-RMSNorm") == ALL_OPS - {"RMSNorm"}


def test_the_defaults_keep_the_persistent_kernel(llama):
    llm = LLM(
        llama,
        compilation_config=CompilationConfig(custom_ops=[]),
        attention_config=AttentionConfig(backend=AttentionBackendEnum["CPU"]),
    )
    assert tiny.runner_of(llm).platform.label == "cpu"
    assert tiny.runner_of(LLM(llama, backend="toychip")).config.block_size == 64


def test_a_triton_that_cannot_start_is_an_obstacle(monkeypatch):
    from forerun.backends.pytorch import triton_obstacle

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    if not tiny.GPU:
        assert "Triton does not start" in triton_obstacle("cuda")
    monkeypatch.setattr("triton.__version__", "3.1.0")
    assert "3.1.0 is too old" in triton_obstacle("cuda")


def test_the_share_of_a_gpus_memory_is_for_all_models(llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (700, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 300)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 250)
    gpu, model = TritonPlatform(device="cuda"), Model.to_generate(llama)
    assert (gpu.available_memory(0.4), gpu.available_memory(1)) == (150, 750)
    with pytest.raises(ValueError, match=r"on cuda, the weights take .* device='cpu'"):
        place_model(
            model, EngineArgs("m"), gpu, model.layout.size + 100_000
        )  # Its tiles are padded.
