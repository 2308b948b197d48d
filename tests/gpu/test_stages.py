"""`make gpu`, rehearsed in the interpreter."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("stage", ["smoke", "bits", "decode", "long", "peers"])
@pytest.mark.sweep
def test_a_stage_passes_without_the_native_core(stage, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['forerun._core'] = None")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TORCH_COMPILE_DISABLE": "1"}
    command = [
        sys.executable,
        SCRIPT,
        stage,
        "--backend",
        "triton",
        "--device",
        "cpu",
        "--out",
        tmp_path,
    ]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + (tmp_path / f"{stage}.log").read_text()
    assert len(lines_of(tmp_path / f"{stage}.jsonl")) > 2


def test_a_case_that_runs_too_long_is_recorded_and_ends_its_stage(tmp_path):
    script, results = runpy.run_path(SCRIPT), tmp_path / "long.jsonl"
    stage = script["Stage"]([], [{"case": "machine"}] * 2)
    assert not script["run_stage"](
        stage, {"backend": "triton", "device": "cpu", "tuning": {}}, results, 0.05
    )
    assert [line["failed"][:9] for line in lines_of(results)] == ["it ran fo", "the stage"]
