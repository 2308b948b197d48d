"""NVRTC compiles the kernels for every card, with no GPU, and their hot loops spill nothing."""

import re

import pytest

from forerun.backends.cuda import records, sizes
from forerun.backends.cuda.device import DeviceError
from forerun.backends.cuda.nvrtc import compile_files
from forerun.backends.cuda.source import MAIN, KernelSet
from forerun.graph.caches import KvCache
from forerun.layout import MAX_CACHED_DIM
from forerun.quantization.formats import KERNEL_FORMATS

pytest.importorskip("cuda.bindings")
sass = pytest.importorskip("sass")

# What a block may have on each, from the table of compute capabilities in CUDA's programming guide.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
# A file has a few formats. Each architecture takes two shares, and a quick run only two cases.
SHARES = [frozenset(list(KERNEL_FORMATS)[first::5]) for first in range(5)]


@pytest.mark.parametrize("turn", range(2))
@pytest.mark.parametrize("architecture", SHARED_KIB)
@pytest.mark.sweep("86-0", "90-0")
def test_no_hot_loop_spills(architecture, turn):
    index = list(SHARED_KIB).index(architecture) + turn
    wanted = KernelSet(
        SHARES[index % 5],
        int8_caches=frozenset([index % 2 == 0]),
        expert_formats=frozenset(sorted(SHARES[index % 5])[-1:]),
        state_depth=128,
    )
    cubin, log = compile_files(wanted.files(), architecture)
    assert set(re.findall(r"entry function '(\w+)'", log)) == set(wanted.kernels)
    assert "warning" not in log and "bytes smem" not in log  # All shared memory is the launch's.
    hot = [loop for loop in sass.loops_in(cubin) if loop.multiplies]
    assert not [loop for loop in hot if loop.spills]
    for name in wanted.formats:
        units = "FFMA" if "float" in name else "IMMA"
        assert any(loop.own[units] for loop in hot if loop.kernel == f"multiply_{name}")


def test_a_spill_is_seen():
    files = KernelSet(frozenset(["q4_k"]), frozenset(), frozenset(), frozenset()).files()
    files[MAIN] = files[MAIN].replace("FORERUN_KERNEL(1)", "FORERUN_KERNEL(4)")
    loops = sass.loops_in(compile_files(files, 86).cubin)
    assert any(loop.spills and loop.multiplies for loop in loops)


def test_every_launch_fits_the_least_shared_memory():
    needs = [records.CONTEXT_BYTES + records.WORK_BYTES + records.WARPS * records.RING_BYTES]
    for pieces in map(sizes.Pieces.of, KERNEL_FORMATS.values()):
        needs += [pieces.shared_bytes(pieces.tile_rows), pieces.expert_bytes]
        assert pieces.bytes % 16 == 0 and pieces.bytes <= records.LARGEST_PIECE
    for cache in (KvCache(0, 1, size) for size in range(1, MAX_CACHED_DIM + 1)):
        few, many = (sizes.attention_bytes(cache, sizes.tile_queries(cache, f)) for f in (1, 0))
        needs.append(records.CONTEXT_BYTES + many)
        assert few <= records.WORK_BYTES
    assert max(needs) <= min(SHARED_KIB.values()) << 10


def test_a_fault_of_the_source_comes_with_its_log():
    with pytest.raises(DeviceError, match="nvrtcCompileProgram") as caught:
        compile_files(KernelSet().files() | {MAIN: "nonsense"}, 86)
    assert "nonsense" in caught.value.__notes__[0]
