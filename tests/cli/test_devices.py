from types import SimpleNamespace

import numpy as np
import pytest
from toy_chip import Attention, OnChip, ToyChip

from forerun.backends.eager import plugin


@pytest.fixture
def register(monkeypatch):
    def with_device(make):
        point = SimpleNamespace(load=lambda: make)
        monkeypatch.setattr(plugin, "installed_plugins", lambda: {"other": point})

    return with_device


def chip(**ops):
    device = ToyChip()
    device.ops = ops
    return lambda: device


def test_the_example_passes_its_check(forerun):
    run = forerun("check-device", "ToyChip")
    assert run.status == 0 and run.out.count("ok\n") == 6


def rotary(x, angles, head_dim):
    heads = x.read().reshape(len(x.read()), -1, head_dim)
    cos, sin = np.split(angles.read()[:, None], 2, axis=2)
    half = cos.shape[2]
    turned = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * (cos + 1j * sin)
    heads[..., : 2 * half] = np.concatenate([turned.real, turned.imag], axis=2)
    return OnChip(heads.reshape(len(heads), -1), x.dtype)


def test_the_other_ops_of_the_contract(forerun, register):
    def linear(x, weight, bias):
        return OnChip(x.read() @ weight.read().T + (bias.read() if bias else 0), x.dtype)

    def gelu_and_mul(gate, up):
        import torch

        activated = torch.nn.functional.gelu(torch.from_numpy(gate.read()), approximate="tanh")
        return OnChip(activated.numpy() * up.read(), up.dtype)

    register(
        chip(
            Embedding=lambda table, tokens: OnChip(table.read()[tokens], table.dtype),
            Linear=linear,
            RotaryEmbedding=rotary,
            GeluAndMul=gelu_and_mul,
            Elementwise=lambda kind, x, y: OnChip(getattr(np, kind)(x.read(), y.read()), x.dtype),
        )
    )
    run = forerun("check-device", "other")
    assert run.status == 0 and run.out.count("ok\n") == 10


class WithoutWindows(Attention):
    def attend(self, *arguments):
        return super().attend(*arguments[:-1], 0)


class WithoutCopies(Attention):
    def copy_page(self, source, target):
        self._cache[:, target] = 0


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ({"Attention": WithoutWindows}, "FAILED, over 0.002"),
        ({"Attention": WithoutCopies}, "FAILED, over 0.002"),
        ({"Linear": lambda x, w, b: OnChip(x.read() @ w.read().T, x.dtype)}, "FAILED, over"),
        ({"Linear": lambda x, w, b: x}, "the result has the shape"),
        ({"SiluAndMul": lambda gate, up: OnChip(up.read() * np.nan, up.dtype)}, "FAILED"),
        ({"RMSNorm": lambda x: x}, "FAILED, TypeError"),
        ({"LayerNorm": print}, "its op 'LayerNorm' is none of"),
    ],
)
def test_a_faulty_op_is_found(forerun, register, ops, message):
    register(chip(**ops))
    run = forerun("check-device", "other")
    assert run.status == 1 and message in run.out + run.err


def test_a_device_that_is_absent(forerun, register):
    def unplugged():
        raise OSError("no card found")

    assert "no plug-in has the name 'spyre' (toychip)" in forerun("check-device", "spyre").err
    register(unplugged)
    assert "the device other cannot be used: no card found" in forerun("check-device", "other").err


@pytest.mark.parametrize(
    "words",
    [
        ["--custom-ops", "all", "-RMSNorm", "-q", "none"],
        ["--custom_ops", "-RMSNorm"],
        ["--custom-ops", "+Linear +Attention", "--attention-backend", "eager"],
        ["--enforce-eager"],
        ["--device", "toychip"],
    ],
)
def test_flags(forerun, llama, words, caplog):
    common = ["the heron", "--temperature", 0, "--max-tokens", 8]
    assert (
        forerun("generate", llama, *words, *common).out == forerun("generate", llama, *common).out
    )
    assert ("on the reference" in caplog.text) == ("custom" in words[0])
    assert "on the native kernels" in caplog.text


def test_the_gain_over_one_call_for_each_op(forerun, llama):
    run = forerun("bench", llama, "--peer", "eager", "--measure", "decode", "--rounds", 1)
    assert "eager: cpu, op by op" in run.out and "times as fast" in run.out
