import csv
import gc
import json
import shutil
import subprocess
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tiny
from ranks import FORERUN, mpiexec
from safetensors.numpy import load_file, save_file

from forerun import SamplingParams
from forerun.batch import results
from forerun.cli.main import main
from forerun.prompt_files import read_rows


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
    for flags in (
        ["--seed", 1],
        ["-q", "q4_0"],
        ["--chat"],
        ["--backend", "eager"],
        ["--max-model-len", 64],
        ["--num-gpu-blocks-override", 4],
        ["--no-split-special-tokens"],
        ["--hf-overrides", '{"rms_norm_eps": 0.01}'],
    ):
        assert "line 1 is from another row, model or flags" in job(source, *flags)
    assert "line 2 is from another row" in job(write_rows(source, ["a", "c"]))
    assert "is the input too" in job(source, output="in.jsonl")
    assert output.read_bytes() == whole
    assert len(job(write_rows(source, ["a", "b", "c"]))) == 3
    for text in "my notes", '{"index": 7, "title": "my notes"}':
        output.write_text(text)
        assert "no result of a batch job" in job(source) and output.read_text() == text


def test_a_job_without_one_answer_fails(job, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "top_p": 7}, 5])
    for _ in "begun", "resumed":
        assert "every row has failed, the first with: line 1: top_p" in job(source)
    assert ["error" in each for each in records(tmp_path / "out.jsonl")] == [True, True]


def test_other_defaults_are_another_job(job, llama, tmp_path):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 2}')
    job(source := write_rows(tmp_path / "in.jsonl", ["a"]), model=folder)
    assert "another row, model" in job(source, "--generation-config", "vllm", model=folder)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, indent=3, sort_keys=True))


def retrain_one_value(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_tool_template(folder):
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")


@pytest.mark.parametrize(
    "change",
    [
        retrain_one_value,
        add_tool_template,
        ("config.json", lambda config: config["rope_parameters"].update(rope_theta=7.0)),
        ("config.json", lambda config: config.update(rms_norm_eps=0.01)),
        ("tokenizer.json", lambda each: each["pre_tokenizer"].update(add_prefix_space=True)),
        ("tokenizer.json", lambda each: each["model"]["merges"].pop()),
        ("tokenizer_config.json", lambda config: config.update(bos_token="</s>")),
        ("generation_config.json", lambda config: config.update(suppress_tokens=[7])),
    ],
)
def test_a_changed_model_is_another_job(job, llama, tmp_path, change):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    first = job(write_rows(tmp_path / "in.jsonl", ["a"]), model=folder)
    change(folder) if callable(change) else edit_json(folder / change[0], change[1])
    assert "another row, model" in job(write_rows(tmp_path / "in.jsonl", ["a", "b"]), model=folder)
    assert records(tmp_path / "out.jsonl") == first


def test_a_copy_of_the_model_is_the_same_job(job, llama, tmp_path):
    job(write_rows(tmp_path / "in.jsonl", ["a"]))
    folder = tiny.copy_checkpoint(llama, tmp_path / "model", transformers_version="9")
    for name in ("config.json", "tokenizer.json"):
        edit_json(folder / name, lambda _: None)
    assert len(job(write_rows(tmp_path / "in.jsonl", ["a", "b"]), model=folder)) == 2


def fixed_model(folder):
    """Returns a model whose weights and tokens depend on no random generator and no training."""
    tiny.make_checkpoint(folder)
    tiny.byte_tokenizer(corpus=[]).save(str(folder / "tokenizer.json"))
    tensors = {
        name: (np.arange(each.size, dtype="f").reshape(each.shape) % 37 - 18) / 64
        for name, each in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_results_of_the_first_release_resume(job, tmp_path, caplog):
    """Forerun 0.1.0 wrote results-0.1.0.jsonl, from this model and the first two of these rows."""
    model, output = fixed_model(tmp_path / "model"), tmp_path / "out.jsonl"
    rows = ["a", {"id": "b", "messages": [{"role": "user", "content": "b"}]}, "c", "d"]
    released = shutil.copy(Path(__file__).with_name("results-0.1.0.jsonl"), output).read_bytes()
    source = write_rows(tmp_path / "in.jsonl", rows[:3])
    assert "another row, model" in job(source, "--seed", 1, model=model)
    assert len(job(source, model=model)) == 3 and output.read_bytes().startswith(released)
    assert len(job(write_rows(source, rows), model=model)) == 4
    assert caplog.text.count("from an earlier version") == 1
    edit_json(model / "config.json", lambda config: config.update(rms_norm_eps=0.01))
    assert "line 3 is from another row, model" in job(source, model=model)


@pytest.fixture
def meddle(monkeypatch):
    """Arranges for an action to run once, just after the result of a given row."""

    def arrange(number, action):
        add = results.Results.add

        def meddling(self, entry, record):
            add(self, entry, record)
            if entry.number == number:
                monkeypatch.setattr(results.Results, "add", add)
                action()

        monkeypatch.setattr(results.Results, "add", meddling)

    return arrange


LONG_ROWS = [{"prompt": f"row {number}", "id": "x" * 4000} for number in range(12)]  # past a buffer
ONE_BY_ONE = ("--max-num-seqs", 1)


@pytest.mark.parametrize("number", [1, 11])
@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_text(""),
        lambda path: path.unlink(),
        lambda path: path.write_text(path.read_text().replace("row", "cow")),
        lambda path: write_rows(path.with_name("new"), ["a"] * 20).replace(path),
    ],
)
def test_an_input_that_changes_during_the_job(job, meddle, tmp_path, number, change):
    source = write_rows(tmp_path / "in.jsonl", LONG_ROWS)
    meddle(number, lambda: change(source))
    assert "changed during the job" in job(source, *ONE_BY_ONE)
    assert job(write_rows(source, LONG_ROWS)) == job(source, output="undisturbed.jsonl")


def test_rows_appended_during_the_job_are_answered(job, meddle, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", LONG_ROWS[:5])
    meddle(4, lambda: write_rows(source, LONG_ROWS))
    assert job(source, *ONE_BY_ONE) == job(source, output="undisturbed.jsonl")


@pytest.mark.parametrize("number", [1, 3])
@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_text(""),
        lambda path: path.unlink(),
        lambda path: shutil.copy(path, path.with_name("new")).replace(path),
    ],
)
def test_an_output_that_changes_during_the_job(job, meddle, tmp_path, number, change):
    source = write_rows(tmp_path / "in.jsonl", ["a"] * 4)
    meddle(number, lambda: change(tmp_path / "out.jsonl"))
    assert "during the job" in job(source, *ONE_BY_ONE)
    assert job(source) == job(source, output="undisturbed.jsonl")


CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "the weir"}]


def openai_rows(path, requests):
    rows = [
        {"custom_id": f"row-{number}", "method": "POST", "url": url, "body": {"seed": 3} | body}
        for number, (url, body) in enumerate(requests)
    ]
    return write_rows(path, rows)


def test_openai_rows(job, llm, tmp_path):
    def params(**fields):
        return SamplingParams(**{"seed": 3, "max_tokens": 6} | fields)

    schema = {"enum": ["heron", "otter"]}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    developer, system = ([{"role": r, "content": "hush"}, *HELLO] for r in ("developer", "system"))
    bare = tiny.ids(llm.get_tokenizer().encode("the", add_special_tokens=False))
    cases = [
        (CHAT, {"messages": HELLO, "max_completion_tokens": 2, "model": "any", "stop": None}),
        (CHAT, {"messages": developer, "logprobs": True, "top_logprobs": 2, "n": 2}),
        (CHAT, {"messages": HELLO, "response_format": format, "logprobs": False}),
        (CHAT, {"messages": HELLO, "add_generation_prompt": False, "tools": []}),
        (COMPLETION, {"prompt": ["the"], "logprobs": 1, "echo": False, "stop": ""}),
        (COMPLETION, {"prompt": [4, 5], "logit_bias": {"9": 100}}),
        (COMPLETION, {"prompt": "the", "add_special_tokens": False}),
    ]
    expected = [
        llm.chat(HELLO, params(max_tokens=2)),
        llm.chat(system, params(logprobs=2, n=2)),
        llm.chat(HELLO, params(structured_outputs={"json": schema})),
        llm.chat(HELLO, params(), add_generation_prompt=False),
        llm.generate("the", params(logprobs=1)),
        llm.generate(tiny.ids([4, 5]), params(logit_bias={9: 100})),
        llm.generate(bare, params()),
    ]
    found = job(openai_rows(tmp_path / "in.jsonl", cases), "--chat")
    for number, (record, (result,)) in enumerate(zip(found, expected, strict=True)):
        assert record["id"] == f"row-{number}"
        assert record["prompt_tokens"] == len(result.prompt_token_ids)
        for ours, theirs in zip(record["outputs"], result.outputs, strict=True):
            assert ours["token_ids"] == theirs.token_ids
            assert list(map(len, ours.get("logprobs", []))) == list(map(len, theirs.logprobs or []))


def test_openai_rows_that_cannot_be_honoured(job, tmp_path):
    faults = {
        "url must be": ("/v1/embeddings", {"input": "a"}),
        "messages: Field required": (CHAT, {"prompt": "a"}),
        "prompt: Field required": (COMPLETION, {"messages": HELLO}),
        "has 2 prompts": (COMPLETION, {"prompt": ["a", "b"]}),
        "suffix is not supported": (COMPLETION, {"prompt": "a", "suffix": "b"}),
        "not among the tools": (CHAT, {"messages": HELLO, "tool_choice": "required"}),
        "needs logprobs": (CHAT, {"messages": HELLO, "top_logprobs": 2}),
        "response_format.type": (CHAT, {"messages": HELLO, "response_format": {"type": "xml"}}),
        "cannot set tools": (CHAT, {"messages": HELLO, "chat_template_kwargs": {"tools": 1}}),
    }
    requests = [*faults.values(), (COMPLETION, {"prompt": "a"})]
    *found, _ = job(openai_rows(tmp_path / "in.jsonl", requests))
    for record, message in zip(found, faults, strict=True):
        assert message in record["error"]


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


@pytest.mark.sweep()
def test_ten_thousand_rows_take_flat_memory(llama, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("".join(f"row {number}\n" for number in range(10_000)))
    add, sizes = results.Results.add, []

    def measured(self, entry, record):
        if entry.number in (1000, 9900):
            gc.collect()  # It also empties Python's free lists, which earlier tests fill unevenly.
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
