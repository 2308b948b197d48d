"""Runs the GPU's tests, then its benchmark: gpu.py [DEVICE [SHAPE ...]]

It needs no network, and no build of the native core.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = ("transformers", "eager")
SHAPES = [str(ROOT / "benchmarks/shapes" / name) for name in ("llama-3.2-1b", "qwen3-8b")]


def bench_command(shape: str, device: str, peer: str) -> list[str]:
    """One peer at a time, and no second process, since each holds a copy of the weights."""
    return [
        *("forerun", "bench", shape, "--load-format", "dummy", "--max-model-len", "1024"),
        *("--backend", "triton", "--device", device, "--peer", peer),
        *("--measure", "decode,prefill,batch4,batch16,long"),
    ]


def main(device: str = "cuda", *shapes: str) -> int:
    """A failed test does not stop the benchmark: time on a GPU is scarce."""
    from forerun.backends.pytorch import triton_obstacle

    if obstacle := triton_obstacle(device):
        sys.exit(f"Triton cannot run on the device {device}: {obstacle}")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "FORERUN_TEST_GPU": device}
    commands = [["pytest", "-q", "--full", str(ROOT / "tests/gpu/test_kernel.py")]]
    commands += [bench_command(shape, device, peer) for shape in shapes or SHAPES for peer in PEERS]
    runs = [subprocess.run([sys.executable, "-m", *each], env=environment) for each in commands]
    return int(any(run.returncode for run in runs))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
