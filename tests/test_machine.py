import os
import subprocess
import sys

import psutil
import pytest
import tiny

from forerun import LLM, machine, native
from forerun.cache import sizing
from forerun.cache.sizing import size_cache
from forerun.config.arguments import EngineArgs
from forerun.graph.caches import CacheGroup, KvCache
from forerun.llm import engine_of

CPUS = "sys/devices/system/cpu/cpu"


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({f"{CPUS}{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        ({"sys/devices/cpu_core/cpus": "0-2,9\n"}, 3),
        ({"sys/devices/cpu_core/cpus": "8-11\n"}, 8),
        ({f"{CPUS}{n}/cpu_capacity": str([1024, 800, 300][min(n, 2)]) for n in range(8)}, 2),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/x\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_cores(lay_out(tmp_path, files)) == cores


def test_nodes_follow_affinity(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 9}, raising=False)
    lists = ["0-3", "4-7", "8-11", ""]
    files = {f"sys/devices/system/node/node{n}/cpulist": cpus for n, cpus in enumerate(lists)}
    assert machine.memory_nodes(lay_out(tmp_path, files)) == [0, 2]


def test_interleaving_keeps_the_bytes_and_the_threads_policy():
    memory = machine.reserve_memory(5 << 20)
    memory[::4096] = 7
    if not native.core().interleave(memory, 1):
        pytest.skip("this system has no memory policies")
    assert int(memory.sum()) == 7 * 1280
    assert native.core().interleave(memory, 1)  # It declines under any policy but the default.


def test_memory_follows_the_cgroup(tmp_path):
    files = {
        "proc/self/cgroup": "0::/a\n",
        "sys/fs/cgroup/a/memory.max": "5000000",
        "sys/fs/cgroup/a/memory.stat": "anon 1000000\nfile 3000000\n",
    }
    assert machine.available_memory(lay_out(tmp_path, files)) == 4_000_000


@pytest.mark.parametrize(
    ("most", "high"), [("max", 3000), (5000, 3000), (3000, 5000), (3000, "max")]
)
def test_the_lower_of_a_cgroups_two_limits_counts(tmp_path, most, high):
    files = {
        "proc/self/cgroup": "0::/a\n",
        "sys/fs/cgroup/a/memory.max": str(most),
        "sys/fs/cgroup/a/memory.high": str(high),
        "sys/fs/cgroup/a/memory.stat": "anon 1000\n",
    }
    assert machine.available_memory(lay_out(tmp_path, files)) == 2000


@pytest.mark.parametrize(
    ("member", "folder", "limit", "stat"),
    [
        ("0::/a", "a", "memory.max", "anon 1000\nfile 6500\nshmem 6000"),
        (
            "4:memory:/a",
            "memory/a",
            "memory.limit_in_bytes",
            "shmem 5\ntotal_rss 1000\ntotal_shmem 6000",
        ),
    ],
)
def test_a_cgroups_shared_memory_is_not_free(tmp_path, member, folder, limit, stat):
    files = {f"sys/fs/cgroup/{folder}/{limit}": "8000", f"sys/fs/cgroup/{folder}/memory.stat": stat}
    assert machine.available_memory(lay_out(tmp_path, files | {"proc/self/cgroup": member})) == 1000


@pytest.mark.parametrize(
    ("levels", "cores"),
    [
        ({"Performance": 8, "Efficiency": 2}, 8),
        ({"Super": 4, "Efficiency": 6}, 4),
        ({"Super": 6, "Performance": 12}, 18),
        ({}, 3),
    ],
)
def test_a_mac_uses_all_but_its_efficiency_cores(tmp_path, monkeypatch, levels, cores):
    values = {"hw.nperflevels": len(levels)} if levels else {}
    for level, (name, count) in enumerate(levels.items()):
        values |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": count}
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 3)
    monkeypatch.setattr(machine, "_sysctl", lambda name: str(values.get(name, "")))
    assert machine.usable_cores(tmp_path) == cores


def test_a_macs_cached_files_count_as_free(tmp_path, monkeypatch):
    values = {"vm.page_free_count": "1", "vm.page_pageable_external_count": str(1 << 40)}
    monkeypatch.setattr(psutil, "MACOS", True)
    monkeypatch.setattr(machine, "_sysctl", lambda name: values.get(name, ""))
    assert machine.available_memory(tmp_path) == (1 + (1 << 40)) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_what_is_reservable_can_be_reserved_and_no_more(limit):
    program = f"""
import resource
from forerun.machine import reservable_memory, reserve_memory
resource.setrlimit(resource.{limit}, (64 << 30, 64 << 30))
room = reservable_memory(0)
reserve_memory(room - (16 << 20))
print((room - reservable_memory(1 << 30)) >> 29, flush=True)
reserve_memory(room + (64 << 20))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MemoryError: could not reserve" in run.stderr
    assert (int(run.stdout) > 0) == (limit == "RLIMIT_AS")  # Mapped files are no data.


def test_the_default_cache_fits_the_address_space(caplog):
    groups = [CacheGroup(0, (KvCache(0, 1, 256),))]
    size = size_cache(EngineArgs("m"), 4096, groups, 10**6, 10**9, reservable=2 << 20)
    assert size.max_model_len == 1024 and "ulimit" in caplog.text


def touched_after_unrelated_prompts(llm):
    llm.generate([tiny.ids(tiny.random_tokens(33, seed=n)) for n in range(40)], tiny.greedy(1))
    return engine_of(llm).runner.pools[0].num_touched


def test_only_running_sequences_grow_the_default_cache_past_its_usual_size(llama, llm, monkeypatch):
    page_bytes = engine_of(llm).runner.pools[0].page_bytes
    monkeypatch.setattr(sizing, "USUAL_CACHE_BYTES", 8 * page_bytes)
    small = LLM(llama, max_num_seqs=1)
    assert touched_after_unrelated_prompts(small) <= 8 + 3
    long = tiny.ids(tiny.random_tokens(40 * 16 + 1))
    first, again = (small.generate(long, tiny.greedy(4)) for _ in range(2))
    assert again[0].num_cached_tokens == 40 * 16
    assert (
        tiny.answers(first)
        == tiny.answers(again)
        == tiny.answers(llm.generate(long, tiny.greedy(4)))
    )
    chosen = LLM(llama, max_num_seqs=1, kv_cache_memory_bytes=100 * page_bytes)
    assert touched_after_unrelated_prompts(chosen) > 80


def test_a_cache_past_the_memory_gets_a_warning_and_keeps_within_it(
    llama, llm, monkeypatch, caplog
):
    runner = engine_of(llm).runner
    memory = runner.placement.weight_bytes + 40 * runner.pools[0].page_bytes
    monkeypatch.setattr("forerun.machine.available_memory", lambda: memory)
    large = LLM(llama, max_num_seqs=1, kv_cache_memory_bytes=100 * memory)
    assert "the KV cache may take" in caplog.text
    assert touched_after_unrelated_prompts(large) <= 40


def test_the_cache_is_sized_from_memory(caplog):
    def size(memory):
        return size_cache(
            EngineArgs("m"),
            4096,
            [CacheGroup(0, (KvCache(0, 1, 256),))],
            weight_bytes=10**6,
            memory=memory,
        )

    assert size(10**9).max_model_len == 4096 and not caplog.text
    assert size(3_048_000) == ((100,), 1600, 0)
    assert "lowered from 4096 to 1600" in caplog.text
    with pytest.raises(ValueError, match=r"weights take 1\.00 MB, but only 900\.0 kB"):
        size(9 * 10**5)


def test_the_engine_takes_the_usable_cores_and_knows_a_crowd(llama, monkeypatch):
    pools, real = [], native.core().Pool
    monkeypatch.setattr(machine, "_performance_cores", lambda _: 1)
    monkeypatch.setattr(native, "_pools", {})
    monkeypatch.setattr(native.core(), "Pool", lambda *given: pools.append(given) or real(*given))
    LLM(llama), LLM(llama, num_threads=3)
    assert pools == [(1, False), (3, True)]
