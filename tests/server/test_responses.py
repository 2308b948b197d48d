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
        assert "".join(deltas) == (
            item.arguments if hasattr(item, "name") else item.content[0].text
        )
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


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "send the whole history"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "send the whole history"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": []}, "no message"),
        ({"input": "heron " * 2000}, "maximum context length"),
        ({"tool_choice": {"type": "function", "name": "none"}}, "not among the tools"),
    ],
)
def test_refusals(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        whole(client, **{"input": "a"} | fields)
    assert caught.value.body["code"] == ("context_length_exceeded" if "context" in message else 400)
