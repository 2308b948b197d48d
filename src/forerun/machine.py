"""Finds what this process may use of the machine: cores, memory and disk."""

import math
import mmap
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from forerun.system import system

FAST_SHARE = 0.6  # of the fastest core's capacity, which a performance core has at least
WEIGHTS_SHARE = 3 / 4  # The system and the caches need the rest.
# A cgroup is killed at the first and throttled at the second. The third is version 1's.
MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# Without swap, these parts of a cgroup's memory cannot be reclaimed: in version 2, and in 1.
UNRECLAIMABLE = {"anon": "total_rss", "shmem": "total_shmem"}
# macOS can hand out these pages at once. The last are files' pages, even the active ones.
MACOS_FREE_PAGES = ("page_free_count", "page_purgeable_count", "page_pageable_external_count")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _sysctl(name: str) -> str:
    """Returns one of macOS's kernel values, or "" if there is no such value."""
    try:
        command = ["/usr/sbin/sysctl", "-n", name]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return output.strip()


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's cgroup folders and their ancestors, in both cgroup versions."""
    for entry in _words(root / "proc/self/cgroup"):
        controllers, _, member = entry.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = Path(member.lstrip("/"))
        yield from (mount / ancestor for ancestor in (group, *group.parents))


def _numbers(*paths: Path) -> list[int]:
    """Returns the files' numbers, or none if they are absent or say "max" or -1 (no limit)."""
    words = [word for path in paths for word in _words(path)]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _cpu_list(path: Path) -> set[int]:
    """Reads a set of CPUs in the kernel's notation, such as 0-3,8."""
    spans = [part.split("-") for word in _words(path) for part in word.split(",")]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def affinity() -> set[int]:
    """Returns the CPUs in the affinity mask, or none on a system that has no such mask."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def divide_cores(count: int, root: Path = Path("/")) -> list[set[int]]:
    """Divides the affinity mask into shares of whole cores, which keep to NUMA nodes.

    A share is empty if there are too few cores.
    """
    devices, cpus = root / "sys/devices/system", affinity()
    nodes = [_cpu_list(devices / f"node/node{n}/cpulist") & cpus for n in memory_nodes(root)]
    nodes = nodes or [cpus]
    if count <= len(nodes):
        return [set().union(*nodes[share::count]) for share in range(count)]
    shares: list[set[int]] = []
    for index, node in enumerate(nodes):
        lists = {cpu: devices / f"cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in node}
        siblings = (_cpu_list(path) | {cpu} for cpu, path in lists.items())
        cores = sorted({tuple(sorted(each & node)) for each in siblings})
        ranks = len(range(index, count, len(nodes)))
        bounds = [len(cores) * rank // ranks * (len(cores) >= ranks) for rank in range(ranks + 1)]
        shares += [set().union(*cores[begin:end]) for begin, end in pairwise(bounds)]
    return shares


def _apple_performance_cores() -> int:
    """Counts the cores of the fastest level, and of any other that is not for efficiency."""
    levels = [f"hw.perflevel{level}" for level in range(int(_sysctl("hw.nperflevels") or 0))]
    others = [each for each in levels[1:] if _sysctl(f"{each}.name") not in ("Efficiency", "")]
    return sum(int(_sysctl(f"{each}.physicalcpu") or 0) for each in [*levels[:1], *others])


def _performance_cores(root: Path) -> int:
    """Counts the physical performance cores in the affinity mask.

    A step waits for its slowest task, so efficiency cores hold it back, and two threads of one core
    share its arithmetic.
    """
    if not hasattr(os, "sched_getaffinity"):
        found = system.performance_cores() or _apple_performance_cores()
        return found or int(psutil.cpu_count(logical=False) or 1)
    cpus = os.sched_getaffinity(0)
    cpus = cpus & _cpu_list(root / "sys/devices/cpu_core/cpus") or cpus  # Intel's hybrid CPUs
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus}
    # Arm's kernels tell each core's capacity.
    capacity = {cpu: max(_numbers(folders[cpu] / "cpu_capacity"), default=1) for cpu in cpus}
    fast = [cpu for cpu in cpus if capacity[cpu] >= FAST_SHARE * max(capacity.values())]
    siblings = (_cpu_list(folders[cpu] / "topology/thread_siblings_list") or {cpu} for cpu in fast)
    return len(set(map(min, siblings)))


def memory_nodes(root: Path = Path("/")) -> list[int]:
    """Returns the NUMA nodes that have a core which this process may use."""
    return sorted(
        int(folder.name.removeprefix("node"))
        for folder in (root / "sys/devices/system/node").glob("node[0-9]*")
        if _cpu_list(folder / "cpulist") & affinity()
    )


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the physical performance cores of the affinity mask, capped by any cgroup quota."""
    cores = _performance_cores(root)
    for group in _cgroups("cpu", root):
        of_version_1 = group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        quota = _numbers(group / "cpu.max") or _numbers(*of_version_1)
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(cores, 1)


def available_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that can be had without swapping or throttling, the page cache included."""
    available: int = psutil.virtual_memory().available
    if psutil.MACOS:  # There, psutil leaves out the pages of files that were read lately.
        pages = sum(int(_sysctl(f"vm.{name}") or 0) for name in MACOS_FREE_PAGES)
        available = max(available, pages * mmap.PAGESIZE)
    for group in _cgroups("memory", root):
        limits = [limit for name in MEMORY_LIMITS for limit in _numbers(group / name)]
        if limits:
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            used = sum(int(usage.get(v1, usage.get(v2, 0))) for v2, v1 in UNRECLAIMABLE.items())
            available = min(available, min(limits) - used)
    return max(available, 0)


def room_for_weights(root: Path = Path("/")) -> int:
    """Returns the size of the largest model that suits this machine. It follows from the installed
    memory and not from what is free, so that a choice by it is the same on every day.
    """
    groups = _cgroups("memory", root)
    limits = [each for g in groups for name in MEMORY_LIMITS for each in _numbers(g / name)]
    return int(min([psutil.virtual_memory().total, *limits]) * WEIGHTS_SHARE)


def reservable_memory(mapped_bytes: int) -> int:
    """Returns what `ulimit -v` and `ulimit -d` leave for `reserve_memory`, once files of
    `mapped_bytes` are mapped. Both count a page whether or not it is ever touched.
    """
    if not psutil.LINUX:
        return sys.maxsize
    process = psutil.Process()
    usage, room = process.memory_info(), sys.maxsize
    taken = {psutil.RLIMIT_AS: usage.vms + mapped_bytes, psutil.RLIMIT_DATA: usage.data}
    for kind, used in taken.items():
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            room = min(room, limit - used)
    return max(room, 0)


def reserve_memory(
    size: int, *, huge_pages: bool = False, is_committed: bool = True
) -> NDArray[np.uint8]:
    """Returns page-aligned zeros that take no memory until they are touched.

    Unless it `is_committed`, each part needs `commit_memory` before its first use.
    """
    try:
        memory = system.reserve(size, huge_pages)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"could not reserve {format_bytes(size)} of memory: {error}") from None
    if is_committed:
        commit_memory(memory)
    return memory


def commit_memory(part: NDArray[Any]) -> None:
    """Has the system promise memory for a contiguous part of what `reserve_memory` gave."""
    try:
        system.commit(part)
    except OSError as error:
        raise MemoryError(f"could not get {format_bytes(part.nbytes)} of memory: {error}") from None


def cache_folder() -> Path:
    if chosen := os.environ.get("FORERUN_CACHE"):
        return system.any_length(Path(os.path.expanduser(chosen)))
    home = os.environ.get("XDG_CACHE_HOME")
    return system.any_length(Path(home, "forerun") if home else system.default_cache_folder())


def require_disk_space(folder: Path, size: int, purpose: str, remedy: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise OSError(
            f"{purpose} needs {format_bytes(size)} of disk space in {folder}, "
            f"but only {format_bytes(free)} is free. Free some, or {remedy}."
        )


def format_bytes(size: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= unit:
            return f"{size / unit:.{2 if size < 10 * unit else 1}f} {name}"
    return f"{size:.0f} B"
