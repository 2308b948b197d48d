"""The official client against a real server, and the offline API as the oracle."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from chatting import CALL
from openai.types import Completion
from openai.types.chat import ChatCompletion

from forerun import SamplingParams
from forerun.chat.conversation import Conversation
from forerun.llm import engine_of

MESSAGES = [{"role": "user", "content": "the heron stood in the shallows and the otter went under"}]
SEEDED = {"seed": 5, "temperature": 0.9, "top_p": 0.9, "max_tokens": 40}
PLACE = {
    "type": "object",
    "properties": {
        "city": {"$ref": "#/$defs/city"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "parameters": PLACE}},
    {"type": "function", "function": {"name": "clock"}},
]


def chat(client, messages=MESSAGES, **fields):
    """The response fits the client's own types, which it does not check by itself."""
    raw = client.chat.completions.with_raw_response.create(
        model="tiny", messages=messages, **fields
    )
    return ChatCompletion.model_validate_json(raw.content)


def streamed(client, **fields):
    with client.chat.completions.stream(model="tiny", messages=MESSAGES, **fields) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot


def test_one_answer_however_it_is_asked(client, llm):
    expected = llm.chat(MESSAGES, SamplingParams(**SEEDED))[0]
    text, alone = expected.outputs[0].text, chat(client, **SEEDED)
    assert alone.choices[0].message.content == text
    assert streamed(client, **SEEDED).choices[0].message.content == text
    with ThreadPoolExecutor(33) as threads:
        others = [threads.submit(chat, client, seed=n, max_tokens=99) for n in range(32)]
        assert chat(client, **SEEDED).choices[0].message.content == text
    assert all(each.result().choices for each in others)
    usage = alone.usage
    assert usage.prompt_tokens == len(expected.prompt_token_ids)
    assert usage.completion_tokens == len(expected.outputs[0].token_ids)


def test_samples_logprobs_stops_and_parts(client, llm):
    fields = SEEDED | {"n": 3, "stop": ["e", "zz"]}
    extra = {"top_k": 30, "repetition_penalty": 1.2, "min_tokens": 3}
    expected = llm.chat(MESSAGES, SamplingParams(logprobs=2, **fields, **extra))[0].outputs
    fields |= {"logprobs": True, "top_logprobs": 2, "extra_body": extra}
    fields["max_completion_tokens"] = fields.pop("max_tokens")
    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    usage = {"stream_options": {"include_usage": True}}
    for response in (chat(client, parts, **fields), streamed(client, **fields, **usage)):
        assert response.usage.completion_tokens == sum(len(each.token_ids) for each in expected)
        for choice, output in zip(response.choices, expected, strict=True):
            assert (choice.message.content, choice.finish_reason) == (
                output.text,
                output.finish_reason,
            )
            scores = [p[t].logprob for t, p in zip(output.token_ids, output.logprobs, strict=True)]
            assert [each.logprob for each in choice.logprobs.content] == scores
            assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}


def test_the_bytes_of_logprobs_join_to_the_text(client):
    extra = {"structured_outputs": {"choice": ["\u9dfa é"]}}
    choice = chat(client, logprobs=True, extra_body=extra).choices[0]
    joined = b"".join(bytes(each.bytes) for each in choice.logprobs.content)
    assert joined.decode() == choice.message.content == "\u9dfa é"


def test_completions(client, llm):
    prompts = ["the heron", "a user and"]
    expected = llm.generate(prompts, SamplingParams(n=2, seed=1, prompt_logprobs=1, logprobs=1))
    texts = [result.prompt + output.text for result in expected for output in result.outputs]
    fields = {"model": "other/name", "prompt": prompts, "n": 2, "seed": 1, "echo": True}
    raw = client.completions.with_raw_response.create(**fields)
    assert [each.text for each in Completion.model_validate_json(raw.content).choices] == texts
    pieces = [""] * 4
    for chunk in client.completions.create(**fields, stream=True):
        pieces[chunk.choices[0].index] += chunk.choices[0].text
    assert pieces == texts

    tokens, scores = expected[0].prompt_token_ids, expected[0].prompt_logprobs
    scored = client.completions.create(
        model="tiny", prompt=tokens, echo=True, logprobs=1, max_tokens=0
    )
    assert scored.usage.completion_tokens == 0
    found = scored.choices[0].logprobs
    assert found.token_logprobs == [p and p[t].logprob for t, p in zip(tokens, scores, strict=True)]
    assert "".join(found.tokens) == scored.choices[0].text


def test_offsets_are_within_the_text(client):
    extra = {"structured_outputs": {"choice": ["é7"]}}
    fields = {"prompt": "1\u9dfa2", "echo": True, "logprobs": 0, "extra_body": extra}
    choice = client.completions.create(model="tiny", **fields).choices[0]
    assert choice.text == "1\u9dfa2é7"
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 1, 2, 3, 3, 4]  # BOS, then a token a byte


def test_caches_and_drafts_are_counted_and_kept_to_their_salt(client):
    def counts(salt):
        usage = chat(client, **SEEDED, extra_body={"cache_salt": salt, "ignore_eos": True}).usage
        cached = usage.prompt_tokens_details.cached_tokens
        return cached, usage.completion_tokens_details.accepted_prediction_tokens

    (first, _), (again, _), (other, _) = counts("a"), counts("a"), counts("b")
    assert (first, other) == (0, 0) and again >= 16
    assert max(counts("a")[1] for _ in range(5)) > 10 > counts("c")[1]


def test_response_formats(client):
    format = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    for seed in range(3):
        choice = chat(client, response_format=format, seed=seed).choices[0]
        jsonschema.validate(json.loads(choice.message.content), PLACE)
        assert choice.finish_reason == "stop"
    text = (
        chat(client, response_format={"type": "json_object"}, max_tokens=5)
        .choices[0]
        .message.content
    )
    assert text.startswith("{")
    choice = chat(client, extra_body={"structured_outputs": {"choice": ["<think>a", "<think>b"]}})
    assert choice.choices[0].message.content in ("<think>a", "<think>b")


@pytest.mark.parametrize("ask", [chat, streamed])
def test_a_required_or_named_tool_is_enforced(client, ask):
    named = {"type": "function", "function": {"name": "forecast"}}
    choice = ask(client, tools=TOOLS, tool_choice=named, seed=1).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "forecast")
    jsonschema.validate(json.loads(call.function.arguments), PLACE)
    names = {
        call.function.name
        for seed in range(8)
        for call in ask(client, tools=TOOLS, tool_choice="required", seed=seed)
        .choices[0]
        .message.tool_calls
        or ()
    }
    assert names == {"forecast", "clock"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    later = [
        *MESSAGES,
        {"role": "assistant", "content": None, "tool_calls": [call.model_dump()]},
        result,
    ]
    assert chat(client, later, tools=TOOLS, max_tokens=2).choices[0].message.tool_calls is None


def test_a_subset_of_the_tools(client):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    for seed in range(4):
        fields = {"tool_choice": choice, "parallel_tool_calls": False, "seed": seed}
        (call,) = chat(client, tools=TOOLS, **fields).choices[0].message.tool_calls
        assert call.function.name == "clock"


def test_only_a_strict_tool_is_refused_for_what_no_grammar_can_check(client):
    days = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 1, "uniqueItems": True}
    schema = {"properties": {"days": days}, "required": ["days"], "additionalProperties": False}

    def ask(**fields):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, **fields}}
        return chat(client, tools=[tool], tool_choice=tool).choices[0].message.tool_calls[0]

    jsonschema.validate(json.loads(ask().function.arguments), schema)
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(strict=True)


def test_a_models_own_calls_and_reasoning(model):
    model.script = f"<think>\nCold?\n</think>\n\nLooking.\n{CALL}\n{CALL}"
    tools = [{"type": "function", "function": {"name": "tide"}}, {"type": "web_search"}]
    for ask in (chat, lambda client, tools: streamed(client, extra_body={"tools": tools})):
        choice = ask(model.openai, tools=tools).choices[0]
        assert (choice.message.reasoning, choice.message.content) == ("Cold?", "Looking.")
        arguments = [each.function.arguments for each in choice.message.tool_calls]
        assert (choice.finish_reason, arguments) == ("tool_calls", ['{"port": "Oban"}'] * 2)
    assert (
        len(
            model.chat(model.script, tools=tools, parallel_tool_calls=False)["message"][
                "tool_calls"
            ]
        )
        == 1
    )
    assert CALL in model.chat(model.script, tools=tools, tool_choice="none")["message"]["content"]


def test_a_custom_tool(model):
    model.script = CALL.replace("port", "input")
    fields = {"tools": [{"type": "custom", "custom": {"name": "tide", "description": "Tides"}}]}
    message = chat(model.openai, **fields).choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "tide", "input": "Oban"}
    chunks = model.openai.chat.completions.create(
        model="tiny", messages=MESSAGES, stream=True, **fields
    )
    (call,) = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (call.index, call.custom["input"]) == (0, "Oban")
    chat(model.openai, [*MESSAGES, message, *MESSAGES], max_tokens=1, **fields)
    assert "Tides" in model.prompts[-1].text and model.script in model.prompts[-1].text


def test_the_fields_of_llama_server(client):
    extra = {"n_predict": 3, "n_probs": 2, "grammar": 'root ::= "a"+', "typical_p": 1.0}
    choice = chat(client, extra_body=extra | {"ignore_eos": True}, temperature=0).choices[0]
    assert set(choice.message.content) == {"a"} and len(choice.logprobs.content) <= 3
    assert len(choice.logprobs.content[0].top_logprobs) == 2
    texts = [
        chat(client, **SEEDED, extra_body=each).choices[0].message.content
        for each in ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}, {})
    ]
    assert texts[0] == texts[1] != texts[2]
    text = chat(client, extra_body={"json_schema": PLACE}).choices[0].message.content
    jsonschema.validate(json.loads(text), PLACE)
    for name, value in {"typical_p": 0.5, "mirostat": 2, "dry_multiplier": 0.8}.items():
        with pytest.raises(openai.BadRequestError, match=name):
            chat(client, extra_body={name: value})


def test_a_top_p_of_zero_keeps_the_likeliest_token(client):
    texts = [
        chat(client, max_tokens=9, **each).choices[0].message.content
        for each in ({"top_p": 0}, {"temperature": 0})
    ]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    "field",
    [
        {"type": "object", "propertyNames": {"type": "string"}},
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"type": "string", "format": "path"},
        {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
    ],
)
def test_only_a_strict_format_is_refused_for_what_no_grammar_can_check(client, field):
    schema = {
        "name": "a",
        "schema": {"type": "object", "properties": {"pattern": field}, "required": ["pattern"]},
    }
    format = {"type": "json_schema", "json_schema": schema}
    assert (
        chat(client, response_format=format, max_tokens=14)
        .choices[0]
        .message.content.startswith('{"pattern": ')
    )
    schema["strict"] = True
    with pytest.raises(openai.BadRequestError):
        chat(client, response_format=format)


def test_the_home_page_and_the_log(client, server):
    assert client.get(server.url, cast_to=object)["models"] == ["tiny", "other/name"]
    usage = chat(client, max_tokens=11, extra_body={"ignore_eos": True, "cache_salt": "log"}).usage
    line = f"/v1/chat/completions 200: prompt {usage.prompt_tokens} tokens (0 cached), output 11 "
    server.wait_until_idle()
    assert line in server.log.read_text() and "heron" not in server.log.read_text()


def test_models_tokens_and_metrics(client, server, llm):
    assert [each.id for each in client.models.list()] == ["tiny", "other/name"]
    assert client.models.retrieve("tiny").max_model_len == 1024
    with pytest.raises(openai.NotFoundError, match="not found here"):
        client.completions.create(model="gpt-4", prompt="a")

    def post(path, **body):
        return client.post(server.url + path, body=body, cast_to=object)

    tokens = post("/tokenize", prompt="the é", add_special_tokens=False)["tokens"]
    assert post("/detokenize", tokens=tokens) == {"prompt": "the é"}
    assert (
        post("/tokenize", messages=MESSAGES)["tokens"]
        == engine_of(llm).chat_inputs.prompt(Conversation(MESSAGES)).tokens
    )
    before = server.metrics()
    made = chat(client, max_tokens=7).usage.completion_tokens
    after = server.metrics()
    assert after["generation_tokens_total"] - before["generation_tokens_total"] == made
    assert (
        after["time_to_first_token_seconds_count"] - before["time_to_first_token_seconds_count"]
        == 1
    )
