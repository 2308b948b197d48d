"""What the kernel compiles to for real GPUs at real sizes, with none at hand."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from listings import dot_loops, float_sums, matrix_loops

from forerun.backends.backend import BackendConfig
from forerun.backends.profile import label_of
from forerun.runner.model import Model

compiling = pytest.importorskip("forerun.backends.triton.compiling")
from forerun.backends.triton.program import Gpu, Program  # noqa: E402
from forerun.backends.triton.records import Table  # noqa: E402

ROOT = Path(__file__).parents[2]
# The share of a loop that may be spills or extra instructions. The tiles are tuned for Triton 3.7.
SLACK = 0 if version("triton").startswith("3.7.") else 0.01


def program_of(shape, quantization=None, target="sm_90"):
    folder = str(ROOT / "benchmarks/shapes" / shape)
    model = Model.to_generate(folder, quantization=quantization, load_format="dummy")
    pages = (1,) * len(model.graph.cache_groups)
    config = BackendConfig(model.graph, model.layout.formats, {}, pages, 16, 256, 1)
    return Program(config, Gpu(target.startswith("gfx"), compiling.TARGETS[target]))


def constants_of(storage, rows):
    """Qwen3-8B's. "both" has one product of each format, and compiles in a fraction of the time."""
    if storage != "both":
        return program_of("qwen3-8b", None if storage == "bf16" else storage).constants(rows)
    floats, codes = (constants_of(each, rows) for each in ("bf16", "q4_0"))
    gated = next(kind for kind in floats["KINDS"].items if kind.is_gated)
    plain = [k for k in codes["KINDS"].items if not k.is_gated and k.zero_point == 8]
    return floats | {"KINDS": Table((gated, max(plain, key=lambda kind: kind.is_normed)), 2)}


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("storage", ["both", "bf16", "q4_0"])
@pytest.mark.sweep()
def test_an_h100_gets_one_order_of_sums_and_tight_loops(storage, rows):
    constants = constants_of(storage, rows)
    kernel = compiling.compile_for("sm_90", constants)
    ir, ptx, sass = (kernel.texts[name] for name in ("ttgir", "ptx", "sass"))
    assert set(float_sums(ir)) == {2}
    assert not re.search(r"\b(mul|add|sub)(\.ftz)?\.f32", ptx), "these may be contracted"
    assert "wgmma.mma_async" in ptx and "mma.sync.aligned.m16" not in ptx
    assert "gpu.acquire" in ptx and "gpu.release" in ptx

    products = sum(not kind.is_table for kind in constants["KINDS"].items)
    assert len(dot_loops(ir)) == len(matrix_loops(sass)) == products + 1
    for text in dot_loops(ir):  # Weights, keys and values are all fetched ahead.
        assert "async_copy_global_to_local" in text and "tt.load" not in text
    for loop in matrix_loops(sass):
        assert not loop.opcodes.keys() & {"LDG", "I2F", "I2FP"}
        assert loop.opcodes["LDL"] + loop.opcodes["STL"] <= SLACK * len(loop.lines)
        assert any("LDGSTS" in line and ".128" in line for line in loop.lines)
        if rows == 1 and loop.opcodes["HADD2"] and "attention" not in loop.files:
            weights = 8 * loop.opcodes["HGMMA"]  # of a thread: only the head's q6_k has just 32
            assert len(loop.lines) / weights <= (6 if weights > 32 else 11) * (1 + SLACK)

    assert kernel.spilled_bytes < (512 if (storage, rows) != ("q4_0", 256) else 640)
    if rows == 1:  # Two blocks fit on a multiprocessor. The large tile's one block fills it.
        assert kernel.registers * 128 <= 32768 and kernel.shared_bytes <= 113 << 10
        assert "prefetch.global.L2" in ptx
    else:
        assert kernel.shared_bytes <= compiling.TARGETS["sm_90"]
        assert storage == "q4_0" or "m64n128k16" in ptx


@pytest.mark.parametrize(
    ("shape", "quantization", "rows", "target"),
    [
        ("qwen3-8b", "q4_0", 1, "sm_80"),
        ("qwen3-30b-a3b", None, 256, "sm_90"),
        ("qwen3.5-0.8b", None, 1, "sm_90"),
        ("qwen3.5-0.8b", "q8_0", 256, "gfx942"),
    ],
)
@pytest.mark.sweep
def test_other_gpus_and_models_compile_and_fit(shape, quantization, rows, target):
    kernel = compiling.compile_for(target, program_of(shape, quantization, target).constants(rows))
    assert kernel.shared_bytes <= compiling.TARGETS[target] and kernel.spilled_bytes < 2048
    assert set(float_sums(kernel.texts["ttgir"])) == {2}
    assert "mma" in kernel.texts["ptx"] if "sm" in target else "v_mfma" in kernel.texts["amdgcn"]


def test_each_op_of_a_small_model_has_a_task_for_each_multiprocessor(tuned):
    tuned(tasks=264)
    plan = program_of("llama-3.2-1b").plan(1)
    labels = [label_of(plan, plan.instructions[task.instruction]) for task in plan.tasks]
    for label in ("ATTEND", "LINEAR o_proj", "LINEAR down_proj", "LINEAR up_proj, gated"):
        assert labels.count(label) >= 16 * 128, label


@pytest.mark.parametrize(("rows", "events"), [(1, 5), (16, 6)])
def test_a_layer_waits_only_for_what_it_reads(rows, events):
    """Products for attention, storing the keys, attention, its output, and the MLP's two."""
    plan, depths, ends = program_of("qwen3-8b").plan(rows), {}, []
    for task in plan.tasks:
        depths[task.signal] = 1 + max((depths[each] for each in plan.waits_of(task)), default=0)
        if label_of(plan, plan.instructions[task.instruction]) == "LINEAR down_proj":
            ends.append(depths[task.signal])
    ends = sorted(set(ends))[:-1]  # The last layer also selects rows.
    assert ends == list(range(ends[0], ends[0] + 35 * events, events))


@pytest.mark.sweep
def test_it_compiles_at_load_and_once_more_to_profile():
    script, model = Path(__file__).with_name("launching.py"), ROOT / "benchmarks/shapes/tiny"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(
        [sys.executable, script, model], env=environment, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, "90 90\n"), run.stderr
