"""The kernels of instruction sets that this CPU may lack give the portable kernels' bits.

They need Debian's g++-aarch64-linux-gnu, qemu-user, clang and libsimde-dev, and an x86 host.
"""

import os
import platform
import shutil
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path

import ggufs
import numpy as np
import pytest
import replaying
import tiny
from replaying import CUTS, LONG_CUTS, recording

from forerun import LLM, native
from forerun.quantization.formats import FLOAT_FORMATS, FORMATS

HERE = Path(__file__).parent
ARM = "aarch64-linux-gnu-g++"
NEON = "-march=armv8.2-a+dotprod"
EMULATION = ["-mavx2", "-mfma", "-mf16c", "-include", HERE / "emulated/intrinsics.h", "-Wno-psabi"]
ARM_CONDITIONS = {
    "scalar": "true",
    "neon": "has_dot_product()",
    "i8mm": "getauxval(AT_HWCAP2) & HWCAP2_I8MM",
}
# By name: the compiler, and each instruction set with its flags. Clang stands in for macOS's.
BUILDS = {
    "arm": (ARM, {"neon": [NEON], "i8mm": [f"{NEON}+i8mm"]}),
    "old arm": (ARM, {"scalar": [], "neon": [NEON]}),
    "avx512": ("clang++", {"avx512": EMULATION}),
    "avx512bw": ("clang++", {"avx512bw": EMULATION}),
    "avxvnni": ("clang++", {"avxvnni": EMULATION}),
}
# By instruction set: its build, and how that is run.
RUNS = {
    "neon": ("arm", ["qemu-aarch64", "-cpu", "neoverse-n1"]),
    "i8mm": ("arm", ["qemu-aarch64", "-cpu", "max,sve=off"]),
    "scalar": ("old arm", ["qemu-aarch64", "-cpu", "cortex-a53"]),
    "avx512": ("avx512", []),
    "avx512bw": ("avx512bw", []),
    "avxvnni": ("avxvnni", []),
}


@pytest.fixture(scope="module", autouse=True)
def tools():
    missing = [tool for tool in (ARM, "clang++", "qemu-aarch64") if not shutil.which(tool)]
    missing += [] if Path("/usr/include/simde").exists() else ["SIMDe"]
    if platform.machine() != "x86_64" or "avx2" not in native.core().supported_isas():
        pytest.skip("the host must be x86 with AVX2")
    if missing:
        (pytest.fail if os.environ.get("FORERUN_TEST_ALL") else pytest.skip)(f"needs {missing}")


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        compiler, isas = BUILDS[name]
        if compiler == ARM:
            rows = " ".join(f"ROW({isa}, {ARM_CONDITIONS[isa]})" for isa in isas)
            (folder / "isas.h").write_text(f"#define FORERUN_ISAS(ROW) {rows}\n")
            return replaying.build(folder, compiler, isas, ["-static"])
        return replaying.build(folder, compiler, isas, [], only=name)

    return build


@pytest.fixture(
    scope="module",
    params=[
        *FORMATS,
        "gemma3",
        "phi3",
        "qwen2_moe",
        "gpt_oss",
        "qwen3_5",
        "gemma4 small",
        "nemotron_h moe",
        "deepseek",
        "qwen4",
        "encoder",
    ],
)
def case(request, llama, tmp_path_factory):
    """The input of the program, and what the portable kernels make of it here."""
    name, folder = request.param, tmp_path_factory.mktemp("model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_ISA", "scalar")
        if name in tiny.NATIVE_FAMILIES:
            llm = LLM(
                tiny.make_checkpoint(folder, **tiny.NATIVE_FAMILIES[name]), quantization="q4_0"
            )
        elif name == "encoder":
            llm = replaying.with_encoder_ops(LLM(llama, quantization="q8_0"))
        elif name in FLOAT_FORMATS:
            llm = LLM(llama, dtype=name)
        else:
            llm = LLM(ggufs.with_random_blocks(folder, name))
        kernels = native.kernels()
    cuts = LONG_CUTS if name in ("bfloat16", "phi3") else CUTS
    tokens, expected, scale = tiny.random_tokens(cuts[-1]), b"", np.empty(1, np.float32)
    for position, row in enumerate(tiny.logits_of(llm, tokens, is_long=False)):
        pick, drawn = kernels.argmax(row), kernels.sample(row, 0.8, 0.01, 50, 0.9, 7, 0, position)
        kernels.search_scales(row[:32], -8, 7, scale)
        logprob = kernels.logprobs(row, pick, 0)[0][1]
        expected += row.tobytes() + struct.pack("<iidf", pick, drawn, logprob, scale[0])
    return recording(llm, tokens, cuts), expected


@pytest.mark.parametrize("isa", RUNS)
@pytest.mark.sweep()
def test_the_same_bits(programs, case, isa):
    (build, emulator), (given, expected) = RUNS[isa], case
    run = subprocess.run([*emulator, programs(build)], input=given, capture_output=True)
    assert (run.returncode, run.stderr.decode()) == (0, isa if emulator else "")
    assert run.stdout == expected


def test_the_package_runs_on_a_cpu_without_avx(llama, llm):
    script = (
        "import sys; from forerun import LLM, SamplingParams, native\n"
        "params = SamplingParams(seed=1, max_tokens=6, ignore_eos=True)\n"
        "output = LLM(sys.argv[1], quantization='q4_0').generate('otter', params)[0].outputs[0]\n"
        "print(native.isa_name(), output.token_ids)"
    )
    command = [sys.executable, "-c", script, llama]
    cache = os.environ | {"FORERUN_CACHE": str(llama.parent / "cache-of-an-old-cpu")}
    cache.pop("OPENBLAS_CORETYPE", None)  # It would hold NumPy to this CPU's instructions.
    old = subprocess.check_output(
        ["qemu-x86_64", "-cpu", "Nehalem", *command], text=True, env=cache
    )
    assert old.split(" ", 1) == [
        "scalar",
        subprocess.check_output(command, text=True).split(" ", 1)[1],
    ]
