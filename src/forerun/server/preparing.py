"""Turns a body into the engine's requests, for the server and for a batch job's OpenAI rows."""

import json
from collections.abc import Sequence
from typing import Any

from forerun.chat.conversation import Conversation, Json
from forerun.engine import Engine, Prompt, Request
from forerun.errors import ParameterError
from forerun.graph.lora import Adapter
from forerun.sampling.params import SamplingParams
from forerun.server import bodies
from forerun.server.bodies import Generation
from forerun.server.chat.request import ChatRequest
from forerun.server.completions.request import CompletionRequest
from forerun.server.messages.request import MessagesRequest
from forerun.server.responses.request import ResponsesRequest

LEAST_TOP_P = 1e-9  # It keeps only the likeliest token, as OpenAI's top_p of 0 does.
NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


def chat_request(
    engine: Engine,
    body: ChatRequest | ResponsesRequest | MessagesRequest,
    conversation: Conversation,
    adapter: Adapter | None = None,
    defaults: Json | None = None,
    wants_message: bool = False,
) -> Request:
    """Returns the request for a body's conversation. `defaults` are fields of SamplingParams."""
    answer = conversation.answer
    params = _params(engine, body, conversation.sampling, defaults or {})
    enforced = [each for each in answer.functions if each.is_strict or answer.must_call]
    _limit_schemas([vars(each) for each in (answer.structure, params.structured_outputs) if each])
    _limit_schemas([each.parameters for each in enforced])
    request = engine.chat_inputs.request(
        conversation,
        engine.inputs.check(params),
        object(),
        adapter=adapter,
        salt=body.cache_salt,
        is_streamed=bool(body.stream),
        wants_message=wants_message,
    )
    _limit_repeated_scores(params, [request.prompt])
    return request


def completion_requests(
    engine: Engine,
    body: CompletionRequest,
    adapter: Adapter | None = None,
    defaults: Json | None = None,
) -> list[Request]:
    inputs, salt = engine.inputs, body.cache_salt
    params = _params(engine, body, body.sampling(), defaults or {}, max_tokens=16)
    _limit_schemas([vars(params.structured_outputs)] if params.structured_outputs else [])
    checked = inputs.check(params)
    prompts = [
        inputs.text_prompt(given, body.add_special_tokens, salt)
        if isinstance(given, str)
        else inputs.prompt({"prompt_token_ids": given, "cache_salt": salt})
        for given in body.prompts
    ]
    _limit_repeated_scores(checked.params, prompts)
    caller, is_streamed = object(), bool(body.stream)
    adapted = (each._replace(adapter=adapter) for each in prompts)
    return [inputs.request(each, checked, caller, is_streamed=is_streamed) for each in adapted]


def _limit_schemas(schemas: list[Any]) -> None:
    sizes = [len(json.dumps(each)) for each in schemas]
    if max(sizes, default=0) > bodies.MOST_SCHEMA_BYTES:
        raise ParameterError(f"the schema or grammar is over {bodies.MOST_SCHEMA_BYTES >> 10} KiB")
    if sum(sizes) > bodies.MOST_TOOL_BYTES:
        raise ParameterError(
            f"the tools' schemas are over {bodies.MOST_TOOL_BYTES >> 10} KiB in all"
        )


def _limit_repeated_scores(params: SamplingParams, prompts: Sequence[Prompt]) -> None:
    """Refuses a request whose choices would repeat too many of the prompt's logprobs. Otherwise a
    small request could ask for a huge answer.
    """
    if params.prompt_logprobs is not None:
        scores = sum(len(each.tokens) for each in prompts) * (params.prompt_logprobs + 1)
        if (params.n - 1) * scores > bodies.MOST_REPEATED_SCORES:
            raise ParameterError(
                f"n choices would repeat over {bodies.MOST_REPEATED_SCORES} logprobs of the "
                "prompt; ask for those in a request whose n is 1",
                "n",
            )


def _params(
    engine: Engine, body: Generation, own: Json, defaults: Json, max_tokens: int | None = None
) -> SamplingParams:
    """Returns the route's `own` fields, over the body's, over `defaults`, over the model's."""
    given = {name: getattr(body, name) for name in bodies.Sampling.model_fields}
    given = {k: v for k, v in given.items() if v is not None and (k, v) != ("stop", "")}
    own = {name: value for name, value in own.items() if value is not None}
    fields = engine.inputs.with_defaults(defaults | given | own)
    fields.setdefault("max_tokens", max_tokens)
    if fields.get("top_p") == 0:
        fields["top_p"] = LEAST_TOP_P
    if fields["max_tokens"] == -1:  # That is no limit, to llama-server and Ollama.
        fields["max_tokens"] = None
    if body.repeat_last_n == 0:
        fields |= NO_PENALTIES
    has_penalty = any(fields.get(name, off) != off for name, off in NO_PENALTIES.items())
    if has_penalty and 0 < (body.repeat_last_n or 0) < engine.max_model_len:
        raise ParameterError(
            "repeat_last_n is not supported beside a penalty, be it the request's or the model's "
            "default, unless it is -1 for all tokens or 0 for none",
            "repeat_last_n",
        )
    engine.inputs.check_lengths(fields)
    return SamplingParams(**fields)
