"""Turns a body into the engine's requests, for the server and for a batch job's OpenAI rows."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from forerun.chat.conversation import Conversation, Json
from forerun.engine import Engine, Prompt, Request
from forerun.errors import ParameterError
from forerun.graph.lora import Adapter
from forerun.sampling.params import SamplingParams
from forerun.server import bodies
from forerun.server.bodies import Generation
from forerun.server.completions.request import CompletionRequest
from forerun.text.infill import File

LEAST_TOP_P = 1e-9  # It keeps only the likeliest token, as OpenAI's top_p of 0 does.


def chat_request(
    engine: Engine,
    body: Generation,
    conversation: Conversation,
    adapter: Adapter | None = None,
    defaults: Json | None = None,
    wants_message: bool = False,
) -> Request:
    """Returns the request for a body's conversation. `defaults` are fields of SamplingParams."""
    answer = conversation.answer
    params = sampling_params(engine, body, conversation.sampling, defaults or {})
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
    inputs, own = engine.inputs, body.sampling()
    if body.suffix:
        if not all(isinstance(each, str) for each in body.prompts):
            raise ParameterError("suffix needs a prompt of text", "suffix")
        own["stop_token_ids"] = [*(body.stop_token_ids or ()), *engine.infill.endings]
    params = sampling_params(engine, body, own, defaults or {}, max_tokens=16)

    def prompt(given: Any) -> Prompt:
        if body.suffix:
            return infill_prompt(engine, params, given, body.suffix)._replace(text=given)
        if isinstance(given, str):
            return inputs.text_prompt(given, body.add_special_tokens)
        return inputs.prompt({"prompt_token_ids": given})

    return raw_requests(engine, body, params, map(prompt, body.prompts), adapter, bool(body.stream))


def raw_requests(
    engine: Engine,
    body: Generation,
    params: SamplingParams,
    given: Iterable[Prompt],
    adapter: Adapter | None,
    is_streamed: bool,
) -> list[Request]:
    """Returns the requests for prompts that no chat template has written."""
    _limit_schemas([vars(params.structured_outputs)] if params.structured_outputs else [])
    checked, caller = engine.inputs.check(params), object()
    prompts = [each._replace(adapter=adapter, salt=body.cache_salt) for each in given]
    _limit_repeated_scores(checked.params, prompts)
    return [engine.inputs.request(p, checked, caller, is_streamed=is_streamed) for p in prompts]


def infill_prompt(
    engine: Engine,
    params: SamplingParams,
    prefix: str,
    suffix: str,
    begun: str = "",
    files: Sequence[File] = (),
) -> Prompt:
    """Returns as much of the text round a gap as leaves room to fill it."""
    context = engine.max_model_len
    room = context - min(params.max_tokens or context // 8, context // 4)
    return Prompt(None, engine.infill.tokens(prefix, suffix, room, begun, files))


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


def sampling_params(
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
    engine.inputs.check_lengths(fields)
    return SamplingParams(**fields)
