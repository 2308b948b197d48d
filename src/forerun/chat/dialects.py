"""Rewrites the other forms in which clients send an assistant's turn into the usual one."""

from collections.abc import Mapping, Sequence
from typing import Any

from forerun.chat.abilities import REASONING_KEYS

CUSTOM_KEY = "input"  # The text of a custom tool's call is this argument of a function.
REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")


def in_usual_form(messages: Any) -> Any:
    """Returns the messages with reasoning apart from content, and every call among `tool_calls`.
    What is malformed stays as it is, for `plain_messages` to refuse.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        return messages
    return [
        _with_usual_calls(_with_reasoning_apart(dict(each)))
        if isinstance(each, Mapping) and each.get("role") == "assistant"
        else each
        for each in messages
    ]


def _with_reasoning_apart(turn: dict[str, Any]) -> dict[str, Any]:
    """LiteLLM, LangChain and Mistral's clients send reasoning as parts."""
    parts = turn.pop("thinking_blocks", None)
    if isinstance(content := turn.get("content"), list) and any(map(_is_reasoning, content)):
        parts = list(filter(_is_reasoning, content))
        turn["content"] = [each for each in content if not _is_reasoning(each)]
    if parts and not any(isinstance(turn.get(key), str) and turn[key] for key in REASONING_KEYS):
        turn["reasoning"] = _reasoning_in(parts)
    return turn


def _is_reasoning(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in REASONING_PARTS


def _reasoning_in(part: object) -> str:
    """Returns the text of a part or of a list of them. A redacted part has none."""
    match part:
        case str():
            return part
        case list():
            return "\n".join(filter(None, map(_reasoning_in, part)))
        case {"thinking": own} | {"reasoning": own} | {"text": own} | {"summary": own}:
            return _reasoning_in(own)
    return ""


def _with_usual_calls(turn: dict[str, Any]) -> dict[str, Any]:
    function = turn.pop("function_call", None)  # This is the earlier form of one call.
    if function and not turn.get("tool_calls"):
        turn["tool_calls"] = [{"type": "function", "function": function}]
    if isinstance(turn.get("tool_calls"), list):
        turn["tool_calls"] = list(map(_as_function_call, turn["tool_calls"]))
    return turn


def _as_function_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": text}, **rest}:
            function = {"name": name, "arguments": {CUSTOM_KEY: text}}
            return rest | {"type": "function", "function": function}
    return call
