"""Anthropic's Messages API, through the official client."""

import re

import anthropic
import pytest
from anthropic.types import Message, beta
from chatting import CALL, PORT, tool_loop
from loopback import serving

TIDE = {"name": "tide", "input_schema": PORT, "cache_control": {"type": "ephemeral"}}
ASK = [{"role": "user", "content": "Tide?"}]


def connect(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def whole(server, **fields):
    """The response fits the client's own types, which it does not check by itself."""
    with connect(server) as client:
        raw = client.messages.with_raw_response.create(
            **{"model": "tiny", "max_tokens": 200} | fields
        )
        return Message.model_validate_json(raw.http_response.content)


def streamed(server, **fields):
    fields = {"model": "tiny", "max_tokens": 200} | fields
    with connect(server) as client, client.messages.stream(**fields) as stream:
        return stream.get_final_message()


def system(nonce):
    billing = f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"
    return [{"type": "text", "text": billing}, {"type": "text", "text": "Be brief."}]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_tool_loop_as_claude_code_sends_it(model, ask):
    model.script, tools = tool_loop, [TIDE, {"type": "web_search_20250305", "name": "web_search"}]
    first = ask(model, messages=ASK, tools=tools, system=system(1), thinking={"type": "adaptive"})
    thought, said, call = first.content
    assert (thought.thinking, said.text, call.input) == ("Ask.", "Wait.", {"port": "Oban"})
    assert first.stop_reason == "tool_use" and thought.signature
    parts = [{"type": "text", "text": "12:04"}, {"type": "image", "source": {}}]
    result = [{"type": "tool_result", "tool_use_id": call.id, "content": parts}]
    history = [
        *ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": result},
    ]
    fields = {"messages": [*history, {"role": "system", "content": "Later."}], "tools": tools}
    second = ask(model, system=system(2), **fields)
    assert (second.stop_reason, second.content[1].text) == ("end_turn", "At 12:04.")
    assert f"assistant\nAsk.Wait.\n{CALL}<|im_end|>" in model.prompts[-1].text
    usage = second.usage
    assert usage.cache_read_input_tokens > first.usage.input_tokens - 16
    with connect(model) as client:
        counted = client.messages.count_tokens(model="tiny", system=system(3), **fields)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_ways_to_stop(model, ask):
    model.script = "ebb and flood"
    stopped = ask(model, messages=ASK, stop_sequences=[" and"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " and")
    cut = ask(model, messages=ASK, max_tokens=3)
    assert (cut.stop_reason, cut.content, cut.usage.output_tokens) == (
        "max_tokens",
        stopped.content,
        3,
    )


def test_a_full_context_is_told_from_the_limit(server):
    fields = {"messages": [{"role": "user", "content": "x" * 970}], "max_tokens": 500}
    answer = whole(server, **fields, extra_body={"ignore_eos": True})
    assert answer.stop_reason == "model_context_window_exceeded"


def test_tools_that_run_in_the_client(model):
    tools = [
        {"type": "bash_20250124", "name": "bash", "input_examples": [{"command": "Word1"}]},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
    ]
    model.script = CALL.replace("tide", "bash").replace("port", "command")
    (call,) = whole(model, messages=ASK, tools=tools).content
    assert (call.name, call.input) == ("bash", {"command": "Oban"})
    commands = [
        each for name, each in vars(beta).items() if re.fullmatch("BetaMemory.*Command", name)
    ]
    fields = {key for each in commands for key in getattr(each, "model_fields", ())}
    assert "old_path" in fields
    assert all(word in model.prompts[-1].text for word in ["Word1", tools[1]["name"], *fields])
    with pytest.raises(anthropic.BadRequestError, match="computer_20250124"):
        whole(model, messages=ASK, tools=[{"type": "computer_20250124", "name": "computer"}])


def test_all_text_in_a_history_reaches_the_model(model):
    def text(number):
        return [{"type": "text", "text": f"Word{number}"}]

    found = {"type": "search_result", "title": "Word1", "source": "Word2", "content": text(3)}
    paper = {"type": "document", "context": "Word4"}
    paper["source"] = {"type": "content", "content": text(5)}
    page = {"type": "web_search_result", "title": "Word7", "encrypted_content": "Opaque"}
    blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "Word6"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [page]},
        *text(8),
        {"type": "tool_use", "id": "b", "name": "tide", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "b", "content": [found, paper]}
    turns = {"role": "user", "content": [found, paper]}, {"role": "assistant", "content": blocks}
    whole(model, messages=[*turns, {"role": "user", "content": [result]}], max_tokens=1)
    prompt = model.prompts[-1].text
    assert "".join(re.findall(r"Word(\d)", prompt)) == "1234567812345" and "Opaque" not in prompt
    with pytest.raises(anthropic.BadRequestError, match="novel"):
        whole(model, messages=[*ASK, {"role": "assistant", "content": [{"type": "novel"}]}, *ASK])


def test_choices_budgets_and_a_prefilled_answer(model):
    for choice in {"type": "any"}, {"type": "tool", "name": "tide"}:
        assert (
            "port" in whole(model, messages=ASK, tools=[TIDE], tool_choice=choice).content[0].input
        )
    model.script = "<think>abcdef</think>g"
    thinking = {"type": "enabled", "budget_tokens": 3}
    assert whole(model, messages=ASK, thinking=thinking).content[0].thinking == "abc"
    model.script = "b</think>c"
    answer = whole(model, messages=[*ASK, {"role": "assistant", "content": "<think>a"}])
    assert model.prompts[-1].text.endswith("<think>a")
    assert (answer.content[0].thinking, answer.content[1].text) == ("b", "c")


def test_it_answers_as_chat_completions_do(client, server):
    fields = {"max_tokens": 20, "extra_body": {"seed": 3, "temperature": 0.9, "top_k": 9}}
    chat = client.chat.completions.create(model="tiny", messages=ASK, **fields)
    for ask in whole, streamed:
        assert (
            ask(server, messages=ASK, **fields).content[0].text == chat.choices[0].message.content
        )


def test_keys_and_errors_have_its_form(llama):
    with serving(llama, "--api-key=secret") as server:
        for key, text, kind, message in [
            ("wrong", "a", "authentication_error", "key"),
            ("secret", "heron " * 2000, "invalid_request_error", "prompt is too long"),
            ("secret", [{"type": "image"}], "invalid_request_error", "'image'"),
        ]:
            with connect(server, key) as client, pytest.raises(anthropic.APIStatusError) as caught:
                messages = [{"role": "user", "content": text}]
                client.messages.create(model=str(llama), max_tokens=1, messages=messages)
            body = caught.value.body
            assert (body["type"], body["error"]["type"]) == ("error", kind)
            assert message in body["error"]["message"]
