"""Turns an input row into a request, and its result into an output record."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import cache
from typing import Any, NamedTuple

from pydantic import ValidationError

from forerun.chat.conversation import RESERVED, Conversation
from forerun.engine import Engine, Request
from forerun.errors import check_flag, logger
from forerun.files import parse_json
from forerun.outputs import RequestOutput
from forerun.prompt_files import PROMPT_COLUMNS, Cell, Row
from forerun.sampling.params import SamplingParams
from forerun.server import preparing
from forerun.server.bodies import worst_fault
from forerun.server.chat.request import ChatRequest
from forerun.server.completions.request import CompletionRequest

Record = dict[str, Any]
SAMPLING_KEYS = frozenset(field.name for field in fields(SamplingParams)) - {"output_kind"}
FRACTIONS = frozenset(f.name for f in fields(SamplingParams) if isinstance(f.default, float))
TEXTS = ("stop", "bad_words")  # These are never read as numbers.
OPENAI_KEYS = {"max_completion_tokens": "max_tokens", "response_format": "structured_outputs"}
CHAT_SWITCHES = ("add_generation_prompt", "continue_final_message")
OTHER_KEYS = PROMPT_COLUMNS | {"id", "custom_id", "sampling_params", "category"}
OTHER_KEYS |= {"system", "tools", "chat_template_kwargs", "add_special_tokens", *CHAT_SWITCHES}
OTHER_KEYS |= {"reasoning_effort"}
CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"


class JobSettings(NamedTuple):
    """Holds what the job's flags say. A row's own values override these."""

    sampling: Mapping[str, Any]
    seed: int
    is_chat: bool
    system: str | None
    template_variables: Mapping[str, Any] | None


class Entry(NamedTuple):
    """An Entry is an input row with its number in the file."""

    number: int  # from 0
    row: Row

    @property
    def id(self) -> int | str | None:
        """Returns the name that the row gives itself, which its result repeats."""
        given = self.row.value if isinstance(self.row.value, dict) else {}
        name = given.get("id", given.get("custom_id"))
        is_plain = type(name) is int or isinstance(name, str)
        return name if is_plain or name is None else json.dumps(name)


@cache
def ignore(key: str) -> None:
    logger.warning("the rows' field %.40r is not used", key)


def meaning(key: str, value: Any) -> Any:
    """Returns the value that a cell means, as spreadsheets write numbers and truth values."""
    if not isinstance(value, Cell):
        return value
    if value[0] in "[{":
        try:
            return parse_json(value, key)
        except ValueError:
            if key not in TEXTS:
                raise
    if key in TEXTS:
        return str(value)
    if key not in FRACTIONS and re.fullmatch(r"[-+]?[1-9]\d{0,2}[,.]\d{3}", value):
        raise ValueError(f"{key} is {value}, which may be thousands or a fraction")
    if re.fullmatch(r"[-+]?\d+([.,]0+)?", value):
        return int(re.split("[.,]", value)[0])
    try:
        return float(value.replace(",", "."))
    except ValueError:
        return {"true": True, "yes": True, "false": False, "no": False}.get(value.lower(), value)


def setting(key: str, value: Any) -> Any:
    """Returns a row's setting in its proper type. Tables that are saved as JSON have 4.0 for 4
    where a column has gaps, or every value in quotes.
    """
    if isinstance(value, float) and value.is_integer():
        return int(value)
    is_quoted = isinstance(value, str) and value and key not in TEXTS
    return meaning(key, Cell(value) if is_quoted else value)


def request_of(engine: Engine, entry: Entry, settings: JobSettings) -> Request:
    """Returns the request that a row makes, or raises a ValueError for a bad row."""
    if entry.row.fault:
        raise ValueError(entry.row.fault)
    value = entry.row.value
    row = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(row, dict) or not (PROMPT_COLUMNS.intersection(row) or "body" in row):
        raise ValueError('a row must be a string, or have a "prompt", "messages" or a "body"')
    row = {key: each for key, each in row.items() if each is not None}
    if "body" in row and not PROMPT_COLUMNS.intersection(row):
        for key in row.keys() - {"id", "custom_id", "method", "url", "body"}:
            ignore(key)
        return _openai_request(engine, row, _defaults(entry, settings), settings)
    for theirs, ours in OPENAI_KEYS.items():
        if theirs in row:  # To ignore it would change the answer.
            raise ValueError(f"{theirs} is {ours} in a batch job")
    for key in row.keys() - SAMPLING_KEYS - OTHER_KEYS:
        ignore(key)
    inputs = engine.inputs
    checked = inputs.check(_params(engine, row, _defaults(entry, settings)))
    if conversation := _conversation(row, settings):
        return engine.chat_inputs.request(conversation, checked)
    if "prompt_token_ids" in row:
        ids = meaning("prompt_token_ids", row["prompt_token_ids"])
        prompt = inputs.prompt({"prompt_token_ids": ids})
    elif isinstance(text := row.get("prompt"), str):
        prompt = inputs.text_prompt(text, _switch(row, "add_special_tokens", True))
    else:
        prompt = inputs.prompt(text)
    return inputs.request(prompt, checked)


def _defaults(entry: Entry, settings: JobSettings) -> Record:
    """Returns the flags' fields of SamplingParams, with a seed of the row's own."""
    digest = hashlib.sha256(f"{settings.seed} {entry.number}".encode()).digest()
    return {**settings.sampling, "seed": int.from_bytes(digest[:8], "little")}


def _params(engine: Engine, row: Record, defaults: Record) -> SamplingParams:
    """Returns the row's own values, over `defaults`, over the model's."""
    nested = meaning("sampling_params", row.get("sampling_params", {}))
    if not isinstance(nested, dict) or nested.keys() - SAMPLING_KEYS:
        raise ValueError(f"sampling_params must hold fields of SamplingParams, got {nested!r:.80}")
    own = {key: setting(key, row[key]) for key in SAMPLING_KEYS.intersection(row)} | nested
    if own.get("seed") in (None, -1):
        own["seed"] = defaults["seed"]
    return SamplingParams(**engine.inputs.with_defaults({"max_tokens": None} | defaults | own))


def _conversation(row: Record, settings: JobSettings) -> Conversation | None:
    """Returns a row's conversation, or None if the row is a plain prompt."""
    messages, system = meaning("messages", row.get("messages")), row.get("system", settings.system)
    if messages is None:
        if "prompt_token_ids" in row or not (settings.is_chat or system):
            return None
        if not row.get("prompt"):
            raise ValueError("the prompt is empty")
        messages = [{"role": "user", "content": row["prompt"]}]
    variables = meaning("chat_template_kwargs", row.get("chat_template_kwargs", {}))
    if not isinstance(variables, dict) or variables.keys() & RESERVED:
        raise ValueError(f"chat_template_kwargs must be an object without {', '.join(RESERVED)}")
    return Conversation.of(
        _with_system(messages, system),
        tools=meaning("tools", row.get("tools")),
        reasoning_effort=row.get("reasoning_effort") or None,
        chat_template_kwargs={**(settings.template_variables or {}), **variables},
        add_generation_prompt=_switch(row, "add_generation_prompt", True),
        continue_final_message=_switch(row, "continue_final_message", False),
    )


def _with_system(messages: Any, system: object) -> Any:
    match messages:
        case [{"role": role}, *_] if system and role not in ("system", "developer"):
            return [{"role": "system", "content": system}, *messages]
    return messages


def _switch(row: Record, key: str, default: bool) -> bool:
    return check_flag(key, setting(key, row.get(key, default)))


def _openai_request(
    engine: Engine, row: Record, defaults: Record, settings: JobSettings
) -> Request:
    """Reads a row of OpenAI's Batch API as the server reads a request."""
    if not isinstance(given := row["body"], dict):
        raise ValueError(f"body must be an object, got {given!r:.80}")
    given = {key: each for key, each in given.items() if each is not None and key != "stream"}
    url = row.get("url", CHAT_URL if "messages" in given else COMPLETION_URL)
    if url not in (CHAT_URL, COMPLETION_URL):
        raise ValueError(f"url must be {CHAT_URL} or {COMPLETION_URL}, got {url!r:.80}")
    if str(row.get("method", "POST")).upper() != "POST":
        raise ValueError(f"method must be POST, got {row['method']!r:.80}")
    try:
        body = (ChatRequest if url == CHAT_URL else CompletionRequest).model_validate(given)
    except ValidationError as error:
        raise worst_fault(error.errors()) from None
    if body.echo:
        raise ValueError("echo is not supported in a batch job")
    body.seed = None if body.seed == -1 else body.seed
    if isinstance(body, CompletionRequest):
        if len(body.prompts) > 1:
            raise ValueError(f"the body has {len(body.prompts)} prompts; give each its own row")
        return preparing.completion_requests(engine, body, None, defaults)[0]
    conversation = body.conversation().over(settings.template_variables)
    if conversation.answer.structure:
        defaults.pop("structured_outputs", None)
    conversation.messages = _with_system(conversation.messages, settings.system)
    return preparing.chat_request(engine, body, conversation, None, defaults, wants_message=True)


def record_of(result: RequestOutput) -> Record:
    """Returns a result's output record, which has nothing that timing or caches could change."""

    def scores(positions: Any) -> Any:
        return [each and {t: asdict(entry) for t, entry in each.items()} for each in positions]

    if failed := [each for each in result.outputs if each.finish_reason == "error"]:
        return {"error": failed[0].stop_reason}
    names = "text", "token_ids", "finish_reason", "stop_reason"
    outputs = [
        {name: getattr(each, name) for name in names}
        | ({} if each.message is None else {"message": each.message})
        | ({} if each.logprobs is None else {"logprobs": scores(each.logprobs)})
        for each in result.outputs
    ]
    record = {"prompt_tokens": len(result.prompt_token_ids), "outputs": outputs}
    if result.prompt_logprobs:
        record["prompt_logprobs"] = scores(result.prompt_logprobs)
    return record
