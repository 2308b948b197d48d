import os

import pytest

from forerun import LLM, machine, native
from forerun.config.engine import EngineConfig
from forerun.graph.caches import CacheGroup, KvCache
from forerun.runner.sizing import size_cache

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


def test_the_cache_is_sized_from_memory(caplog):
    def size(memory):
        return size_cache(
            EngineConfig(),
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
