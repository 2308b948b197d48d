"""Finds what a chat template can render, by trying small conversations on it.

Its source would not tell: a template may name a role only to refuse it, or drop one in silence.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from forerun.text.chat_template import render

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SHORT_ID = "a1b2c3d4e"
_VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "key"}}}
_WITH_DEFAULT = {
    "type": "object",
    "properties": {"key": {"type": "integer", "enum": [1], "default": 1}},
}


class Abilities(NamedTuple):
    """Says what a template renders. With the defaults, a conversation is left as it is."""

    system: bool = True
    system_before_results: bool = True  # and not only before a user's message
    no_user: bool = True  # A conversation needs no message of a user's.
    stray_results: bool = True  # that do not follow their calls at once
    any_defaults: bool = True  # Those of a tool's choices need not be strings.
    later_system: bool = True  # in its place, and not only as the first message
    developer: bool = True
    any_order: bool = True  # Users and the assistant need not take turns.
    tools: bool = True
    bare_tools: bool = True  # that have no description and no parameters
    calls: bool = True
    calls_with_content: bool = True  # in one turn
    parallel_calls: bool = True
    long_ids: bool = True
    results: bool = True
    reasoning: bool = True
    reasoning_with_content: bool = True  # beside a call


def _say(role: str, text: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": text, **more}


def _loop(names: list[str], id: str = SHORT_ID, content: str = "", **more: str) -> list[Any]:
    """Returns a user's message, calls of the named tools, and their results."""
    ids = [f"{id[:-1]}{index}" for index in range(len(names))]
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": {"key": "Value"}}}
        for id, name in zip(ids, names, strict=True)
    ]
    results = [_say("tool", "Result", tool_call_id=c["id"], name="tool") for c in calls]
    return [_say("user", "First"), _say("assistant", content, tool_calls=calls, **more), *results]


@lru_cache(maxsize=16)
def abilities_of(template: str) -> Abilities:
    def shows(messages: list[Any], *texts: str, tools: Any = None) -> bool:
        """Says whether the conversation renders, with these texts in this order."""
        try:
            text = render(template, messages, variables=_VARIABLES | {"tools": tools})
        except ValueError:
            return False
        return bool(re.search(".*".join(texts), text, re.S))

    def offered(**function: Any) -> list[Any]:
        return [{"type": "function", "function": {"name": "Offered", **function}}]

    first, reply, last = _say("user", "First"), _say("assistant", "Reply"), _say("user", "Last")
    system, later = _say("system", "Orders"), _say("system", "Later")
    if not shows([first, reply, last], "First", "Reply", "Last"):
        return Abilities()  # It is no ordinary template, so nothing can be learnt of it.
    tools, thought = offered(description="Text", parameters=_SCHEMA), "Thought"
    reasoning = dict.fromkeys(REASONING_KEYS, thought)
    has_calls = shows(_loop(["Called"]), "Called", "Value", tools=tools)
    return Abilities(
        system=shows([system, first], "Orders"),
        system_before_results=shows([system, *_loop(["Called"])], "Orders", tools=tools),
        no_user=shows([system], tools=tools),
        stray_results=shows([first, reply, *_loop(["Called"])[2:]], "Result", tools=tools),
        any_defaults=shows([first], tools=offered(description="Text", parameters=_WITH_DEFAULT)),
        later_system=shows([system, first, reply, later, last], "Orders", "Reply", "Later", "Last"),
        developer=bool(re.search("['\"]developer['\"]", template))
        and shows([system, _say("developer", "Later"), first], "Orders", "Later", "First"),
        any_order=shows([first, last], "First", "Last"),
        tools=shows([first], "Offered", tools=tools),
        bare_tools=shows([first], tools=offered()),
        calls=has_calls,
        calls_with_content=shows(_loop(["Called"], content="Reply"), "Called", tools=tools),
        parallel_calls=not has_calls or shows(_loop(["One", "Two"]), "One", "Two", tools=tools),
        long_ids=shows(_loop(["Called"], id=3 * SHORT_ID), tools=tools),
        results=shows(_loop(["Called"]), "Result", tools=tools),
        reasoning=shows(_loop(["Called"], **reasoning), thought, tools=tools),
        reasoning_with_content=shows(
            _loop(["Called"], SHORT_ID, "Reply", **reasoning), tools=tools
        ),
    )
