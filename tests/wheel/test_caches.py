"""The weight cache and the prefix folder keep their promises on this system's files."""

import os
import shutil
import subprocess
import sys

import pytest
from bits import TOKENS, logits_of

from forerun import LLM, SamplingParams
from forerun.checkpoints.packed import WeightFile
from forerun.checkpoints.weight_file_header import WeightFileHeader

# Runs ACTION in the middle of packing, and prints whether it has packed.
LOAD = """
import os, sys, time
from forerun import LLM
from forerun.checkpoints.packed import WeightFile
pieces, calls = WeightFile._pieces, []
def spy(*arguments):
    calls.append(0)
    if len(calls) == 3:
        ACTION
    return pieces(*arguments)
WeightFile._pieces = spy
LLM(sys.argv[1])
print(bool(calls))
"""


def start_load(model, action):
    command = [sys.executable, "-c", LOAD.replace("ACTION", action), model]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def bits(model):
    with LLM(model) as llm:
        return logits_of(llm, TOKENS[:9]).tobytes()


def files_of(cache):
    return [path for path in cache.iterdir() if path.is_file() and path.stat().st_size]


def test_a_second_load_neither_packs_nor_reads_the_file(tiny, cache, monkeypatch):
    first = bits(tiny)
    monkeypatch.delattr(WeightFile, "_write")
    monkeypatch.delattr(WeightFileHeader, "is_intact")
    assert bits(tiny) == first and len(files_of(cache)) == 1


def test_what_a_killed_load_leaves_is_swept_up(tiny, cache):
    with start_load(tiny, "os._exit(9)") as child:
        assert child.wait() == 9
    assert [path.suffix for path in files_of(cache)] == [".partial"]
    bits(tiny)
    assert [path.suffix for path in files_of(cache)] == [".weights"]


def test_concurrent_first_loads_pack_once(tiny, cache):
    children = [start_load(tiny, "time.sleep(1)") for _ in range(2)]
    assert sorted(child.communicate()[0] for child in children) == ["False\n", "True\n"]
    assert len(files_of(cache)) == 1


def test_a_damaged_file_is_made_again(tiny, cache, caplog):
    first = bits(tiny)
    with files_of(cache)[0].open("r+b") as file:
        file.seek(-50, os.SEEK_END)
        file.write(b"\x55" * 4)
    assert bits(tiny) == first and "is damaged, and is made again" in caplog.text


def test_other_weights_of_the_same_size_and_time_are_told_apart(tiny, models):
    for name in "tiny", "other":
        shutil.copy(models / name / "model.safetensors", tiny)
        os.utime(tiny / "model.safetensors", (10**9, 10**9))
        assert bits(tiny) == bits(models / name)


@pytest.mark.parametrize("name", ["gemma3 q4_0", "qwen3_5 q4_0"])
def test_a_prefix_outlives_its_engine(name, models, folder):
    def run():
        with LLM(models / name, prefix_cache_dir=folder / "prefixes") as llm:
            params = SamplingParams(seed=1, n=2, max_tokens=20, logprobs=1)
            (result,) = llm.generate({"prompt_token_ids": TOKENS}, params)
        return result.num_cached_tokens, [each.cumulative_logprob for each in result.outputs]

    (cold, first), (warm, second) = run(), run()
    assert cold == 0 and warm >= 256 and first == second
