"""Defines the one model of a conversation, into which each protocol translates its request."""

import re
from dataclasses import dataclass, field
from typing import Any

from forerun.chat.answering import Demands, Function
from forerun.errors import ParameterError

Json = dict[str, Any]
# `chat_template_kwargs` may not replace these. With the first, a request could name a file.
RESERVED = ("chat_template", "tools", "messages", "add_generation_prompt", "continue_final_message")
# Claude Code begins its system text with this line, which changes with each request.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


@dataclass
class Conversation:
    """Holds messages and tools in the form of chat completions, and what the answer must be."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    demands: Demands = field(default_factory=Demands)
    sampling: Json = field(default_factory=dict)  # fields of SamplingParams, over the body's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)  # for the template
    may_shorten: bool = False  # If it is too long, its oldest messages are dropped.

    def __post_init__(self) -> None:
        if reserved := [name for name in RESERVED if name in self.variables]:
            raise ParameterError(
                f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs"
            )
        first = self.messages[0] if self.messages else {}
        if first.get("role") == "system":
            first["content"] = _without_billing(first.get("content"))

    def allow_calls(self, names: list[str] | None, must_call: bool, may_call_many: bool) -> None:
        """Lets the answer call the named tools, or all for None."""
        functions = [tool["function"] for tool in self.tools]
        self.demands.functions = [
            Function(each["name"], each.get("parameters"), bool(each.get("strict")))
            for each in functions
            if names is None or each["name"] in names
        ]
        self.demands.must_call, self.demands.may_call_many = must_call, may_call_many
        if must_call and not self.demands.functions:
            raise ParameterError(
                "tool_choice asks for a tool that is not among the tools", "tool_choice"
            )


def _without_billing(content: Any) -> Any:
    match content:
        case str():
            return BILLING_LINE.sub("", content)
        case [{"text": str(text)}, *rest] if BILLING_LINE.match(text):
            return [*filter(None, [BILLING_LINE.sub("", text)]), *rest]
    return content


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    """Returns a tool in the form that chat templates take."""
    given = {"name": name, "description": description, "parameters": parameters}
    function = {key: value for key, value in given.items() if value is not None}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def function_call(id: str, name: str, arguments: object) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
