"""One conversation gets one prompt and one answer, through every front end."""

import asyncio
import io
import json
import pickle

import pytest
from chatting import CALL, PORT, real_template, scripted

from forerun import LLM, AsyncLLM, EngineArgs, SamplingParams
from forerun.cli.main import main

QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tide?"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
GREEDY = {"temperature": 0, "max_tokens": 300}


@pytest.fixture
def model(roomy, tmp_path, monkeypatch):
    """Its template opens the reasoning in the prompt."""
    with scripted(roomy, tmp_path, monkeypatch, real_template("Qwen3.5-4B")) as running:
        running.flags = [str(roomy), "--tokenizer", str(tmp_path), "--temperature", "0"]
        yield running


def parts(message):
    calls = [each["function"] for each in message.get("tool_calls", [])]
    return message.get("reasoning", ""), message["content"] or "", calls


def in_a_batch(model, folder, row):
    (folder / "in.jsonl").write_text(json.dumps(row))
    (folder / "out.jsonl").unlink(missing_ok=True)
    files = ["--input", str(folder / "in.jsonl"), "--output", str(folder / "out.jsonl")]
    assert main(["generate", *model.flags, *files]) == 0
    return json.loads((folder / "out.jsonl").read_text())["outputs"][0]["message"]


async def asynchronously(roomy, folder, params, options):
    engine = AsyncLLM(EngineArgs(roomy, tokenizer=folder))
    try:
        return [each async for each in engine.chat(QUESTION, params, "a", **options)][-1]
    finally:
        engine.shutdown()


@pytest.mark.parametrize(
    ("script", "options", "fields", "expected"),
    [
        ("Hm.</think>\n\nNoon.", {}, {}, ("Hm.", "Noon.", [])),
        ("No stop.</think>At. stop", {}, {"stop": ["stop"]}, ("No stop.", "At. ", [])),
        ("Hm.</think>7", {}, {"structured_outputs": {"regex": "[0-9]"}}, ("Hm.", "7", [])),
        ("Noon.", {"reasoning_effort": "none"}, {}, ("", "Noon.", [])),
        (
            f"Ask.</think>{CALL}",
            {"tools": TOOLS},
            {},
            ("Ask.", "", [{"name": "tide", "arguments": '{"port": "Oban"}'}]),
        ),
    ],
    ids=["plain", "stop", "grammar", "effort", "call"],
)
def test_messages(model, roomy, tmp_path, script, options, fields, expected):
    params, body = SamplingParams(**GREEDY, **fields), {"messages": QUESTION} | options | fields
    llm = LLM(roomy, tokenizer=tmp_path)
    messages = [
        model.chat(script, max_tokens=300, **body)["message"],
        llm.chat(QUESTION, params, **options)[0].outputs[0].message,
        list(llm.stream(QUESTION, params, **options))[-1].outputs[0].message,
        asyncio.run(asynchronously(roomy, tmp_path, params, options)).outputs[0].message,
        in_a_batch(model, tmp_path, body | GREEDY),
        in_a_batch(model, tmp_path, {"body": body | GREEDY}),
    ]
    assert list(map(parts, messages)) == [expected] * 6
    assert [each.tokens for each in model.prompts] == [model.prompts[0].tokens] * 6
    assert messages[1:] == [messages[1]] * 5  # The calls' ids too.


@pytest.mark.parametrize("command", [["chat"], ["generate", "--chat"]])
def test_the_commands(model, command, capsys, monkeypatch):
    grammar = {"regex": "[0-9]"}
    model.chat("Hm.</think>7", QUESTION, structured_outputs=grammar)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Tide?\n")))
    flags = ["--system", "Be brief.", "--structured-outputs", json.dumps(grammar)]
    assert main([*command, *model.flags, *flags]) == 0
    assert capsys.readouterr().out == "Hm.</think>7\n"
    assert model.prompts[1].tokens == model.prompts[0].tokens


@pytest.mark.parametrize("skips", [True, False])
def test_markers_are_parsed_though_the_text_skips_them(roomy, tmp_path, monkeypatch, skips):
    with scripted(roomy, tmp_path, monkeypatch, real_template("openai-gpt-oss-120b")) as model:
        markers = "<|channel|>", "<|message|>", "<|end|><|start|>", "<|channel|>", "<|message|>"
        model.script = "{}analysis{}Hm.{}assistant{}final{}Noon.".format(*markers)
        fields = {"skip_special_tokens": skips, "stop": [">Never"], "n": 2}
        params = SamplingParams(max_tokens=300, **fields)
        output = pickle.loads(pickle.dumps(model.llm.chat(QUESTION, params)[0].outputs[1]))
        pieces = [each.outputs[1].text for each in model.llm.stream(QUESTION, params)]
    assert output.text == ("analysisHm.assistantfinalNoon." if skips else model.script)
    assert "".join(pieces) == output.text and parts(output.message) == ("Hm.", "Noon.", [])
    assert output.num_reasoning_tokens >= len("Hm.")


def test_a_callers_messages_stay_as_they_were(llm):
    messages = [{"role": "system", "content": "x-anthropic-billing-header: 1\nHush."}, QUESTION[1]]
    assert "billing" not in llm.chat(messages)[0].prompt and "billing" in messages[0]["content"]


def test_structured_outputs_leave_no_room_for_a_call(llm):
    params = SamplingParams(
        n=30, temperature=2, seed=1, structured_outputs={"choice": ["yes", "no"]}
    )
    assert {each.text for each in llm.chat(QUESTION, params, tools=TOOLS)[0].outputs} <= {
        "yes",
        "no",
    }


def test_a_special_token_may_stop_an_empty_answer(llm):
    params = SamplingParams(stop=["<s>"], allowed_token_ids=[0])
    assert llm.chat(QUESTION, params)[0].outputs[0].token_ids == [0]


def test_a_marker_stays_if_it_is_the_stop_string_that_is_asked_for(roomy, tmp_path, monkeypatch):
    template = real_template("Mistral-Small-3.2-24B-Instruct-2506")
    with scripted(roomy, tmp_path, monkeypatch, template) as model:
        model.script = "So.[TOOL_CALLS]tide"
        params = SamplingParams(**GREEDY, stop=["[TOOL_CALLS]"], include_stop_str_in_output=True)
        assert model.llm.chat(QUESTION, params, tools=TOOLS)[0].outputs[0].text == "So.[TOOL_CALLS]"


def test_the_last_piece_has_every_samples_message(llm):
    *_, last = llm.stream(QUESTION, SamplingParams(n=3, seed=1, stop=["e"], max_tokens=40))
    assert all(each.message for each in last.outputs)


def test_a_jobs_flags_may_set_options_and_a_bad_row_fails_alone(llama, llm, tmp_path):
    rows = [{"messages": QUESTION, "reasoning_effort": ""}, {"body": {"messages": QUESTION}}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [*rows, rows[0] | {"tools": 5}])))
    flags = ["--max-tokens", "1", "--chat-template-kwargs", '{"add_generation_prompt": false}']
    files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    assert main(["generate", str(llama), *flags, *files]) == 0
    *good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    length = len(llm.chat(QUESTION, add_generation_prompt=False)[0].prompt_token_ids)
    assert [each["prompt_tokens"] for each in good] == [length] * 2 and "tools" in bad["error"]
