"""Grammars, stop strings, forced calls and budgets, on a model that reasons first."""

import json

import anthropic
import pytest
from chatting import CALL, CHATML, PORT, real_template, scripted

from forerun.server import answer, jobs

HOUR = {"type": "object", "properties": {"hour": {"type": "integer"}}, "required": ["hour"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "hour", "schema": HOUR}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]


def parts(choice):
    return choice["message"].get("reasoning"), choice["message"]["content"]


@pytest.mark.parametrize(
    ("ending", "tags", "script"),
    [
        ("", ["<think>", "</think>"], "<think>Six {and} six.</think>\n\n"),
        ("<think>\n", ["<think>", "</think>"], "Six {and} six.\n</think>"),
        ("<think>\n", [], "Six {and} six.</think>\n"),
    ],
)
def test_all_applies_after_the_reasoning(roomy, tmp_path, monkeypatch, ending, tags, script):
    thought = "Six {and} six."
    with scripted(roomy, tmp_path, monkeypatch, CHATML + ending, tags) as model:
        choice = model.chat(script + '{"hour": 12}', response_format=FORMAT)
        assert parts(choice) == (thought, '{"hour": 12}')
        assert "hour" in json.loads(parts(model.chat(script + "Noon.", response_format=FORMAT))[1])
        assert parts(model.chat(script + "At noon.\nMore", stop=["\n", "six"])) == (
            thought,
            "At noon.",
        )
        for body in {"response_format": FORMAT}, {"tool_choice": "required"}:
            choice = model.chat(script + CALL, tools=TOOLS, **body)
            assert (parts(choice), choice["finish_reason"]) == ((thought, None), "tool_calls")
        quoted = json.dumps({"hour": 1, "say": CALL})
        assert parts(model.chat(script + quoted, tools=TOOLS, response_format=FORMAT))[1] == quoted


def test_a_stream_holds_back_only_what_may_be_a_stop_string(model):
    for script, expected in ("<think>a b</think>\n\nc d e", ("a b", "c")), ("<th is", ("", "<th")):
        model.script = script
        stream = model.openai.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "Hi"}], stream=True, stop=" "
        )
        deltas = [chunk.choices[0].delta for chunk in stream]
        reasoning = "".join(getattr(each, "reasoning", "") for each in deltas)
        assert (reasoning, "".join(each.content or "" for each in deltas)) == expected


def test_a_turn_does_not_end_in_its_reasoning_before_a_grammar(model):
    reasoning, content = parts(model.chat("<think>Hm.", response_format=FORMAT))
    assert reasoning == "Hm." and "hour" in json.loads(content)


def test_a_strict_call_counts_in_open_reasoning_if_it_fits(model):
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    assert model.chat(f"<think>Hm.{CALL}", tools=tools)["finish_reason"] == "tool_calls"
    assert (
        model.chat(f"<think>{CALL.replace('port', 'pier')}", tools=tools)["finish_reason"] == "stop"
    )
    compact = model.chat('{"name":"tide","arguments":{"pier":1}}', tools=tools)
    assert "port" in json.loads(compact["message"]["tool_calls"][0]["function"]["arguments"])


def test_a_formats_json_is_no_call(model):
    choice = model.chat('{"name": "tide"}', tools=TOOLS, response_format={"type": "json_object"})
    assert parts(choice) == (None, '{"name": "tide"}')


def test_a_grammar_applies_in_harmonys_final_channel(roomy, tmp_path, monkeypatch):
    with scripted(roomy, tmp_path, monkeypatch, real_template("openai-gpt-oss-120b")) as model:
        thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        final = '<|channel|>final<|message|>{"hour": 12}<|return|>'
        for body in {}, {"response_format": FORMAT}, {"stop": ["assistant", "|"]}:
            assert parts(model.chat(thought + final + "More", **body)) == ("Hm.", '{"hour": 12}')
        assert parts(model.chat(final, response_format=FORMAT)) == (None, '{"hour": 12}')
        model.chat(final, reasoning_effort="high")
        assert "Reasoning: high" in model.prompts[-1].text


@pytest.mark.parametrize(
    ("body", "budget"),
    [
        ({"thinking_token_budget": 5}, 5),
        ({"thinking_budget_tokens": 5}, 5),
        ({"reasoning": {"max_tokens": 5}}, 5),
        ({"thinking": {"type": "enabled", "budget_tokens": 5}}, 5),
        ({"reasoning_effort": "minimal"}, 256),
        ({"reasoning_effort": "none"}, 0),
        ({"thinking": {"type": "disabled"}}, 0),
        ({"think": False}, 0),
        ({"thinking": False, "reasoning_effort": "default"}, 0),
        ({"reasoning": "minimal"}, 256),
        ({"reasoning_effort": "high", "thinking_token_budget": -1}, 300),
    ],
)
def test_a_budget_closes_the_reasoning(model, body, budget):
    choice = model.chat(f"<think>{'a' * 300}</think>b", **body)
    assert (parts(choice)[0] or "") == "a" * budget and parts(choice)[1].endswith("b")
    assert model.usage["completion_tokens_details"]["reasoning_tokens"] == budget


def test_the_templates_own_switch_is_used(roomy, tmp_path, monkeypatch):
    with scripted(roomy, tmp_path, monkeypatch, real_template("trl-qwen3_5_nothink")) as model:
        assert parts(model.chat("a</think>b", reasoning_effort="low")) == ("a", "b")
        assert parts(model.chat("a", reasoning_effort="none")) == (None, "a")
        assert parts(model.chat("a</think>b", think=True, include_reasoning=False)) == (None, "b")
        assert model.post("/v1/chat/completions", messages=[], reasoning_effort="huge")[0] == 400


def test_a_checkpoints_own_format_needs_nothing_from_us(roomy, tmp_path, monkeypatch):
    calls = {"open": "<|do|>", "close": "<|done|>", "content": "json", "repeats": True}
    fields = {"thinking": {"open": "<|hm|>", "close": "<|ok|>"}, "tool_calls": calls, "content": {}}
    config = {"response_template": {"start_anchor": "assistant\n", "fields": fields}}
    template = CHATML + "{# <|do|><|done|><|hm|><|ok|> #}"
    script = '<|hm|>So.<|ok|><|do|>{"name": "tide", "arguments": {"port": "Oban"}}<|done|>'
    with scripted(roomy, tmp_path, monkeypatch, template, **config) as model:
        for choice in "auto", "required":
            message = model.chat(script, tools=TOOLS, tool_choice=choice)["message"]
            assert (message["reasoning"], message["content"]) == ("So.", None)
            assert message["tool_calls"][0]["function"]["arguments"] == '{"port": "Oban"}'


def test_a_silent_stream_gets_pings(model, monkeypatch):
    for module in answer, jobs:
        monkeypatch.setattr(module, "QUIET_SECONDS", 0.001)
    create = model.openai.completions.with_streaming_response.create
    with create(model="tiny", prompt="a" * 8000, stream=True, max_tokens=1) as response:
        lines = list(response.iter_lines())
    assert lines[0] == ": ping" and "data: [DONE]" in lines


def test_a_ping_is_an_event_to_each_client_and_changes_no_answer(model, monkeypatch):
    updates = jobs.Job.updates

    async def with_silences(job):
        async for batch in updates(job):
            for each in [], batch:
                yield each

    monkeypatch.setattr(jobs.Job, "updates", with_silences)
    monkeypatch.setattr(answer, "QUIET_SECONDS", 0)
    monkeypatch.setattr("forerun.server.messages.answer.ONLY_PINGS_SECONDS", 0)
    model.script, asked = "<think>Hm.</think>Noon.", [{"role": "user", "content": "Tide?"}]
    with model.openai.chat.completions.stream(model="tiny", messages=asked) as stream:
        assert next(stream).chunk.choices[0].delta.to_dict() == {"content": ""}
        message = stream.get_final_completion().choices[0].message
        assert (message.role, message.content) == ("assistant", "Noon.")
    with model.openai.responses.stream(model="tiny", input=asked) as stream:
        assert [next(stream).type for _ in range(3)][1:] == ["response.in_progress"] * 2
        assert stream.get_final_response().output_text == "Noon."
    with (
        anthropic.Anthropic(base_url=model.url, api_key="none") as client,
        client.messages.stream(model="tiny", messages=asked, max_tokens=99) as stream,
    ):
        assert [next(stream) for _ in range(3)][2].delta.text == ""
        assert stream.get_final_text() == "Noon."
