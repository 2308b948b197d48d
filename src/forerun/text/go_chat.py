"""Runs a translated Go template on a conversation, which it gets in the shape that Ollama gives."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jinja2.runtime import Macro

from forerun.text import go_values
from forerun.text.go_values import DressedList, DressedMap, DressedStruct, Struct, json_of, text_of

_Messages = list[Struct]
_SAMPLES = [
    {"role": role, "content": f"FORERUN_SAMPLE_{number}"}
    for number, role in enumerate(("user", "assistant", "user"))
]
_SAMPLE = re.compile(r"FORERUN_SAMPLE_\d")
_FIRST_TAG = re.compile(r"\s*(<[^<>]+>\n*)?")


def _prompt(
    macro: Macro,
    by_turns: bool,
    messages: list[Any],
    tools: list[Any] | None,
    add_generation_prompt: bool,
    thinks: bool | None,
    effort: str | None,
) -> str:
    """Returns the prompt. Ollama has no `add_generation_prompt`: it goes on from the assistant's
    last message, and begins an answer after any other. Only the prompt's end is changed to suit.
    """
    if not isinstance(macro, Macro):  # The sandbox must see every other call.
        raise ValueError("go_chat needs a macro")
    level = (effort or "medium") if thinks or (effort and thinks is None) else ""
    is_set = bool(level) or thinks is not None
    common: dict[str, Any] = {"Think": bool(level), "ThinkLevel": level, "IsThinkSet": is_set}

    def run(messages: list[Any]) -> str:
        turns = _collated(messages)
        if by_turns:
            return "".join(macro(common | root, is_last) for root, is_last in _exchanges(turns))
        system = "\n\n".join(turn["Content"] for turn in turns if turn["Role"] == "system")
        root = {"System": system, "Messages": turns, "Tools": _tools(tools), "Response": ""}
        return str(macro(common | root, False))

    text, has_answered = run(messages), messages[-1]["role"] == "assistant"
    if add_generation_prompt and not has_answered:
        return text
    ending, opening, is_left_open = _borders(run)
    if has_answered and is_left_open:
        return text + ending + (opening if add_generation_prompt else "")
    return text if add_generation_prompt else text.removesuffix(opening)


def _borders(run: Callable[[list[Any]], str]) -> tuple[str, str, bool]:
    """Finds what ends the assistant's turn, what opens it, and whether a last one is left open."""
    texts = _SAMPLE.split(run(_SAMPLES))
    if len(texts) != len(_SAMPLES) + 1:
        return "", "", False
    ending = next(_FIRST_TAG.finditer(texts[-2]))[0]
    if ending.strip() and texts[0].lstrip().startswith(ending.strip()):
        ending = ""  # A tag that begins the prompt opens the next turn.
    # A tag such as [/INST] ends the user's turn, and nothing opens the next.
    opening = "" if texts[-1].lstrip().startswith("[/") else texts[-1].removeprefix(ending)
    rest = _SAMPLE.split(run(_SAMPLES[:2]))[-1]
    return ending.removeprefix(rest), opening, not rest.strip()


def _collated(messages: list[Any]) -> _Messages:
    """Joins the texts of neighbours that have one role, unless they are the results of tools."""
    turns: _Messages = []
    for turn in map(_message, messages):
        if turns and turns[-1]["Role"] == turn["Role"] != "tool":
            turns[-1]["Content"] += "\n\n" + turn["Content"]
        else:
            turns.append(turn)
    return turns


def _exchanges(turns: _Messages) -> Iterator[tuple[dict[str, str], bool]]:
    """Yields the fields for each run of a template without `.Messages`, and if it is the last."""
    fields = {"system": "System", "user": "Prompt", "assistant": "Response"}
    root = dict.fromkeys(fields.values(), "")
    for turn in turns:
        role = turn["Role"]
        if (role == "system" and root["Prompt"]) or (
            role in ("system", "user") and root["Response"]
        ):
            yield root, False
            root = dict.fromkeys(root, "")
        if role in fields:
            root[fields[role]] = turn["Content"]
    yield root, True


def _message(message: Mapping[str, Any]) -> Struct:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    thoughts = (message.get(key) for key in ("thinking", "reasoning_content", "reasoning"))
    return Struct(
        Role=message["role"].lower(),
        Content=content,
        Thinking=next(filter(None, thoughts), ""),
        Images=_nil(),
        ToolCalls=list(map(_call, message.get("tool_calls") or ())) or _nil(),
        ToolName=message.get("tool_name") or message.get("name") or "",
        ToolCallID=message.get("tool_call_id") or "",
    )


def _call(call: Mapping[str, Any]) -> Struct:
    function = call["function"]
    arguments = _decoded(function.get("arguments") or {})
    if isinstance(arguments, dict):
        arguments = _dressed(DressedMap(arguments), text=json_of(arguments))
    called = Struct(Index=function.get("index", 0), Name=function["name"], Arguments=arguments)
    return Struct(ID=call.get("id") or "", Function=called)


def _tools(tools: list[Any] | None) -> Any:
    result = list(map(_tool, tools)) if tools else _nil()
    return _dressed(DressedList(result), json_of(result), json_of(result))


def _tool(tool: Mapping[str, Any]) -> Any:
    """Keeps only what Ollama knows of a tool. Templates that print a tool's function mean JSON, so
    they get that, though Ollama gives them Go's form of a struct.
    """
    function = tool.get("function", tool)
    schema = function.get("parameters") or {}
    known = _properties(schema)
    properties = _dressed(DressedMap(known or {}), json_of(known), json_of(known or {}))
    parameters = _struct(
        {
            "type": schema.get("type", ""),
            "$defs": _decoded(schema.get("$defs")),
            "items": _decoded(schema.get("items")),
            "required": _decoded(schema.get("required") or []),
            "properties": properties,
        },
        needed=("type", "properties"),
    )
    named = {key: function.get(key) or "" for key in ("name", "description")}
    described = _struct(named | {"parameters": parameters}, needed=tuple(named))
    described = _dressed(described, described.as_json, described.as_json)
    result = _struct(
        {"type": tool.get("type", ""), "items": _decoded(tool.get("items")), "function": described},
        needed=("type",),
    )
    return _dressed(result, result.as_json, result.as_json)


def _properties(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    given = schema.get("properties")
    return None if given is None else {name: _property(each) for name, each in given.items()}


def _property(schema: Any) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    given = schema.get("type") or []
    names = [given] if isinstance(given, str) else list(given)
    shown = names[0] if len(names) == 1 else names
    inner = _properties(schema)
    return _struct(
        {
            "anyOf": list(map(_property, schema.get("anyOf") or ())),
            "type": _dressed(DressedList(names), json_of(shown), text_of(shown or "")),
            "items": _decoded(schema.get("items")),
            "description": schema.get("description") or "",
            "enum": _decoded(schema.get("enum") or []),
            "properties": None if inner is None else Struct(inner),
            "required": _decoded(schema.get("required") or []),
        }
    )


def _struct(values: Mapping[str, Any], needed: tuple[str, ...] = ()) -> Any:
    """Names fields after their JSON keys. The JSON has the empty ones only if they are needed."""
    kept = {
        key: each for key, each in values.items() if key in needed or each not in (None, "", [])
    }
    names = (key.lstrip("$") for key in values)
    fields = zip((name[0].upper() + name[1:] for name in names), values.values(), strict=True)
    return _dressed(DressedStruct(fields), json_of(Struct(kept)))


def _nil() -> Any:
    return _dressed(DressedList(), "null")


def _dressed(value: go_values.Dressed, json: str | None = None, text: str | None = None) -> Any:
    value.as_json, value.as_text = json, text
    return value


def _decoded(value: Any) -> Any:
    """Returns a value as Go reads it from JSON, where every number is a float."""
    if isinstance(value, Mapping):
        return {key: _decoded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_decoded, value))
    return float(value) if type(value) is int else value


GO_HELPERS: dict[str, Callable[..., Any]] = {
    "go_chat": _prompt,
    "go_text": text_of,
    "go_field": go_values.field_of,
    "go_range": go_values.pairs_of,
    **{f"go_{name}": function for name, function in go_values.FUNCTIONS.items()},
}
