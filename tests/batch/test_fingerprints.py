"""Stored results resume, and a job's fingerprint holds all that changes its answers."""

import json
import shutil
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
import seeing
import stored_jobs
from stored_jobs import JOBS, STORED_ROWS

from forerun import LLM
from forerun.batch.entries import JobSettings
from forerun.batch.fingerprints import describe_job
from forerun.config import significant
from forerun.config.arguments import EngineArgs
from forerun.llm import engine_of


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", JOBS)
def test_stored_results_resume(tmp_path, caplog, name, version):
    """Commit 692316e wrote those of version 2, and Forerun 0.2.0 those of version 3."""
    stored, output = Path(__file__).parent / f"results-{version}/{name}.jsonl", tmp_path / "out"
    shutil.copy(stored, output)
    model = JOBS[name][1](tmp_path)
    for other in ["--dtype", "float16", "-q", "q4_0"], ["--hf-overrides", '{"rms_norm_eps": 1}']:
        assert stored_jobs.run(name, model, STORED_ROWS + 1, output, *other) == 1
    assert stored_jobs.run(name, model, STORED_ROWS + 1, output) == 0
    assert output.read_bytes().startswith(stored.read_bytes())
    assert "error" not in json.loads(output.read_bytes().splitlines()[STORED_ROWS])
    assert ("from an earlier version" in caplog.text) == (version < 3)


def test_an_embedding_job_without_one_vector_fails(tmp_path, capsys):
    model, output = stored_jobs.embedder(tmp_path), tmp_path / "out"
    assert stored_jobs.run("embedding", model, 2, output, "--dimensions", 999) == 1
    assert "every row has failed" in capsys.readouterr().err


def test_a_new_setting_counts_unless_it_has_its_default(monkeypatch):
    @dataclass
    class Later(EngineArgs):
        novelty: int = 0

    monkeypatch.setattr(significant, "EngineArgs", Later)
    assert significant.significant_settings(Later("m", num_threads=1, max_num_seqs=3)) == {}
    assert significant.significant_settings(Later("m", novelty=1)) == {"novelty": 1}
    assert {each.name for each in fields(Later)} >= {
        *(significant.INCIDENTAL + significant.RESOLVED).split()
    }


def described(llm):
    return describe_job(engine_of(llm), JobSettings({}, 0, False, None, None))


def test_the_image_processor_counts(tmp_path):
    folder = seeing.make_checkpoint(tmp_path, "smolvlm")
    before, path = described(LLM(folder)), folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_image_splitting": False}))
    assert [key for key, each in described(LLM(folder)).items() if each != before[key]] == [
        "image encoder"
    ]


def test_random_weights_are_not_the_files(tmp_path):
    file = stored_jobs.gguf_model(tmp_path)
    assert described(LLM(file)) != described(LLM(file, load_format="dummy"))


def test_a_file_that_is_replaced_after_loading_is_not_recorded(tmp_path):
    file, other = stored_jobs.gguf_model(tmp_path), tmp_path / "other.gguf"
    expected, llm = described(LLM(shutil.copy(file, other))), LLM(file)
    other.write_bytes(other.read_bytes()[:-1] + b"\1")
    other.replace(file)
    try:
        assert described(llm) == expected
    except ValueError as error:
        assert file.name in str(error)
