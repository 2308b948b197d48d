"""Each field of a request is read, known to be harmless, or refused by name."""

import json

import jsonschema
import openai
import pytest
from anthropic.types import message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from forerun.server.chat.request import ChatRequest
from forerun.server.completions.request import CompletionRequest
from forerun.server.messages.request import MessagesRequest
from forerun.server.pooling import EmbeddingRequest
from forerun.server.responses.request import ResponsesRequest

ASKED = [{"role": "user", "content": "the heron stood in the shallows"}]
ROUTES = {
    "/chat/completions": {"messages": ASKED},
    "/completions": {"prompt": "a"},
    "/responses": {"input": "a"},
    "/messages": {"messages": ASKED},
}
# llama-server's own page sends all of its defaults.
LLAMA_DEFAULTS = {
    "samplers": [
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
        "temperature",
    ],
    **{"repeat_penalty": 1.0, "repeat_last_n": 64, "dry_multiplier": 0, "dry_base": 1.75},
    **{"xtc_probability": 0, "xtc_threshold": 0.1, "typical_p": 1, "dynatemp_range": 0},
    **{"reasoning_format": "auto", "timings_per_token": True, "lora": [], "grammar": ""},
}


def text(client, **fields):
    body = {"messages": ASKED, "seed": 5, "max_tokens": 30, "ignore_eos": True} | fields
    answer = client.post("/chat/completions", body=body, cast_to=object)
    return answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("body", "theirs"),
    [
        (ChatRequest, chat_create_params.CompletionCreateParamsStreaming),
        (CompletionRequest, completion_create_params.CompletionCreateParamsStreaming),
        (ResponsesRequest, response_create_params.ResponseCreateParamsStreaming),
        (MessagesRequest, message_create_params.MessageCreateParamsStreaming),
        (EmbeddingRequest, embedding_create_params.EmbeddingCreateParams),
    ],
)
def test_every_field_of_the_official_clients_is_decided(body, theirs):
    assert not theirs.__annotations__.keys() - {
        *body.model_fields,
        *body.unsupported,
        *body.harmless,
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"lora": [{"id": 0, "scale": 1}]},
        {"samplers": ["temperature"]},
        {"repetition_detection": {"min_count": 2}},
        {"options": {"mirostat": 2}},
        {"mcp_servers": [{"name": "a"}]},
    ],
)
def test_what_would_change_the_answer_is_refused_on_every_route(client, fields):
    name = next(iter(fields.get("options", fields)))
    for route, body in ROUTES.items():
        with pytest.raises(openai.BadRequestError, match=f"{name} is not supported"):
            client.post(route, body=body | fields, cast_to=object)


def test_harmless_and_unknown_fields_change_nothing(client, server):
    assert text(client, **LLAMA_DEFAULTS, keep_alive="5m", temprature=0) == text(client)
    log = server.log.read_text()
    assert "'temprature'" in log and "keep_alive" not in log and "dry_base" not in log


def test_the_window_of_the_penalties(client):
    plain, penalized = text(client), text(client, repetition_penalty=1.5)
    assert plain != penalized
    assert text(client, repeat_penalty=1.5, presence_penalty=2, repeat_last_n=0) == plain
    assert text(client, options={"repeat_penalty": 1.5, "repeat_last_n": -1}) == penalized


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "num_predict"])
def test_a_limit_of_minus_one_is_none(client, name):
    body = {"prompt": [5] * 1000, name: -1, "ignore_eos": True}
    assert client.post("/completions", body=body, cast_to=object)["usage"]["total_tokens"] == 1024


def test_a_schema_holds_wherever_other_servers_take_it(client):
    schema = {"type": "object", "properties": {"age": {"enum": [7]}}, "required": ["age"]}
    schema["additionalProperties"] = False
    for fields in (
        {"response_format": {"type": "json_object", "schema": schema}},
        {"response_format": {"type": "json_schema", "schema": schema}},
        {"format": schema},
    ):
        jsonschema.validate(json.loads(text(client, **fields, ignore_eos=False)), schema)


def test_tokenize_as_llama_server_takes_it(client, server, llm):
    def tokens(**body):
        return client.post(f"{server.url}/tokenize", body=body, cast_to=object)["tokens"]

    encode = llm.get_tokenizer().encode
    assert tokens(content="the é") == encode("the é", add_special_tokens=False)
    assert tokens(content="the é", add_special=True) == encode("the é")
    pieces = [each["piece"] for each in tokens(content="the \u9dfa", with_pieces=True)]
    joined = b"".join(bytes(each) if isinstance(each, list) else each.encode() for each in pieces)
    assert joined.decode() == "the \u9dfa"
