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
