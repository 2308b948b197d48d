"""Rewrites a conversation, as clients send it, into one that the chat template renders whole.

Each step changes only what the template would refuse or drop. None moves a later message towards
the start, which would defeat the prefix cache.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from forerun.chat.abilities import REASONING_KEYS, SHORT_ID, Abilities
from forerun.models.answers import AnswerFormat, CallSyntax, Pairs

Message = dict[str, Any]
FILLER = " "  # the text of a turn that only a template needs
# These keys of a tool tell the server what to do, and the model nothing.
SERVING_KEYS = ("strict", "cache_control", "defer_loading", "eager_input_streaming")
SURROGATE = re.compile("[\ud800-\udfff]")
TOOL_GUIDE = """\
You can call these functions:
{tools}

To call one, answer in this form, and wait for its result:
{example}

If you need no function, or have its result, answer in plain words."""


def fitted(
    turns: list[Message], tools: list[Message] | None, can: Abilities, format: AnswerFormat
) -> tuple[list[Message], list[Message] | None]:
    """Returns the messages and tools for the template. It may change the dicts that it is given."""
    syntax = format.syntaxes[0]
    # An agent cannot take back what a model or a tool wrote, so it must not be refused.
    turns = [_valid_unicode(t) if t["role"] in ("assistant", "tool") else t for t in turns]
    tools = tools and list(map(_without_serving_keys, tools))
    _settle_calls(turns, can)
    _settle_reasoning(turns, can, format)
    if not can.stray_results:
        turns = _with_results_in_place(turns)
    if not can.parallel_calls:
        turns = list(_one_call_a_turn(turns))
    for turn in turns:
        shows_calls = can.calls and (can.calls_with_content or not turn["content"])
        if not shows_calls and (calls := turn.get("tool_calls")):
            written = written_calls(syntax, [call["function"] for call in calls])
            turn["content"] = _joined(turn["content"], written, "\n")
            del turn["tool_calls"]
        if not can.results and turn["role"] == "tool":
            turn.update(_as_user(turn))
    turns = _with_system_in_place(turns, can)
    if tools and not can.tools:
        turns = _with_system_text(turns, _tool_guide(tools, syntax))
    if not can.no_user and all(turn["role"] != "user" for turn in turns):
        turns.insert(turns[0]["role"] == "system", {"role": "user", "content": FILLER})
    has_system = can.system and (can.system_before_results or turns[-1]["role"] != "tool")
    if not has_system and turns[0]["role"] == "system":
        turns[0]["role"] = "user"
        if turns[1:] and turns[1]["role"] == "user":
            _append(turns[0], turns.pop(1)["content"])
    if tools and not can.bare_tools:
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [tool | {"function": blank | tool.get("function", tool)} for tool in tools]
    if tools and not can.any_defaults:
        tools = _with_text_defaults(tools)
    return (turns if can.any_order else _alternating(turns)), tools


def _joined(earlier: str, later: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, (earlier, later)))


def _append(turn: Message, text: str) -> None:
    turn["content"] = _joined(turn["content"], text)


def _valid_unicode(value: Any) -> Any:
    """Replaces each half of a surrogate pair, which JSON can hold and a prompt cannot."""
    if isinstance(value, dict):
        return {_valid_unicode(key): _valid_unicode(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_valid_unicode, value))
    return SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value


def _without_serving_keys(tool: Mapping[str, Any]) -> Message:
    shown = {key: each for key, each in tool.items() if key not in SERVING_KEYS}
    if isinstance(shown.get("function"), Mapping):
        shown["function"] = _without_serving_keys(shown["function"])
    return shown


def _settle_calls(turns: list[Message], can: Abilities) -> None:
    """Gives each call an object as its arguments and a usable id, and each result a name."""
    names: dict[str, str] = {}
    latest = None  # A result that names no call is taken for that of the latest.

    def usable(id: object) -> Any:
        if can.long_ids or (isinstance(id, str) and len(id) == len(SHORT_ID) and id.isalnum()):
            return id
        return hashlib.sha256(ascii(id).encode()).hexdigest()[: len(SHORT_ID)]

    for turn in turns:
        if not (calls := turn.pop("tool_calls", None)):  # Templates only ask if the key is there.
            calls = []
        for call in calls if isinstance(calls, list) else [calls]:
            function = call.get("function", call) if isinstance(call, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError(f"a tool call must have a function with a name, got {call!r:.80}")
            if not isinstance(arguments := function.get("arguments") or {}, dict):
                arguments = {"input": arguments}  # A model wrote something else, and was told so.
            function = function | {"arguments": arguments}
            settled = {"type": "function"} | call | {"function": function}
            if "id" in call or not can.long_ids:
                settled["id"] = usable(call.get("id"))
                names[str(settled["id"])] = function["name"]
            turn.setdefault("tool_calls", []).append(settled)
            latest = function["name"]
        if turn["role"] == "function":  # This is the role's earlier name.
            turn["role"] = "tool"
        if turn["role"] == "tool" and ("tool_call_id" in turn or not can.long_ids):
            turn["tool_call_id"] = usable(turn.get("tool_call_id"))
        if turn["role"] == "tool" and (name := names.get(str(turn.get("tool_call_id")), latest)):
            turn.setdefault("name", name)


def _settle_reasoning(turns: list[Message], can: Abilities, format: AnswerFormat) -> None:
    """Gives a turn's reasoning each of the names that templates read it by."""
    last_user = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
    for index, turn in enumerate(turns):
        given = [turn.pop(key, None) for key in REASONING_KEYS]
        if not (text := next((each for each in given if each and isinstance(each, str)), "")):
            continue
        if turn.get("tool_calls") and not can.reasoning_with_content:
            text, turn["content"] = _joined(text, turn["content"]), ""
        turn.update(dict.fromkeys(REASONING_KEYS, text))
        if not can.reasoning and format.keeps_reasoning_inline and index > last_user:
            markers = format.reasoning
            turn["content"] = markers.open + text + markers.close + turn["content"]


def _as_user(result: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _with_results_in_place(turns: list[Message]) -> list[Message]:
    """Moves each result to its call's turn. One that has no call becomes a user's message."""
    groups: list[list[Message]] = []
    callers: dict[str, list[Message]] = {}  # by a call's id
    for turn in turns:
        group = callers.get(str(turn.get("tool_call_id")))
        if turn["role"] != "tool":
            groups.append([turn])
            callers |= {str(call.get("id")): groups[-1] for call in turn.get("tool_calls", ())}
        elif group or (groups and "tool_calls" in groups[-1][0]):
            (group or groups[-1]).append(turn)
        else:
            groups.append([_as_user(turn)])
    return [turn for group in groups for turn in group]


def _with_text_defaults(value: Any) -> Any:
    """Writes the default of each choice in the schemas as JSON text."""
    if isinstance(value, list | tuple):
        return list(map(_with_text_defaults, value))
    if not isinstance(value, dict):
        return value
    result = {key: _with_text_defaults(each) for key, each in value.items()}
    if value.keys() & {"enum", "oneOf"} and not isinstance(value.get("default", ""), str):
        result["default"] = json.dumps(value["default"])
    return result


def _one_call_a_turn(turns: list[Message]) -> Iterator[Message]:
    """Gives each of a turn's calls a turn of its own, which its result follows."""
    pending = turns[::-1]
    while pending:
        turn = pending.pop()
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results = []
        while pending and pending[-1]["role"] == "tool":
            results.append(pending.pop())
        places = {str(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
        for index, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if index else turn) | {"tool_calls": [call]}
            yield from results[index : index + 1]
        yield from results[len(calls) :]


def _with_system_in_place(turns: list[Message], can: Abilities) -> list[Message]:
    """Joins a system message that the template has no place for to the message before it."""
    result: list[Message] = []
    for turn in turns:
        is_developer = turn["role"] == "developer" and not can.developer
        before = result[-1]["role"] if result else None
        if is_developer:
            turn["role"] = "system"
        has_place = can.later_system and not (is_developer and before == "system")
        if turn["role"] != "system" or before is None or has_place:
            result.append(turn)
        elif before == "assistant":
            result.append(turn | {"role": "user"})
        else:
            _append(result[-1], turn["content"])
    return result


def _with_system_text(turns: list[Message], text: str) -> list[Message]:
    if turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": ""})
    _append(turns[0], text)
    return turns


def _alternating(turns: list[Message]) -> list[Message]:
    """Has the user and the assistant take turns. A tool's calls and results count as neither."""
    result, due = list[Message](), "user"
    for turn in turns:
        if turn["role"] in ("user", "assistant") and "tool_calls" not in turn:
            if result and result[-1]["role"] == turn["role"] and "tool_calls" not in result[-1]:
                _append(result[-1], turn["content"])
                continue
            if turn["role"] != due:
                result.append({"role": due, "content": FILLER})
            due = "assistant" if turn["role"] == "user" else "user"
            if turn["role"] == "assistant":
                turn["content"] = turn["content"] or FILLER
        result.append(turn)
    return result


def _tool_guide(tools: list[Message], syntax: CallSyntax) -> str:
    lines = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
    example = written_calls(syntax, [{"name": "function_name", "arguments": {"key": "value"}}])
    return TOOL_GUIDE.format(tools="\n".join(lines), example=example)


def written_calls(syntax: CallSyntax, functions: list[Message]) -> str:
    """Returns calls as the model would write them."""

    def pairs_of(values: dict[str, Any], pairs: Pairs) -> str:
        return pairs.separator.join(
            pairs.open.replace("KEY", key) + value_of(value, pairs) + pairs.close
            for key, value in values.items()
        )

    def value_of(value: object, pairs: Pairs) -> str:
        if isinstance(value, str) and pairs.quote is not None:
            return pairs.quote + value + pairs.quote
        if pairs.quote and isinstance(value, dict):
            return f"{{{pairs_of(value, pairs)}}}"
        if pairs.quote and isinstance(value, list):
            return f"[{','.join(value_of(each, pairs) for each in value)}]"
        return json.dumps(value, ensure_ascii=False)

    def arguments(values: dict[str, Any]) -> str:
        pairs = syntax.pairs
        return pairs_of(values, pairs) if pairs else json.dumps(values, ensure_ascii=False)

    head = syntax.heads[0].replace("NONCE", SHORT_ID)
    calls = [
        head.replace("NAME", each["name"]) + arguments(each["arguments"]) + syntax.tail
        for each in functions
    ]
    return syntax.lead + syntax.open + (syntax.separator or "").join(calls) + syntax.close
