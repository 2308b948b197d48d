"""From a request's body to the engine's requests. It may take long, so it runs on a thread."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from forerun.engine.request import Prompt, Request
from forerun.llm import LLM
from forerun.sampling.params import SamplingParams
from forerun.sampling.structured import JSON_STYLE
from forerun.server import protocol
from forerun.server.errors import Refusal
from forerun.server.protocol import ChatRequest, CompletionRequest, Function, Generation, Tool
from forerun.server.splitter import TAGS

# What `chat_template_kwargs` may not replace. With the first, a request could name a file.
RESERVED = ("chat_template", "tools", "messages", "add_generation_prompt", "continue_final_message")


def prompts_of(body: CompletionRequest) -> Sequence[Any]:
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    return [body.prompt] if is_one else body.prompt


def _prompt(llm: LLM, text: str, encode: Callable[[str], list[int]], salt: str | None) -> Prompt:
    """Encodes a text. Megabytes take seconds, so one whose beginning is too long ends there."""
    _, intake, tokenizer = llm._parts
    size = 8 * intake.max_model_len
    while 2 * size < len(text):
        if (count := len(tokenizer.encode(text[:size], False))) > 2 * intake.max_model_len:
            raise ValueError(
                f"the prompt has over {count} tokens, which leaves no room for output within "
                f"max_model_len ({intake.max_model_len})"
            )
        size *= 2
    return Prompt(text, encode(text) if text else [], salt)


def chat_text(llm: LLM, body: ChatRequest | protocol.TokenizeRequest) -> str:
    if reserved := [name for name in RESERVED if name in (body.chat_template_kwargs or {})]:
        raise ValueError(f"chat_template_kwargs cannot set {reserved[0]}")
    messages = [message.model_dump(exclude_unset=True) for message in body.messages or ()]
    template = llm.get_tokenizer().chat_template or ""
    for message in messages:
        if message["role"] == "developer" and "developer" not in template:
            message["role"] = "system"
        if not message.get("tool_calls", True):  # Templates only ask whether the key is there.
            del message["tool_calls"]
    tools = [
        {"type": "function"} | tool.model_dump(exclude_unset=True) for tool in body.tools or ()
    ]
    return llm.get_tokenizer().render_chat(
        messages,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tools=tools or None,
        **body.chat_template_kwargs or {},
    )


def completion_requests(llm: LLM, body: CompletionRequest) -> list[Request]:
    intake = llm._parts.intake
    own: dict[str, Any] = {"logprobs": body.logprobs}
    if body.echo and body.logprobs is not None:
        own["prompt_logprobs"] = body.logprobs
    if body.echo and body.max_tokens == 0:  # Only the prompt is scored, and the token is dropped.
        own["max_tokens"] = 1
    params, requests = _params(llm, body, own, max_tokens=16), []
    encode = partial(llm.get_tokenizer().encode, add_special_tokens=body.add_special_tokens)
    for given in prompts_of(body):
        if isinstance(given, str):
            prompt = _prompt(llm, given, encode, body.cache_salt)
        else:
            prompt = intake.prompt({"prompt_token_ids": given, "cache_salt": body.cache_salt})
        requests.append(intake.request(prompt, params))
    return requests


def chat_request(llm: LLM, body: ChatRequest) -> Request:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    own: dict[str, Any] = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
    if body.max_completion_tokens is not None:
        own["max_tokens"] = body.max_completion_tokens
    functions, is_required = callable_functions(body)
    if is_required:
        is_many = not isinstance(body.tool_choice, Tool) and body.parallel_tool_calls is not False
        own["structured_outputs"] = {"grammar": _call_grammar(functions, is_many)}
    added = llm.get_tokenizer().backend.get_added_tokens_decoder().values()
    if any(token.special and token.content in TAGS for token in added):
        own["skip_special_tokens"] = False
    params = _params(llm, body, own, max_tokens=None)
    prompt = _prompt(llm, chat_text(llm, body), llm.get_tokenizer().encode_chat, body.cache_salt)
    return llm._parts.intake.request(prompt, params)


def callable_functions(body: ChatRequest) -> tuple[list[Function], bool]:
    """Those that the answer may call, and whether it must call one."""
    choice, chosen = body.tool_choice, body.tools or []
    if isinstance(choice, Tool):
        chosen, choice = [choice], "required"
    elif isinstance(choice, protocol.ToolSubset):
        chosen, choice = choice.allowed_tools.tools, choice.allowed_tools.mode
    names = {tool.function.name for tool in chosen if choice != "none"}
    functions = [tool.function for tool in body.tools or () if tool.function.name in names]
    if choice == "required" and not functions:
        raise ValueError("tool_choice asks for a tool that is not among the tools")
    return functions, choice == "required"


def _call_grammar(functions: Sequence[Function], is_many: bool) -> str:
    """In Lark. Each schema is a root of its own, so that its references hold."""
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
    llm: LLM, body: Generation, own: dict[str, Any], max_tokens: int | None
) -> SamplingParams:
    """The route's `own` fields, over the body's, over the model's defaults."""
    if body.best_of not in (None, body.n or 1):
        raise ValueError("best_of is not supported, unless it equals n")
    given = {name: getattr(body, name) for name in protocol.Sampling.model_fields}
    given = {
        name: value
        for name, value in given.items()
        if value is not None and (name, value) != ("stop", "")
    }
    if (format := body.response_format) and format.type != "text":
        if "structured_outputs" in given:
            raise ValueError("response_format and structured_outputs cannot both be set")
        schema: Any = {"type": "object"}
        if format.type == "json_schema":
            schema = format.json_schema and format.json_schema.schema_
        if schema is None:
            raise ValueError("response_format needs a json_schema that has a schema")
        given["structured_outputs"] = {"json": schema}
    if "structured_outputs" in given.keys() & own.keys():
        raise ValueError("tool_choice requires a call, so the answer can have no other format")
    fields: dict[str, Any] = (
        {"max_tokens": max_tokens} | llm._parts.intake.model_defaults | given | own
    )
    if len(json.dumps(fields.get("structured_outputs"))) > protocol.MOST_SCHEMA_BYTES:
        raise Refusal(f"the schema or grammar is over {protocol.MOST_SCHEMA_BYTES >> 10} KiB")
    return SamplingParams(**fields)
