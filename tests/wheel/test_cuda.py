"""The wheel has the GPU's sources, and this system's NVRTC compiles them. That needs no card."""

import pytest

from forerun import LLM
from forerun.backends import choice
from forerun.backends.cuda.nvrtc import cubin_of
from forerun.backends.cuda.source import KernelSet

pytest.importorskip("cuda.bindings")


def test_the_kernels_compile(models, cache):
    wanted = KernelSet(frozenset(["q4_0"]), expert_formats=frozenset())
    cubin = cubin_of(wanted, 86)
    assert cubin.startswith(b"\x7fELF") and all(name.encode() in cubin for name in wanted.kernels)
    assert len(list((cache / "kernels").iterdir())) == 1


def test_a_missing_driver_is_named(models):
    if choice._has_gpu(choice.NVIDIA_DRIVERS):
        pytest.skip("this machine has a driver")
    with pytest.raises(ValueError, match="driver is not installed"):
        LLM(models / "tiny", backend="cuda")
