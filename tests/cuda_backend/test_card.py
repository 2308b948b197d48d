"""A card is driven through NVIDIA's bindings, here over a mock of its driver."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from forerun.backends.cuda.emulated import library_image

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.skipif(bool(tiny.GPU), reason="the real driver would be found first")

OPENING = """
import json, logging, os, sys, threading
from forerun import LLM, SamplingParams
from forerun.backends import choice
from forerun.llm import engine_of
choice.NVIDIA_DRIVERS = [sys.executable]
choice._triton_can_run = lambda: "MOCK_CRASH" in os.environ
def refuse(device):  # After a crash PyTorch fails too. Its own CUDA needs more than the mock has.
    raise ValueError(f"PyTorch cannot use the device {device}")
if "MOCK_CRASH" in os.environ:
    choice.pytorch().checked_device = refuse
logging.basicConfig(format="%(levelname)s %(message)s")
llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
def answer():
    params = SamplingParams(seed=1, max_tokens=3, ignore_eos=True, logprobs=0)
    output = llm.generate("the heron stood in the shallows " * 3, params)[0].outputs[0]
    print(engine_of(llm).runner.platform.label, output.cumulative_logprob)
"""
ON_ANOTHER_THREAD = "thread = threading.Thread(target=answer); thread.start(); thread.join()"


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "emulator.so").write_bytes(library_image())
    for source, name in (("mock_driver.cpp", "libcuda.so.1"), ("mock_nccl.cpp", "libnccl.so.2")):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, "-ldl"]
        subprocess.check_call(["c++", Path(__file__).with_name(source), *flags])

    def run(script=ON_ANOTHER_THREAD, options=None, **variables):
        usual = {"LD_LIBRARY_PATH": folder, "MOCK_EMULATOR": folder / "emulator.so"}
        environment = os.environ | {k: str(v) for k, v in (usual | variables).items()}
        del environment["CUDA_VISIBLE_DEVICES"]
        command = [sys.executable, "-c", OPENING + script, llama, json.dumps(options or {})]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    return run


@pytest.fixture(scope="module")
def expected(run):
    return run(options={"device": "cpu"}).stdout.split()[-1]


def warnings_of(result):
    return [line for line in result.stderr.splitlines() if line.startswith("WARNING")]


def test_auto_takes_the_card_and_needs_no_pytorch_or_compiler(run, expected):
    script = ON_ANOTHER_THREAD + "\nassert 'torch' not in sys.modules"
    first = run(script, PATH="")
    assert (first.stdout, first.returncode) == (f"cuda on cuda {expected}\n", 0), first.stderr
    assert "Compiling the GPU's kernels" in first.stderr and not warnings_of(first)
    again = run(script)
    assert (again.stdout, again.stderr) == (first.stdout, "")


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ({"LD_LIBRARY_PATH": ""}, "NVIDIA's driver is not installed"),
        ({"MOCK_VERSION": 12020}, "too old, with CUDA 12.2; install version 580"),
        ({"MOCK_DEVICES": 0}, "CUDA_ERROR_NO_DEVICE"),
        ({"MOCK_CAPABILITY": 75}, "Mock GPU is older than Ampere"),
        ({"MOCK_CAPABILITY": 990}, "Mock GPU is newer than NVRTC"),
        ({"MOCK_FREE": 300_000}, "300.0 kB (is free|for the model)"),
        ({"MOCK_VERSION": 13001, "MOCK_WRONG_BIT": 1}, "other bits than the CPU's"),
        ({"MOCK_VERSION": 13002, "MOCK_CRASH": 1}, "CUDA_ERROR_ILLEGAL_ADDRESS"),
    ],
)
def test_a_trouble_is_one_line_and_auto_goes_on(run, expected, trouble, cause):
    result = run(**trouble)
    (warning,) = warnings_of(result)
    assert re.search(cause, warning) and result.stdout == f"cpu {expected}\n"
    refused = run(options={"backend": "cuda"}, **trouble)
    assert refused.returncode == 1 and re.search(cause, refused.stderr.splitlines()[-1])


def test_a_lost_card_fails_its_requests(run):
    script = """
os.environ["MOCK_CRASH"] = "1"
for _ in range(2):
    try:
        answer()
    except Exception as error:
        print(error)
llm.close()
"""
    result = run(script)
    assert result.returncode == 0 and result.stdout.count("the GPU is lost") == 2, result.stderr


GATHERING = """
import ctypes, numpy as np, types
ctypes.CDLL("libnccl.so.2")  # The bindings take a loaded library before one that pip installed.
card = engine_of(llm).runner.backend.device
ranks = types.SimpleNamespace(rank=0, size=2, gathered=lambda value: [value, b""])
gather, source, target = card.gather_among(ranks), card.allocate(64), card.allocate(64)
card.upload(source, np.arange(3, dtype=np.float32))
gather(source, target, 12)
card.download(target, found := np.empty(6, np.float32))
print(found.tolist())
gather(source, target, 64)
"""


def test_ranks_gather_through_nccl(run):
    pytest.importorskip("nccl.bindings")
    result = run(GATHERING)
    assert result.stdout == "[0.0, 1.0, 2.0, 0.0, 1.0, 2.0]\n", result.stderr
    assert "DeviceError: NCCL failed with" in result.stderr


def test_ranks_need_a_card_each(run):
    refused = run(options={"backend": "cuda", "tensor_parallel_size": 2})
    assert "each of 2 ranks needs a card of its own" in refused.stderr.splitlines()[-1]
    result = run(options={"tensor_parallel_size": 2})
    assert len(warnings_of(result)) == 1 and result.stdout.startswith("cpu ")


def test_a_split_model_crosses_and_streams_through_the_drivers_own_calls(run, expected):
    script = """
answer()
llm.reset_prefix_cache()
engine_of(llm).runner.backend.stream_seconds = 0
answer()
os.environ["MOCK_CRASH"] = "1"
answer()
"""
    result = run(script, {"n_gpu_layers": 1})
    assert result.stdout == f"cuda on cuda {expected}\n" * 2, result.stderr
    assert "the GPU is lost" in result.stderr
