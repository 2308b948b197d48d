"""An installed wheel picks the best kernels, and gives Linux's bits with each that it can run."""

import json
import os
import platform

import pytest
from bits import RECORD, digests, real_answer
from numpy._core._multiarray_umath import __cpu_features__ as CPU

from forerun import LLM, native

RECORDED = json.loads(RECORD.read_text())


def test_the_kernels_are_those_that_the_cpu_has(models):
    """NumPy asks the CPU by itself. It has no name for AVX-VNNI or i8mm."""
    found = native.core().supported_isas()
    if platform.machine().lower() in ("arm64", "aarch64"):
        assert ("neon" in found) == CPU["ASIMDDP"]
    else:
        assert ("avx2" in found) == (CPU["AVX2"] and CPU["FMA3"])
        assert ("avx512bw" in found) == CPU["AVX512_SKX"]
        assert ("avx512" in found) == (CPU["AVX512_SKX"] and CPU["AVX512VNNI"])
    assert found[-1] == "scalar" and native.isa_name() == found[0]
    assert found[0] == os.environ.get("FORERUN_TEST_BEST_ISA", found[0])


def bits_of(name, models, expected):
    arguments = expected["cases"][name]
    return digests(LLM(**arguments | {"model": models / arguments["model"]}))


@pytest.mark.parametrize("name", [name for name in RECORDED if "ranks" not in name])
def test_the_recorded_bits(name, models, expected):
    assert bits_of(name, models, expected) == RECORDED[name]


@pytest.mark.parametrize("name", ["llama3 float32", "llama3 q4_0", "qwen3_5_moe q4_0"])
@pytest.mark.parametrize("isa", native.core().supported_isas()[1:])
def test_the_other_kernels(isa, name, models, expected, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", isa)
    assert bits_of(name, models, expected) == RECORDED[name]


def test_a_real_gguf_file(models, expected):
    assert real_answer(LLM(models / "smol.gguf")) == expected["real"]
    assert "capital of France" in expected["real"][0]
