"""The kernel compiles for real GPUs at real sizes, with none at hand."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

compiling = pytest.importorskip("forerun.backends.triton.compiling")
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("target", compiling.TARGETS)
@pytest.mark.parametrize(
    ("shape", "quantization", "rows"),
    [("qwen3-8b", "none", 1), ("qwen3-8b", "q4_0", 1), ("llama-3.2-1b", "q8_0", 256)],
)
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
        assert any("ptr<bf16>" in line or "ptr<i8>" in line for line in copies)  # of weights
    else:
        assert "v_mfma" in kernel.texts["amdgcn"]


def test_the_gpus_benchmark_needs_no_native_core(tmp_path, monkeypatch):
    import tiny

    folder = tiny.make_checkpoint(tmp_path, num_hidden_layers=1)
    command = runpy.run_path(ROOT / "benchmarks/gpu.py")["bench_command"](str(folder), "cpu")
    command += ["-q", "q4_0", "--rounds", "1", "--max-tokens", "1", "--prompt-tokens", "2"]
    script = (
        "import sys; sys.modules['forerun._core'] = None\n"
        "from forerun.engine import ahead; ahead.MOST_TOKENS = 2\n"
        f"from forerun.cli.main import main; sys.exit(main({command[1:]}))"
    )
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for text in ("triton on cpu", "ms each", "of the bandwidth", "eager  ", "transformers  "):
        assert text in run.stdout
