"""The Responses API, through the official client."""

import json

import openai
import pytest
from chatting import CALL, PORT, tool_loop
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

TIDE = {"type": "function", "name": "tide", "parameters": PORT}
EVENTS = TypeAdapter(ResponseStreamEvent)


def whole(client, **fields):
    """The response fits the client's own types, which it does not check by itself."""
    raw = client.responses.with_raw_response.create(model="tiny", **fields)
    return Response.model_validate_json(raw.content)


def streamed(client, **fields):
    raw = client.responses.with_streaming_response.create(model="tiny", stream=True, **fields)
    with raw as response:
        lines = [line[6:] for line in response.iter_lines() if line.startswith("data: ")]
    events = list(map(EVENTS.validate_json, lines))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    final = events[-1].response
    assert [each.item for each in events if each.type.endswith("item.done")] == final.output
    for index, item in enumerate(final.output):
        deltas = [e.delta for e in events if hasattr(e, "delta") and e.output_index == index]
        if item.type in ("message", "reasoning"):
            assert "".join(deltas) == item.content[0].text
        elif hasattr(item, "name"):
            assert "".join(deltas) == (item.input if hasattr(item, "input") else item.arguments)
    return final


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_tool_loop_on_its_own_output(model, ask):
    model.script, history = tool_loop, [{"role": "user", "content": "Tide?"}]
    fields = {"tools": [TIDE, {"type": "web_search"}], "instructions": "Be brief.", "store": False}
    first = ask(model.openai, input=history, **fields)
    thought, said, call = first.output
    assert (thought.content[0].text, said.content[0].text) == ("Ask.", "Wait.")
    assert (call.name, json.loads(call.arguments)) == ("tide", {"port": "Oban"})
    history += [*first.output, {"type": "web_search_call", "id": "ws_1", "status": "completed"}]
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": "12:04"}]
    second = ask(model.openai, input=history, **fields)
    assert (second.status, second.output_text) == ("completed", "At 12:04.")
    assert f"assistant\nAsk.Wait.\n{CALL}<|im_end|>" in model.prompts[-1].text
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16
    assert second.usage.output_tokens_details.reasoning_tokens == len("Read.")


def test_it_answers_as_chat_completions_do(client):
    fields = {"temperature": 0.9, "extra_body": {"seed": 3, "ignore_eos": True}}
    messages = [{"role": "system", "content": "otter"}, {"role": "user", "content": "heron"}]
    chat = client.chat.completions.create(model="tiny", messages=messages, max_tokens=20, **fields)
    for ask in whole, streamed:
        response = ask(client, instructions="otter", input="heron", max_output_tokens=20, **fields)
        assert response.output_text == chat.choices[0].message.content
        assert response.incomplete_details.reason == "max_output_tokens"


def test_formats_and_the_clients_stream_helper(model):
    class Hour(BaseModel):
        hour: int

    model.script = '<think>Hm.</think>{"hour": 12}'
    assert (
        model.openai.responses.parse(model="tiny", input="a", text_format=Hour).output_parsed.hour
        == 12
    )
    with model.openai.responses.stream(model="tiny", input="a", text_format=Hour) as stream:
        assert stream.get_final_response().output_parsed.hour == 12
    assert whole(model.openai, input="a", reasoning={"effort": "none"}).output[0].type == "message"


def test_a_named_tool_in_a_namespace(model):
    tools = [{"type": "namespace", "name": "sea", "description": "", "tools": [TIDE]}]
    (call,) = whole(model.openai, input="a", tools=tools, tool_choice="required").output
    assert (call.namespace, call.name) == ("sea", "tide") and "port" in json.loads(call.arguments)


def test_a_call_that_is_cut_short_is_marked_so(model):
    model.script, fields = CALL, {"input": "a", "tools": [TIDE], "max_output_tokens": 44}
    call, text = streamed(model.openai, **fields).output
    assert call.status == "incomplete"
    assert [text.content] == [each.content for each in whole(model.openai, **fields).output]


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


LARK = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
EXITED = {"stdout": "12:04", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
FOUND = {"tools": [TIDE | {"description": "12:04"}], "execution": "client"}


@pytest.mark.parametrize(
    ("tool", "arguments", "result"),
    [
        (
            {"type": "custom", "name": "edit", "format": LARK},
            {"input": '+"a"\n'},
            {"type": "custom_tool_call_output", "output": "12:04"},
        ),
        (
            {"type": "shell"},
            {"commands": ["ls"]},
            {"type": "shell_call_output", "output": [EXITED]},
        ),
        (
            {"type": "local_shell"},
            {"command": ["ls"]},
            {"type": "local_shell_call_output", "output": "12:04"},
        ),
        (
            {"type": "apply_patch"},
            {"type": "create_file", "path": "a", "diff": "+b"},
            {"type": "apply_patch_call_output", "status": "failed", "output": "12:04"},
        ),
        (
            {"type": "tool_search", "execution": "client"},
            {"query": "tide"},
            {"type": "tool_search_output", **FOUND},
        ),
    ],
)
def test_a_loop_with_each_tool_that_runs_in_the_client(model, tool, arguments, result):
    model.script = written = calling(tool.get("name", tool["type"]), **arguments)
    history = [{"role": "user", "content": "Tide?"}]
    (call,) = whole(model.openai, input=history, tools=[tool]).output
    assert call.type == tool["type"].replace("custom", "custom_tool") + "_call"
    assert all(f'"{key}"' in model.prompts[-1].text for key in arguments)
    assert ("HUNK+" in model.prompts[-1].text) == ("format" in tool)
    history.insert(0, {"type": "additional_tools", "role": "developer", "tools": [tool]})
    (again,) = streamed(model.openai, input=history).output
    assert model.prompts[-1].text == model.prompts[-2].text
    assert again.model_copy(update={"id": call.id, "call_id": call.call_id}) == call
    history += [call, result | {"call_id": call.call_id}]
    whole(model.openai, input=history, max_output_tokens=1)
    assert written in model.prompts[-1].text and "12:04" in model.prompts[-1].text


def test_calls_that_do_not_fit_their_tools(model):
    model.script = calling("shell", commands="ls")
    assert (
        whole(model.openai, input="a", tools=[{"type": "shell"}]).output[0].type == "function_call"
    )
    model.script, tool = calling("edit", input="abc"), {"type": "custom", "name": "edit"}
    (cut,) = streamed(model.openai, input="a", tools=[tool], max_output_tokens=43).output
    assert cut.type == "message"
    digit = tool | {"format": {"type": "grammar", "syntax": "regex", "definition": "^[0-9]$"}}
    assert whole(model.openai, input="a", tools=[digit], tool_choice=tool).output[0].input.isdigit()


def test_what_a_hosted_tool_found_reaches_the_model(model):
    found = {
        "type": "file_search_call",
        "id": "a",
        "queries": ["q"],
        "results": [{"text": "12:04"}],
    }
    whole(model.openai, input=[{"role": "user", "content": "Tide?"}, found], max_output_tokens=1)
    assert "12:04" in model.prompts[-1].text


def test_truncation_drops_the_oldest_items(client):
    def step(number):
        call = {"type": "function_call", "call_id": str(number), "name": "f", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": str(number), "output": "b" * number}
        return [call, result]

    def size(items, **fields):
        fields |= {"instructions": "Be brief.", "max_output_tokens": 2}
        return whole(client, input=items, **fields).usage.input_tokens

    items = [item for number in range(200, 220) for item in step(number)]
    assert size(items, truncation="auto") == size(items[-6:]) == size(items[-6:], truncation="auto")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        size(items[-8:])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "send the whole history"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "send the whole history"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"type": "computer_call_output"}]}, "computer_call_output"),
        ({"tools": [{"type": "computer"}]}, "'computer' is not supported"),
        ({"tools": [{"type": "shell"}, TIDE | {"name": "shell"}]}, "two tools"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"input": "heron " * 2000, "truncation": "auto"}, "maximum context length"),
        ({"input": []}, "no message"),
        ({"input": "heron " * 2000}, "maximum context length"),
        ({"tool_choice": {"type": "function", "name": "none"}}, "not among the tools"),
    ],
)
def test_refusals(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        whole(client, **{"input": "a"} | fields)
    assert caught.value.body["code"] == ("context_length_exceeded" if "context" in message else 400)
