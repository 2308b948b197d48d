"""An engine takes what its placement says, and gives all of it back."""

import gc
import json
import os
import threading
from pathlib import Path

import pytest
import seeing
import tiny
import torch
from drafters import Eagle3

from forerun import LLM, EngineArgs
from forerun.cli.main import main
from forerun.engine import BlockingClient, describe, load, load_engine, place
from forerun.errors import EngineError, ModelError
from forerun.llm import engine_of


def holdings(cache):
    """The process's threads, open files, children, and mappings of packed weights."""
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(cache) in line]
    children = Path(f"/proc/self/task/{threading.get_native_id()}/children").read_text().split()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), children, maps


def run(engine, prompt=None):
    checked = engine.inputs.check(tiny.greedy(5))
    return BlockingClient(engine).run([engine.request(prompt or "the otter " * 9, checked)])


def with_drafter(llama, folder):
    torch.manual_seed(0)
    Eagle3(llama, folder / "own")
    return EngineArgs(llama, speculative_config={"model": folder / "own"})


DEPLOYMENTS = {
    "plain": lambda llama, _: EngineArgs(llama),
    "op by op": lambda llama, _: EngineArgs(llama, enforce_eager=True),
    "prefixes": lambda llama, folder: EngineArgs(llama, prefix_cache_dir=folder / "prefixes"),
    "draft model": lambda llama, _: EngineArgs(llama, speculative_config={"model": llama}),
    "drafter": with_drafter,
    "images": lambda _, folder: EngineArgs(seeing.make_checkpoint(folder / "m", "smolvlm")),
    "ranks": lambda llama, _: EngineArgs(llama, tensor_parallel_size=2),
}


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's /proc")
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_a_closed_engine_holds_nothing(name, llama, tmp_path, empty_cache):
    args = DEPLOYMENTS[name](llama, tmp_path)
    prompt = None
    if name == "images":
        prompt = {
            "prompt": seeing.marker_of(seeing.FAMILIES["smolvlm"][0]),
            "multi_modal_data": {"image": seeing.picture()},
        }
    run(first := load_engine(args), prompt)  # Libraries start their own threads once.
    first.close()
    del first
    gc.collect()
    before = holdings(empty_cache)
    gc.disable()
    try:
        run(engine := load_engine(args), prompt)
        assert holdings(empty_cache) != before
        engine.close()
        assert holdings(empty_cache) == before and not before[-1]
    finally:
        gc.enable()
    with pytest.raises(EngineError, match="closed"):
        engine.add_requests([])


def test_placing_reads_no_weights_and_keeps_to_its_memory(llama, empty_cache):
    deployment = describe(EngineArgs(llama))
    weights = deployment.model.layout.size
    small, large = (place(deployment, weights + room) for room in (100_000, 10_000_000))
    assert small.cache_bytes < 100_000 < large.cache_bytes < 10_000_000
    assert small.size.max_model_len < large.size.max_model_len == 1024
    with pytest.raises(ModelError, match="the weights take"):
        place(deployment, weights // 2)
    assert not list(empty_cache.glob("*.*"))
    assert load(deployment, small).max_model_len == small.size.max_model_len


def test_info_prints_the_placement_that_loads(llama, capsys):
    assert main(["info", str(llama), "--json", "-q", "q8_0", "--kv-cache-memory-bytes", "90K"]) == 0
    printed = json.loads(capsys.readouterr().out)
    runner = tiny.runner_of(LLM(llama, quantization="q8_0", kv_cache_memory_bytes=90 << 10))
    cache = sum(pool.num_pages * pool.page_bytes for pool in runner.pools)
    assert printed == {
        "backend": "cpu",
        "quantization": "q8_0",
        "max_model_len": runner.max_model_len,
        "gpu_bytes": 0,
        "cpu_bytes": runner.packed.size + cache,
        "disk_bytes": 0,
        "cache_bytes": cache,
    }


def test_a_stream_is_open_until_it_is_read_or_dropped(llama):
    with LLM(llama) as llm:
        engine, streams = engine_of(llm), [llm.stream("a", tiny.greedy(4)) for _ in range(2)]
    assert len(list(streams[0])) == 4 and not engine.is_closed
    streams.clear()
    assert engine.is_closed


def test_info_sizes_a_folder_that_will_not_load(llama, tmp_path, capsys):
    folder = tiny.copy_checkpoint(llama, tmp_path / "bare")
    (folder / "tokenizer.json").unlink()
    assert main(["info", str(folder)]) == 0
    out, err = capsys.readouterr()
    assert "as q4_0" in out and "tokenizer.json" in err
