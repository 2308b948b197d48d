"""The kernel compiles for real GPUs at real sizes, with none at hand."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

compiling = pytest.importorskip("forerun.backends.triton.compiling")
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("shape", "quantization", "rows", "target"),
    [
        ("qwen3-8b", "none", 1, "sm_90"),
        ("qwen3-8b", "q4_0", 1, "sm_80"),
        ("llama-3.2-1b", "q8_0", 256, "gfx942"),
    ],
)
@pytest.mark.sweep("sm_80")
def test_it_compiles_and_fits(shape, quantization, rows, target, capsys):
    compiled = runpy.run_path(ROOT / "benchmarks/registers.py")["compiled"]
    ((_, _, kernel),) = compiled(shape, quantization, [target], [rows])
    with capsys.disabled():
        print(
            f"\n{shape} {quantization}, {rows} rows, {target}: {kernel.registers} registers, "
            f"{kernel.spilled_bytes} bytes spilled, {kernel.shared_bytes} shared",
            file=sys.stderr,
        )
    assert kernel.shared_bytes <= compiling.TARGETS[target] and kernel.spilled_bytes < 2048
    if "ptx" in kernel.texts:
        wanted = ["mma", "gpu.acquire", "gpu.release", "cp.async"]
        assert all(word in kernel.texts["ptx"] for word in wanted)
        copies = [line for line in kernel.texts["ttgir"].splitlines() if "async_copy" in line]
        # Floats and scales are fetched ahead into shared memory, and codes into registers.
        assert any(f"ptr<{'bf16' if quantization == 'none' else 'f16'}>" in each for each in copies)
        assert quantization == "none" or "ld.global.v4.b32" in kernel.texts["ptx"]
    else:
        assert "v_mfma" in kernel.texts["amdgcn"]


@pytest.mark.sweep
def test_it_compiles_at_load_and_once_more_to_profile(llama):
    command = [sys.executable, Path(__file__).with_name("launching.py"), llama]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "90 90\n"), run.stderr


def test_the_gpus_benchmark_needs_no_native_core(tmp_path, monkeypatch):
    import tiny

    folder = tiny.make_checkpoint(tmp_path, num_hidden_layers=1)
    command = runpy.run_path(ROOT / "benchmarks/gpu.py")["bench_command"](
        str(folder), "cpu", "eager"
    )
    command += ["-q", "q4_0", "--rounds", "1", "--max-tokens", "1", "--prompt-tokens", "2"]
    command += ["--measure", "decode,long", "--context-tokens", "9", "--peer", "transformers"]
    script = (
        "import sys; sys.modules['forerun._core'] = None\n"
        "from forerun.engine import multi_step; multi_step.MOST_TOKENS = 2\n"
        f"from forerun.cli.main import main; sys.exit(main({command[1:]}))"
    )
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for text in ("triton on cpu", "ms each", "% of the ", "eager  ", "transformers  "):
        assert text in run.stdout
