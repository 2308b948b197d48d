"""Ollama's API, through its own client, LangChain, LlamaIndex, and as apps send it."""

import json

import httpx
import numpy as np
import ollama
import pydantic
import pytest
from chatting import CALL, PORT, tool_loop
from hypothesis import given
from hypothesis import strategies as st

from forerun import SamplingParams
from forerun.server.ollama.request import duration

HI = [{"role": "user", "content": "Tide?"}]
TOOL = {"type": "function", "function": {"name": "tide", "description": "Tide", "parameters": PORT}}
GREEDY = {"temperature": 0, "num_predict": 12}


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def lines(server, route, **body):
    """Posts as `curl -d` does, with no type of content."""
    answer = httpx.post(server.url + route, content=json.dumps({"model": "tiny"} | body))
    assert answer.status_code == 200, answer.text
    return [json.loads(line) for line in answer.text.splitlines()]


def test_chat_and_generate_give_the_offline_answer(client, llm):
    fields = {"temperature": 0.7, "seed": 5, "top_k": 40, "top_p": 0.9, "max_tokens": 12}
    (result,) = llm.chat(HI, SamplingParams(**fields))
    expected, options = result.outputs[0], {"temperature": 0.7, "seed": 5, "num_predict": 12}
    whole = client.chat("tiny:latest", HI, options=options)
    parts = list(client.chat("tiny", HI, options=options, stream=True))
    assert whole.message.content == "".join(p.message.content for p in parts) == expected.text
    assert [p.done for p in parts] == [False] * (len(parts) - 1) + [True]
    for last in (whole, parts[-1]):
        assert (last.done_reason, last.eval_count) == (expected.finish_reason, 12)
        assert last.prompt_eval_count == len(result.prompt_token_ids)
        assert last.total_duration >= last.eval_duration > 0
    assert whole.model == "tiny:latest"
    first = client.generate("tiny", "Tide?", options=options)
    assert first.response == expected.text
    assert first.context == result.prompt_token_ids + expected.token_ids
    again = client.generate("tiny", "And?", context=first.context, options=options)
    assert again.context[: len(first.context)] == first.context
    raw = client.generate("tiny", "The", raw=True, options=GREEDY, logprobs=True, top_logprobs=2)
    plain = llm.generate("The", SamplingParams(temperature=0, max_tokens=12))[0].outputs[0]
    assert raw.response == plain.text and not raw.context
    assert [len(each.top_logprobs) for each in raw.logprobs] == [2] * len(plain.token_ids)


def test_lists_and_errors(client, server):
    assert [each.model for each in client.list().models] == ["tiny", "other/name"]
    assert (
        client.ps().models[0].context_length
        == client.show("tiny").modelinfo["llama.context_length"]
    )
    assert client.show("tiny").capabilities == ["completion"]
    assert client.generate("tiny").done_reason == client.chat("tiny").done_reason == "load"
    assert httpx.head(server.url).status_code == 200
    assert tuple(map(int, httpx.get(f"{server.url}/api/version").json()["version"].split("."))) > (
        0,
        13,
    )
    refusals = {
        (404, "Did you mean tiny"): lambda: client.chat("tinny", HI),
        (400, "mirostat"): lambda: client.chat("tiny", HI, options={"mirostat": 2}),
        (400, "template"): lambda: client.generate("tiny", "a", template="{{ .Prompt }}"),
        (400, "filling in"): lambda: client.generate("tiny", "a", suffix="b"),
        (400, "keep_alive"): lambda: client.chat("tiny", HI, keep_alive="soon"),
        (400, "cannot embed"): lambda: client.embed("tiny", "a"),
        (403, "allow-pull"): lambda: client.pull("owner/name"),
        (403, "remove"): lambda: client.delete("tiny"),
    }
    for (status, cause), call in refusals.items():
        with pytest.raises(ollama.ResponseError, match=cause) as raised:
            call()
        assert raised.value.status_code == status


def test_a_long_chat_loses_its_oldest_messages(client, server):
    messages = [*HI, {"role": "assistant", "content": "High. " * 20}] * 200 + HI
    assert client.chat("tiny", messages, options=GREEDY).eval_count == 12
    body = {"model": "tiny", "messages": messages, "truncate": False}
    assert "context length" in httpx.post(f"{server.url}/api/chat", json=body).json()["error"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking(model, stream):
    model.script, client, messages = tool_loop, ollama.Client(model.url), list(HI)

    def turn():
        answer = client.chat("tiny", messages, tools=[TOOL], think=True, stream=stream)
        parts = [each.message for each in (answer if stream else [answer])]
        texts = ("".join(getattr(p, key) or "" for p in parts) for key in ("thinking", "content"))
        return *texts, [call for each in parts for call in each.tool_calls or ()]

    thinking, content, calls = turn()
    assert (thinking, content) == ("Ask.", "Wait.")
    assert [(c.function.name, c.function.arguments) for c in calls] == [("tide", {"port": "Oban"})]
    messages.append({"role": "assistant", "content": content, "tool_calls": calls})
    messages.append({"role": "tool", "content": "12:04", "tool_name": "tide"})
    assert turn() == ("Read.", "At 12:04.", [])
    assert "Oban" in model.prompts[-1].text


def test_formats_stops_and_a_begun_answer(model):
    class Tide(pydantic.BaseModel):
        port: str

    model.script, client = "No JSON here", ollama.Client(model.url)
    for format, read in (
        ("json", json.loads),
        (Tide.model_json_schema(), Tide.model_validate_json),
    ):
        answer = client.chat("tiny", HI, format=format, options={"temperature": 0})
        assert read(answer.message.content) is not None
    model.script = "Low<|im_start|>High"
    assert client.chat("tiny", HI, options={"stop": ["<|im_start|>", ""]}).message.content == "Low"
    client.chat("tiny", [*HI, {"role": "assistant", "content": "It is"}])
    assert model.prompts[-1].text.endswith("assistant\nIt is")


def test_open_webuis_requests(model):
    """It adds fields of its own, numbers its calls, and may put `system` beside the messages."""
    call = {"index": 0, "id": "c1", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
    history = [
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "12:04", "tool_call_id": "c1"},
    ]
    options = {"num_ctx": 2048, "num_keep": 24, "num_batch": 512, "mirostat": 0, "num_gpu": 0}
    options |= {"repeat_last_n": 64, "repeat_penalty": 1.1, "use_mmap": True, "num_thread": 2}
    model.script = tool_loop
    more = {
        "metadata": {"chat_id": "1"},
        "system": "Be brief.",
        "num_predict": 99,
        "keep_alive": -1,
    }
    *parts, last = lines(
        model, "/api/chat", messages=history, tools=[TOOL], options=options, **more
    )
    assert "".join(each["message"]["content"] for each in parts) == "At 12:04."
    assert "Be brief." in model.prompts[-1].text
    assert last["eval_count"] / last["eval_duration"] > 0 < last["prompt_eval_duration"]


def test_continues_requests(model):
    (shown,) = lines(model, "/api/show", model="", name="tiny")
    assert ".Suffix" not in shown["template"] and shown["parameters"] == ""
    options = {"temperature": 0.01, "num_predict": 4096, "num_ctx": 8192, "stop": ["</s>", "```"]}
    model.script = "x = 1```"
    parts = lines(model, "/api/generate", prompt="a", raw=True, options=options, keep_alive=1800)
    assert "".join(each["response"] for each in parts) == "x = 1"
    model.script = CALL
    parts = lines(model, "/api/chat", messages=HI, tools=[TOOL], options=options, think=False)
    (call,) = [call for each in parts for call in each["message"].get("tool_calls", ())]
    assert call["function"] == {"index": 0, "name": "tide", "arguments": {"port": "Oban"}}


def test_langchain(model):
    langchain = pytest.importorskip("langchain_ollama")
    model.script = tool_loop
    chat = langchain.ChatOllama(
        model="tiny", base_url=model.url, reasoning=True, validate_model_on_init=True
    )
    chat = chat.bind_tools([TOOL])
    first = chat.invoke(HI)
    assert [(c["name"], c["args"]) for c in first.tool_calls] == [("tide", {"port": "Oban"})]
    result = {"role": "tool", "content": "12:04", "tool_call_id": first.tool_calls[0]["id"]}
    assert "".join(each.content for each in chat.stream([*HI, first, result])) == "At 12:04."
    assert langchain.OllamaLLM(model="tiny", base_url=model.url).invoke("12:04") == "At 12:04."


def test_llama_index(model):
    module = pytest.importorskip("llama_index.llms.ollama")
    from llama_index.core.tools import FunctionTool

    def tide(port: str) -> str:
        """Tells the tide."""
        return f"12:04 at {port}"

    model.script, llm = tool_loop, module.Ollama(model="tiny", base_url=model.url)
    assert llm.metadata.context_window == 16384
    answer = llm.predict_and_call([FunctionTool.from_defaults(tide)], "Tide?")
    assert answer.response == "12:04 at Oban"
    assert list(llm.stream_complete("12:04"))[-1].text == "At 12:04."


def test_durations():
    given = {"30s": 30, "1h30m": 5400, "1.5m": 90, "250ms": 0.25, "0": 0, "-0s": 0, 2: 2, "7": 7}
    assert {each: duration(each) for each in given} == given
    assert all(np.isinf(duration(each)) for each in (-1, "-1", "-1m", 10**400, "9999999h"))


@given(st.one_of(st.text("0123456789.-smhx "), st.floats(), st.booleans(), st.lists(st.none())))
def test_a_duration_is_seconds_or_an_error(given):
    try:
        assert duration(given) >= 0
    except ValueError as error:
        assert "keep_alive" in str(error)
