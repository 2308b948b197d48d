"""The native core under AddressSanitizer, UBSan and ThreadSanitizer."""

import dataclasses
import platform
import random
import subprocess

import ggufs
import pytest
import replaying
import tiny

from forerun import LLM, native
from forerun.quantization.formats import FLOAT_FORMATS, FORMATS

SANITIZERS = ["address,undefined", "thread"]
EXTREMES = [-(1 << 63), -2, -1, 0, 1, 2, 15, 16, 33, 1 << 20, 1 << 31, (1 << 63) - 1]
REFUSED = 2

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="it needs GCC and setarch")


@pytest.fixture(scope="module", params=SANITIZERS)
def replay(request, tmp_path_factory):
    isa, flags = "scalar", []
    if "avx2" in native.core().supported_isas():
        isa, flags = "avx2", ["-mavx2", "-mfma", "-mf16c"]
    options = [f"-fsanitize={request.param}", "-fno-sanitize-recover=all", "-g1"]
    folder = tmp_path_factory.mktemp("sanitized")
    program = replaying.build(folder, "g++", {isa: [*flags, "-O1"]}, options, only=isa)
    # The sanitizers' shadow memory does not get on with every kernel's address randomization.
    command = ["setarch", platform.machine(), "-R", program]
    if subprocess.run([*command[:3], "true"], capture_output=True).returncode:
        command = [program]
    return lambda given: subprocess.run(command, input=given, capture_output=True, timeout=120)


@pytest.mark.parametrize(
    "name",
    [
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
    ],
)
@pytest.mark.sweep()
def test_sound_plans(replay, name, llama, tmp_path):
    if name in tiny.NATIVE_FAMILIES:
        llm = LLM(tiny.make_checkpoint(tmp_path, **tiny.NATIVE_FAMILIES[name]), num_threads=3)
    elif name in FLOAT_FORMATS:
        llm = LLM(llama, dtype=name, num_threads=3)
    else:
        llm = LLM(ggufs.with_random_blocks(tmp_path, name), num_threads=3)
    cuts = replaying.LONG_CUTS if name == "phi3" else replaying.CUTS
    run = replay(replaying.recording(llm, tiny.random_tokens(cuts[-1]), cuts))
    assert (run.returncode, run.stderr.decode()) == (0, "")
    assert len(run.stdout) > 4 * cuts[-1] * tiny.SIZES["vocab_size"]


@pytest.mark.sweep()
@pytest.mark.parametrize(
    "name",
    ["llama3", "qwen2_moe", "gpt_oss", "qwen3_5", "nemotron_h moe", "deepseek", "qwen4", "encoder"],
)
def test_damaged_plans(replay, name, tmp_path, request):
    if "thread" in request.node.name:
        pytest.skip("a damaged plan may race, within its own memory")
    folder = tiny.make_checkpoint(tmp_path, **tiny.NATIVE_FAMILIES.get(name, {}))
    llm, rng, statuses = LLM(folder, quantization="q4_0"), random.Random(0), []
    llm = replaying.with_encoder_ops(llm) if name == "encoder" else llm
    plan = tiny.runner_of(llm).backend.plan(64)
    for _ in range(tiny.FUZZ_EXAMPLES):
        table = rng.choice(["buffers", "instructions", "tasks"])
        records = list(getattr(plan, table))
        index = rng.randrange(len(records) - 1)  # The program itself trusts the logits' buffer.
        field = rng.choice(records[index]._fields)
        value = rng.choice([*EXTREMES, *(getattr(rng.choice(records), field) for _ in range(9))])
        records[index] = records[index]._replace(**{field: value})
        damaged = dataclasses.replace(plan, **{table: records})
        run = replay(replaying.recording(llm, tiny.random_tokens(20), [0, 1, 20], damaged))
        assert run.returncode in (0, REFUSED), (table, records[index], run.stderr.decode())
        statuses.append(run.returncode)
    assert set(statuses) == {0, REFUSED}
