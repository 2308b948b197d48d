"""Turns a request's body into the engine's requests. It may take long, so it runs on a thread."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from forerun.chat.answering import AnswerPlan
from forerun.chat.prompting import Rendered, final_text
from forerun.engine import Engine, Prompt, Request
from forerun.errors import ParameterError
from forerun.graph.lora import Adapter
from forerun.sampling.params import SamplingParams
from forerun.server import bodies
from forerun.server.bodies import Generation
from forerun.server.chat.request import ChatRequest
from forerun.server.completions.request import CompletionRequest
from forerun.server.conversation import Conversation, Json
from forerun.server.errors import ApiError
from forerun.server.gate import MOST_BODY_BYTES
from forerun.server.messages.request import MessagesRequest
from forerun.server.responses.request import ResponsesRequest
from forerun.server.shortening import shortened_prompt
from forerun.server.turn import Turn
from forerun.tasks import Task
from forerun.text.shield import unmarked

LEAST_TOP_P = 1e-9  # It keeps only the likeliest token, as OpenAI's top_p of 0 does.
NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


def rendered(engine: Engine, conversation: Conversation) -> Rendered:
    engine.inputs.require(Task.GENERATE)
    return engine.inputs.chat.render(
        conversation.messages,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        tools=conversation.tools or None,
        **conversation.demands.template_variables() | conversation.variables,
    )


def chat_tokens(engine: Engine, conversation: Conversation) -> list[int]:
    """Returns a conversation's ids, however many they are."""
    prompt = rendered(engine, conversation)
    if len(unmarked(prompt.text)) > 2 * MOST_BODY_BYTES:  # It passed the gate as an image's data.
        raise ApiError(f"the messages have over {MOST_BODY_BYTES >> 19} MiB of text", 413)
    return engine.inputs.rendered_tokens(prompt)


def chat_request(
    engine: Engine,
    body: ChatRequest | ResponsesRequest | MessagesRequest,
    adapter: Adapter | None = None,
) -> tuple[Request, Callable[[], Turn]]:
    """Returns the request, and a maker of a turn for each of its samples."""
    conversation = body.conversation()
    inputs, demands = engine.inputs, conversation.demands
    params = _params(engine, body, conversation.sampling, max_tokens=None)
    if params.structured_outputs and demands.structure:
        raise ParameterError(
            "response_format and structured_outputs cannot both be set", "response_format"
        )
    demands = replace(demands, structure=demands.structure or params.structured_outputs)
    enforced = [each for each in demands.functions if each.is_strict or demands.must_call]
    _limit_schemas([vars(demands.structure)] if demands.structure else [])
    _limit_schemas([each.parameters for each in enforced])
    prompt = _chat_prompt(engine, conversation, body.cache_salt, params.max_tokens)
    prompt = prompt._replace(adapter=adapter)
    _limit_repeated_scores(params, [prompt])
    style = inputs.chat.style(has_tools=bool(conversation.tools))
    begun = final_text(conversation.messages) if conversation.continue_final_message else ""
    plan = AnswerPlan(engine.tokenizer, style, demands, prompt.text or "", begun)
    request = inputs.request(
        prompt, params, object(), rules=plan.rules(), is_streamed=bool(body.stream)
    )
    return request, lambda: Turn(
        plan.parser(request.may_reason), demands.may_call_many, body.shows_reasoning
    )


def _chat_prompt(
    engine: Engine, conversation: Conversation, salt: str | None, max_tokens: int | None
) -> Prompt:
    """Returns a conversation's prompt. One that may be shortened leaves room for the answer: its
    limit, up to half of the context, or else an eighth of the context.
    """

    def prompt_of(messages: list[Json]) -> Prompt:
        chosen = replace(conversation, messages=messages)
        return engine.inputs.rendered_prompt(rendered(engine, chosen), salt)

    if not conversation.may_shorten:
        return prompt_of(conversation.messages)
    context = engine.max_model_len
    room = min(max_tokens or context // 8, context // 2)
    return shortened_prompt(conversation.messages, prompt_of, context - room)


def completion_requests(
    engine: Engine, body: CompletionRequest, adapter: Adapter | None = None
) -> list[Request]:
    inputs, salt = engine.inputs, body.cache_salt
    params = _params(engine, body, body.sampling(), max_tokens=16)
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
    return [
        inputs.request(each._replace(adapter=adapter), checked, caller, is_streamed=is_streamed)
        for each in prompts
    ]


def _limit_schemas(schemas: list[Any]) -> None:
    sizes = [len(json.dumps(each)) for each in schemas]
    if max(sizes, default=0) > bodies.MOST_SCHEMA_BYTES:
        raise ApiError(f"the schema or grammar is over {bodies.MOST_SCHEMA_BYTES >> 10} KiB")
    if sum(sizes) > bodies.MOST_TOOL_BYTES:
        raise ApiError(f"the tools' schemas are over {bodies.MOST_TOOL_BYTES >> 10} KiB in all")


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
    engine: Engine, body: Generation, own: dict[str, Any], max_tokens: int | None
) -> SamplingParams:
    """Returns the route's `own` fields, over the body's, over the model's defaults."""
    given = {name: getattr(body, name) for name in bodies.Sampling.model_fields}
    given = {
        name: value
        for name, value in given.items()
        if value is not None and (name, value) != ("stop", "")
    }
    fields: dict[str, Any] = {"max_tokens": max_tokens} | engine.inputs.with_defaults(given | own)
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
