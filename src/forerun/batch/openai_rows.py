"""Translates a row of OpenAI's Batch API, which holds an HTTP request, into a plain row."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import check_flag

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens, on that route alone
# These say how an answer is delivered or billed, and not what it is.
INCIDENTAL_KEYS = frozenset(
    {"stream", "stream_options", "store", "user", "metadata", "service_tier", "prompt_cache_key"}
)
# To ignore one of these would change the answer.
UNSUPPORTED_KEYS = (
    *("audio", "chat_template", "documents", "echo", "functions", "suffix", "web_search_options"),
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex", "logits_processors"),
    *("lora_request", "prompt_embeds", "truncate_prompt_tokens", "use_beam_search"),
)


def plain_row(row: Mapping[str, Any], body: object) -> dict[str, Any]:
    """Returns the fields that a request's body means, or raises if a job cannot honour it."""
    if not isinstance(body, dict):
        raise ValueError(f"body must be an object, got {body!r:.80}")
    fields = {key: each for key, each in body.items() if each is not None}
    url = row.get("url", CHAT_URL if "messages" in fields else COMPLETION_URL)
    if url not in (CHAT_URL, COMPLETION_URL):
        raise ValueError(f"url must be {CHAT_URL} or {COMPLETION_URL}, got {url!r:.80}")
    if str(row.get("method", "POST")).upper() != "POST":
        raise ValueError(f"method must be POST, got {row['method']!r:.80}")
    for key in UNSUPPORTED_KEYS:
        if fields.pop(key, None):
            raise ValueError(f"{key} is not supported in a batch job")
    if fields.pop("best_of", None) not in (None, fields.get("n", 1)):
        raise ValueError("best_of is not supported, unless it equals n")
    if fields.get("stop") == "":
        del fields["stop"]
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    _translate_format(fields)
    if url == CHAT_URL:
        _translate_chat(fields)
    else:
        _translate_completion(fields)
    return {key: each for key, each in fields.items() if key not in INCIDENTAL_KEYS}


def _translate_format(fields: dict[str, Any]) -> None:
    match fields.pop("response_format", None):
        case None | {"type": "text"}:
            return
        case {"type": "json_object"}:
            schema = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            pass
        case other:
            raise ValueError(
                "response_format must be text, json_object, or json_schema with a schema, "
                f"got {other!r:.80}"
            )
    if "structured_outputs" in fields:
        raise ValueError("response_format and structured_outputs cannot both be set")
    fields["structured_outputs"] = {"json": schema}


def _translate_chat(fields: dict[str, Any]) -> None:
    if "messages" not in fields:
        raise ValueError(f"a body for {CHAT_URL} needs messages")
    if fields.pop("tool_choice", "auto") not in ("auto", "none"):
        raise ValueError("tool_choice must be auto or none in a batch job")
    if not fields.get("tools"):
        fields.pop("tools", None)
    alternatives = fields.pop("top_logprobs", 0)
    if check_flag("logprobs", fields.pop("logprobs", False)):
        fields["logprobs"] = alternatives
    elif alternatives:
        raise ValueError("top_logprobs needs logprobs to be true")


def _translate_completion(fields: dict[str, Any]) -> None:
    if "prompt" not in fields or "messages" in fields:
        raise ValueError(f"a body for {COMPLETION_URL} needs a prompt, and no messages")
    prompt = fields.pop("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError(f"the body has {len(prompt)} prompts; give each a row of its own")
        prompt = prompt[0]
    fields["prompt_token_ids" if isinstance(prompt, list) else "prompt"] = prompt
