"""Turns an input row into a request, and its result into an output record."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import cache
from typing import Any, NamedTuple

from forerun.batch.openai_rows import COMPLETION_TOKENS, plain_row
from forerun.engine import Engine, Prompt, Request
from forerun.errors import check_flag
from forerun.files import parse_json
from forerun.outputs import RequestOutput
from forerun.rows import PROMPT_COLUMNS, Cell, Row
from forerun.sampling.params import SamplingParams

Record = dict[str, Any]
SAMPLING_KEYS = frozenset(field.name for field in fields(SamplingParams)) - {"output_kind"}
FRACTIONS = frozenset(f.name for f in fields(SamplingParams) if isinstance(f.default, float))
TEXTS = ("stop", "bad_words")  # These are never read as numbers.
OPENAI_KEYS = {"max_completion_tokens": "max_tokens", "response_format": "structured_outputs"}
CHAT_SWITCHES = ("add_generation_prompt", "continue_final_message")
OTHER_KEYS = PROMPT_COLUMNS | {"id", "custom_id", "sampling_params", "category"}
OTHER_KEYS |= {"system", "tools", "chat_template_kwargs", "add_special_tokens", *CHAT_SWITCHES}
# A row's chat_template_kwargs may not replace these. With the first, it could name a file.
RESERVED_VARIABLES = ("chat_template", "tools", "messages", *CHAT_SWITCHES)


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
    logging.getLogger("forerun").warning("the rows' field %.40r is not used", key)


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
        row = plain_row(row, row["body"])
        if "messages" not in row:  # Its URL asks for a plain completion, whatever the flags say.
            sampling = {"max_tokens": COMPLETION_TOKENS, **settings.sampling}
            settings = settings._replace(sampling=sampling, is_chat=False, system=None)
    for theirs, ours in OPENAI_KEYS.items():
        if theirs in row:  # To ignore it would change the answer.
            raise ValueError(f"{theirs} is {ours} in a batch job")
    for key in row.keys() - SAMPLING_KEYS - OTHER_KEYS:
        ignore(key)
    params = _params(engine, row, entry.number, settings)
    return engine.inputs.request(_prompt(engine, row, settings), params)


def _params(engine: Engine, row: Record, number: int, settings: JobSettings) -> SamplingParams:
    """Returns the row's own values, over the flags, over the model's defaults."""
    nested = meaning("sampling_params", row.get("sampling_params", {}))
    if not isinstance(nested, dict) or nested.keys() - SAMPLING_KEYS:
        raise ValueError(f"sampling_params must hold fields of SamplingParams, got {nested!r:.80}")
    own = {key: setting(key, row[key]) for key in SAMPLING_KEYS.intersection(row)} | nested
    if own.get("seed", -1) in (None, -1):
        digest = hashlib.sha256(f"{settings.seed} {number}".encode()).digest()
        own["seed"] = int.from_bytes(digest[:8], "little")
    fields = {"max_tokens": None, **settings.sampling, **own}
    return SamplingParams(**engine.inputs.with_defaults(fields))


def _prompt(engine: Engine, row: Record, settings: JobSettings) -> Prompt:
    inputs, tokenizer = engine.inputs, engine.tokenizer
    messages, system = meaning("messages", row.get("messages")), row.get("system", settings.system)
    if messages is None and "prompt_token_ids" in row:
        ids = meaning("prompt_token_ids", row["prompt_token_ids"])
        return inputs.prompt({"prompt_token_ids": ids})
    text = row.get("prompt")
    if messages is None and not (settings.is_chat or system):
        if isinstance(text, str) and not _switch(row, "add_special_tokens", True):
            return inputs.text_prompt(text, add_special_tokens=False)
        return inputs.prompt(text)
    if messages is None:
        if not text:
            raise ValueError("the prompt is empty")
        messages = [{"role": "user", "content": text}]
    if isinstance(messages, list):
        messages = [_for_template(each, tokenizer.chat_template or "") for each in messages]
        first = messages[0] if messages else None
        if system and isinstance(first, dict) and first.get("role") != "system":
            messages = [{"role": "system", "content": system}, *messages]
    variables = meaning("chat_template_kwargs", row.get("chat_template_kwargs", {}))
    if not isinstance(variables, dict) or variables.keys() & RESERVED_VARIABLES:
        raise ValueError(
            f"chat_template_kwargs must be an object without {', '.join(RESERVED_VARIABLES)}"
        )
    return inputs.chat_prompt(
        messages,
        add_generation_prompt=_switch(row, "add_generation_prompt", True),
        continue_final_message=_switch(row, "continue_final_message", False),
        tools=meaning("tools", row.get("tools")),
        chat_template_kwargs={**(settings.template_variables or {}), **variables},
    )


def _switch(row: Record, key: str, default: bool) -> bool:
    return check_flag(key, setting(key, row.get(key, default)))


def _for_template(message: Any, template: str) -> Any:
    """Gives OpenAI's developer the role of the system, unless the template knows that role."""
    is_developer = isinstance(message, dict) and message.get("role") == "developer"
    return message | {"role": "system"} if is_developer and "developer" not in template else message


def record_of(result: RequestOutput) -> Record:
    """Returns a result's output record, which has nothing that timing or caches could change."""

    def scores(positions: Any) -> Any:
        return [each and {t: asdict(entry) for t, entry in each.items()} for each in positions]

    if failed := [each for each in result.outputs if each.finish_reason == "error"]:
        return {"error": failed[0].stop_reason}
    outputs = [
        {
            name: getattr(each, name)
            for name in ("text", "token_ids", "finish_reason", "stop_reason")
        }
        | ({} if each.logprobs is None else {"logprobs": scores(each.logprobs)})
        for each in result.outputs
    ]
    record = {"prompt_tokens": len(result.prompt_token_ids), "outputs": outputs}
    if result.prompt_logprobs:
        record["prompt_logprobs"] = scores(result.prompt_logprobs)
    return record
