"""Turns a request's body into the engine's requests. It may take long, so it runs on a thread."""

import json
from collections.abc import Sequence
from typing import Any

from forerun.engine import Engine, Prompt, Request
from forerun.errors import ParameterError
from forerun.graph.lora import Adapter
from forerun.sampling.params import SamplingParams
from forerun.sampling.structured import JSON_STYLE
from forerun.server import protocol
from forerun.server.errors import ApiError
from forerun.server.output_parser import TAGS
from forerun.server.protocol import ChatRequest, CompletionRequest, Function, Generation, Tool

# `chat_template_kwargs` may not replace these. With the first, a request could name a file.
RESERVED = ("chat_template", "tools", "messages", "add_generation_prompt", "continue_final_message")


def prompts_of(body: CompletionRequest) -> Sequence[Any]:
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    return [body.prompt] if is_one else body.prompt


def chat_text(engine: Engine, body: ChatRequest | protocol.TokenizeRequest) -> str:
    if reserved := [name for name in RESERVED if name in (body.chat_template_kwargs or {})]:
        raise ParameterError(
            f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs"
        )
    messages = [message.model_dump(exclude_unset=True) for message in body.messages or ()]
    template = engine.tokenizer.chat_template or ""
    for message in messages:
        if message["role"] == "developer" and "developer" not in template:
            message["role"] = "system"
        if not message.get("tool_calls", True):  # Templates only ask whether the key is there.
            del message["tool_calls"]
    tools = [
        {"type": "function"} | tool.model_dump(exclude_unset=True) for tool in body.tools or ()
    ]
    return engine.tokenizer.render_chat(
        messages,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tools=tools or None,
        **body.chat_template_kwargs or {},
    )


def completion_requests(
    engine: Engine, body: CompletionRequest, adapter: Adapter | None = None
) -> list[Request]:
    own: dict[str, Any] = {"logprobs": body.logprobs}
    if body.echo and body.logprobs is not None:
        own["prompt_logprobs"] = body.logprobs
    if body.echo and body.max_tokens == 0:  # Only the prompt is scored, and the token is dropped.
        own["max_tokens"] = 1
    inputs, salt = engine.inputs, body.cache_salt
    checked = inputs.check(_params(engine, body, own, max_tokens=16))
    prompts = [
        inputs.text_prompt(given, body.add_special_tokens, salt)
        if isinstance(given, str)
        else inputs.prompt({"prompt_token_ids": given, "cache_salt": salt})
        for given in prompts_of(body)
    ]
    _limit_repeated_scores(checked.params, prompts)
    caller, is_streamed = object(), bool(body.stream)
    return [
        inputs.request(each._replace(adapter=adapter), checked, caller, is_streamed=is_streamed)
        for each in prompts
    ]


def _limit_repeated_scores(params: SamplingParams, prompts: Sequence[Prompt]) -> None:
    """Refuses a request whose choices would repeat too many of the prompt's logprobs. Otherwise a
    small request could ask for a huge answer.
    """
    if params.prompt_logprobs is not None:
        scores = sum(len(each.tokens) for each in prompts) * (params.prompt_logprobs + 1)
        if (params.n - 1) * scores > protocol.MOST_REPEATED_SCORES:
            raise ParameterError(
                f"n choices would repeat over {protocol.MOST_REPEATED_SCORES} logprobs of the "
                "prompt; ask for those in a request whose n is 1",
                "n",
            )


def chat_request(engine: Engine, body: ChatRequest, adapter: Adapter | None = None) -> Request:
    if body.top_logprobs and not body.logprobs:
        raise ParameterError("top_logprobs needs logprobs to be true", "top_logprobs")
    own: dict[str, Any] = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
    if body.max_completion_tokens is not None:
        own["max_tokens"] = body.max_completion_tokens
    functions, is_required = callable_functions(body)
    if is_required:
        is_many = not isinstance(body.tool_choice, Tool) and body.parallel_tool_calls is not False
        own["structured_outputs"] = {"grammar": _call_grammar(functions, is_many)}
    added = engine.tokenizer.backend.get_added_tokens_decoder().values()
    if any(token.special and token.content in TAGS for token in added):
        own["skip_special_tokens"] = False
    params = _params(engine, body, own, max_tokens=None)
    prompt = engine.inputs.rendered_chat_prompt(chat_text(engine, body), body.cache_salt)
    _limit_repeated_scores(params, [prompt])
    prompt = prompt._replace(adapter=adapter)
    return engine.inputs.request(prompt, params, object(), is_streamed=bool(body.stream))


def callable_functions(body: ChatRequest) -> tuple[list[Function], bool]:
    """Returns the functions that the answer may call, and whether it must call one."""
    choice, chosen = body.tool_choice, body.tools or []
    if isinstance(choice, Tool):
        chosen, choice = [choice], "required"
    elif isinstance(choice, protocol.ToolSubset):
        chosen, choice = choice.allowed_tools.tools, choice.allowed_tools.mode
    names = {tool.function.name for tool in chosen if choice != "none"}
    functions = [tool.function for tool in body.tools or () if tool.function.name in names]
    if choice == "required" and not functions:
        raise ParameterError(
            "tool_choice asks for a tool that is not among the tools", "tool_choice"
        )
    return functions, choice == "required"


def _call_grammar(functions: Sequence[Function], is_many: bool) -> str:
    """Returns a Lark grammar. Each schema is a root of its own, so that its references hold."""
    rules = ['start: call ("\\n" call)*' if is_many else "start: call"]
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        schema = {"type": "object", **(function.parameters or {"additionalProperties": False})}
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ', ensure_ascii=False)
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        style = JSON_STYLE | dict.fromkeys(("lenient", "coerce_one_of"), not function.strict)
        rules.append(f"arguments_{index}: %json {json.dumps(schema | {'x-guidance': style})}")
    return "\n".join(rules)


def _params(
    engine: Engine, body: Generation, own: dict[str, Any], max_tokens: int | None
) -> SamplingParams:
    """Returns the route's `own` fields, over the body's, over the model's defaults."""
    if body.best_of not in (None, body.n or 1):
        raise ParameterError("best_of is not supported, unless it equals n", "best_of")
    given = {name: getattr(body, name) for name in protocol.Sampling.model_fields}
    given = {
        name: value
        for name, value in given.items()
        if value is not None and (name, value) != ("stop", "")
    }
    if (format := body.response_format) and format.type != "text":
        if "structured_outputs" in given:
            raise ParameterError(
                "response_format and structured_outputs cannot both be set", "response_format"
            )
        schema: Any = {"type": "object"}
        if format.type == "json_schema":
            schema = format.json_schema and format.json_schema.schema_
        if schema is None:
            raise ParameterError(
                "response_format needs a json_schema that has a schema", "response_format"
            )
        given["structured_outputs"] = {"json": schema}
    if "structured_outputs" in given.keys() & own.keys():
        raise ParameterError(
            "tool_choice requires a call, so the answer can have no other format", "tool_choice"
        )
    fields: dict[str, Any] = {"max_tokens": max_tokens} | engine.inputs.model_defaults | given | own
    if len(json.dumps(fields.get("structured_outputs"))) > protocol.MOST_SCHEMA_BYTES:
        raise ApiError(f"the schema or grammar is over {protocol.MOST_SCHEMA_BYTES >> 10} KiB")
    engine.inputs.check_lengths(fields)
    return SamplingParams(**fields)
