"""`make gpu`, rehearsed on the emulated device."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"


@pytest.mark.parametrize(
    "stage", ["smoke", "bits", "decode", "long", "peers", "hybrids", "drafts", "split"]
)
@pytest.mark.sweep
def test_a_stage_passes(stage, tmp_path):
    command = [sys.executable, SCRIPT, stage, "--device", "emulated", "--out", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + (tmp_path / f"{stage}.log").read_text()
    lines = (tmp_path / f"{stage}.jsonl").read_text().splitlines()
    assert len(list(map(json.loads, lines))) > 2 - (stage == "split")
