import csv
import json
import subprocess
import time
import tracemalloc

import pytest
import tiny
from ranks import FORERUN, mpiexec

from forerun import SamplingParams
from forerun.batch import results
from forerun.cli.main import main
from forerun.rows import read_rows


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def job(llama, tmp_path, capsys):
    def run(source, *flags, output="out.jsonl", model=llama):
        words = ["generate", model, "--input", source, "--output", tmp_path / output]
        status = main([*map(str, words), "--max-tokens", "6", *map(str, flags)])
        return capsys.readouterr().err if status else records(tmp_path / output)

    return run


def test_each_kind_of_row(job, llm, tmp_path):
    messages = [{"role": "user", "content": "the weir"}]
    rows = [
        {"id": "a", "prompt": "the heron", "temperature": 0, "max_tokens": 3},
        {"custom_id": 7, "messages": messages, "sampling_params": {"seed": 5, "n": 2}},
        {"prompt_token_ids": [4, 5], "seed": 1, "logprobs": 1},
        {"prompt": "the weir", "system": "be brief", "seed": 2},
    ]
    found = job(write_rows(tmp_path / "in.jsonl", rows))
    expected = [
        llm.generate("the heron", SamplingParams(temperature=0, max_tokens=3)),
        llm.chat(messages, SamplingParams(seed=5, n=2, max_tokens=6)),
        llm.generate(tiny.ids([4, 5]), SamplingParams(seed=1, max_tokens=6)),
        llm.chat(
            [{"role": "system", "content": "be brief"}, *messages],
            SamplingParams(seed=2, max_tokens=6),
        ),
    ]
    for record, (result,) in zip(found, expected, strict=True):
        assert [each["text"] for each in record["outputs"]] == [o.text for o in result.outputs]
    assert [(each["index"], each["id"]) for each in found[:3]] == [(0, "a"), (1, 7), (2, None)]
    assert len(found[2]["outputs"][0]["logprobs"]) == 6


def test_a_bad_row_is_recorded_and_the_job_goes_on(job, tmp_path):
    faults = {
        b'{"prompt": ': "not valid JSON",
        b'{"prompt": "a", "top_p": 7}': "top_p must be",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "\\ud800", "id": "\\ud800"}': "not valid Unicode",
        b'{"prompt": "a", "x": %s}' % (b"[" * 600 + b"]" * 600): "nested more than 64",
        b'{"prompt": "a", "response_format": {}}': "is structured_outputs",
        b'{"text": "a"}': "a row must be",
        b'{"prompt": ""}': "the prompt is empty",
        b'{"prompt": 5}': "a prompt must be",
        b'{"messages": [3]}': "a message must be",
        b'{"prompt": "a", "sampling_params": {"hot": 1}}': "fields of SamplingParams",
        json.dumps("x" * 2000).encode(): "no room for output",
    }
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([*faults, b'"fine"']))
    *failed, last = job(tmp_path / "in.jsonl")
    for number, (record, message) in enumerate(zip(failed, faults.values(), strict=True), 1):
        assert record["error"].startswith(f"line {number}: ") and message in record["error"]
    assert last["outputs"][0]["token_ids"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("delimiter", "half"), [(",", "0.5"), (";", "0,5"), ("\t", "0.50")])
def test_csv_as_it_is_saved(job, tmp_path, encoding, delimiter, half):
    text = 'un café, "noir";\nmerci'
    rows = [{"id": "007", "prompt": text, "temperature": 0.5}, {"prompt": "12", "max_tokens": 2}]
    with (tmp_path / "in.CSV").open("w", encoding=encoding, newline="") as file:
        file.write(f"sep={delimiter}\r\nMy prompts\r\n")
        table = [["ID", " Prompt", "Temperature", "Max tokens", ""], ["007", text, half]]
        csv.writer(file, delimiter=delimiter).writerows([*table, [""] * 3, ["", "12", "", "2.0"]])
    found = job(tmp_path / "in.CSV")
    expected = job(write_rows(tmp_path / "in.jsonl", rows), output="other.jsonl")
    assert [(r["id"], r["outputs"]) for r in found] == [(r["id"], r["outputs"]) for r in expected]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"question\nwhy", "no header with a column named prompt"),
        ("a.csv", b'prompt,id\n"open,1\nnext,2\n', "line 2 has a quote that is not closed"),
        ("a.csv", b"prompt,Prompt\na,b", "two columns named prompt"),
        ("a.xlsx", b"PK\3\4\0", "not UTF-8 text"),
        ("a.json", b'[\n"a",\n"b"', "not valid JSON"),
        ("a.txt", b"\n\n", "has no rows"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_before_the_model_loads(
    job, tmp_path, name, data, message
):
    (tmp_path / name).write_bytes(data)
    assert message in job(tmp_path / name, model="/nowhere")


def test_a_cut_at_any_byte_resumes_to_the_same_file(job, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", ["the"] * 4), tmp_path / "out.jsonl"
    assert len({json.dumps(each["outputs"]) for each in job(source)}) == 4  # Seeds differ by row.
    whole = output.read_bytes()
    for cut in (0, 3, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 9, len(whole)):
        output.write_bytes(whole[:cut])
        job(source, "--max-num-seqs", 2)
        assert output.read_bytes() == whole


def test_an_output_of_anything_else_is_left_alone(job, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", ["a", "b"]), tmp_path / "out.jsonl"
    job(source)
    whole = output.read_bytes()
    for flags in (["--seed", 1], ["-q", "q4_0"], ["--chat"]):
        assert "line 1 is from another row, model or flags" in job(source, *flags)
    assert "line 2 is from another row" in job(write_rows(source, ["a", "c"]))
    assert "is the input too" in job(source, output="in.jsonl")
    assert output.read_bytes() == whole
    assert len(job(write_rows(source, ["a", "b", "c"]))) == 3
    output.write_text("my notes")
    assert "no result of a batch job" in job(source) and output.read_text() == "my notes"


def test_other_defaults_are_another_job(job, llama, tmp_path):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 2}')
    job(source := write_rows(tmp_path / "in.jsonl", ["a"]), model=folder)
    assert "another row, model" in job(source, "--generation-config", "vllm", model=folder)


def test_numbers_as_tables_save_them(job, tmp_path):
    rows = [{"max_tokens": 4, "top_p": 0.5}, {"max_tokens": 4.0, "top_p": "0.5"}]
    first, second = job(
        write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "seed": 1} | r for r in rows])
    )
    (tmp_path / "in.csv").write_text("prompt,seed,max_tokens,top_p,temperature\na,1,4,0.500,1.000")
    assert (
        first["outputs"] == second["outputs"] == job(tmp_path / "in.csv", output="b")[0]["outputs"]
    )


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("a.csv", "prompt\n1,000 + 2, or 3", [{"prompt": "1,000 + 2, or 3"}]),
        ("a.csv", 'prompt\n"Hi" is\nb', [{"prompt": '"Hi" is'}, {"prompt": "b"}]),
        ("a.tsv", 'id\tprompt\n1\t"Hi" is\n', [{"id": "1", "prompt": '"Hi" is'}]),
        ("a.csv", 'id,prompt\n1,"Hi" is\n2, b ', [None, {"id": "2", "prompt": "b"}]),
        ("a.csv", 'prompt,stop\n"  def f():\n", "\n"', [{"prompt": "  def f():\n", "stop": "\n"}]),
        ("a.txt", '{"a": 1} is JSON\n["a"] too', ['{"a": 1} is JSON', '["a"] too']),
        ("a.jsonl", '\ufeff"a"\n\ufeff"b"', ["a", "b"]),
    ],
)
def test_a_prompt_keeps_its_text(tmp_path, name, text, values):
    (tmp_path / name).write_text(text)
    assert [row.value for row in read_rows(tmp_path / name)] == values


def test_a_kill_and_data_parallelism_change_nothing(job, llama, tmp_path):
    rows = [{"prompt": f"the {n}", "max_tokens": 1 + n % 40} if n % 50 else 5 for n in range(600)]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "spread.jsonl"
    job(source)
    command = [
        *FORERUN,
        "generate",
        llama,
        "--input",
        source,
        "--output",
        output,
        "--max-tokens",
        "6",
    ]
    with subprocess.Popen([*command, "--max-num-seqs", "1"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size > 2000):
            time.sleep(0.001)
        process.kill()
    assert 0 < output.read_bytes().count(b"\n") < 600
    run = mpiexec("-n", 3, *command, "--data-parallel")
    assert run.returncode == 0 and run.stderr.count('600 rows, of which 12 have an "error"') == 1
    assert output.read_bytes() == (tmp_path / "out.jsonl").read_bytes()
    run = mpiexec(
        "-n", 1, *command, "--data-parallel", ":", "-n", 1, *command, "--data-parallel", "--seed", 3
    )
    assert run.returncode and "it differs from rank 0 in its flags" in run.stderr


def test_ten_thousand_rows_take_flat_memory(llama, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("".join(f"row {number}\n" for number in range(10_000)))
    add, sizes = results.Results.add, []

    def measured(self, entry, record):
        if entry.number in (1000, 9900):
            sizes.append(tracemalloc.get_traced_memory()[0])
        add(self, entry, record)

    monkeypatch.setattr(results.Results, "add", measured)
    words = ["generate", llama, "--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl"]
    tracemalloc.start()
    try:  # Suffix decoding remembers outputs, up to a bound of its own.
        assert main([*map(str, words), "--max-tokens=2", "--spec-decode=ngram"]) == 0
    finally:
        tracemalloc.stop()
    assert len(records(tmp_path / "out.jsonl")) == 10_000
    assert sizes[1] - sizes[0] < 300_000  # 34 bytes a row
