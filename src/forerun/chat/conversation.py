"""Defines the conversation, which every front end and protocol makes of what it is given."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from forerun.chat.answering import AnswerOptions, Effort, Function
from forerun.errors import ParameterError, check_choice

Json = dict[str, Any]
OPTIONS = ("chat_template", "tools", "add_generation_prompt", "continue_final_message")
RESERVED = (*OPTIONS, "messages")  # A client's variables may not set these. The first names a file.
# Claude Code begins its system text with this line, which changes with each request.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


@dataclass
class Conversation:
    """Holds messages and tools in the form of chat completions, and what the answer must be."""

    messages: Any
    tools: Any = None
    answer: AnswerOptions = field(default_factory=AnswerOptions)
    sampling: Json = field(default_factory=dict)  # fields of SamplingParams, over a body's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)  # for the template
    may_shorten: bool = False  # If it is too long, its oldest messages are dropped.
    context: Sequence[int] = ()  # These tokens of an earlier exchange go before the prompt.
    chat_template: str | None = None  # if not the model's
    chat_template_content_format: str = "auto"

    def __post_init__(self) -> None:
        if reserved := [name for name in RESERVED if name in self.variables]:
            raise ParameterError(
                f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs"
            )
        if not isinstance(self.tools, Iterable | None):
            raise ParameterError(f"tools must be a list, got {self.tools!r:.80}", "tools")
        match self.messages:
            case [{"role": "system", "content": content} as first, *rest]:
                self.messages = [{**first, "content": _without_billing(content)}, *rest]

    @classmethod
    def of(
        cls,
        messages: Any,
        *,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> "Conversation":
        """Reads the options of `LLM.chat`."""
        if unknown := options.keys() - {*OPTIONS, "chat_template_content_format"}:
            raise TypeError(f"a chat has no option {min(unknown)}")
        if reasoning_effort is not None:
            reasoning_effort = check_choice("reasoning_effort", reasoning_effort, get_args(Effort))
        answer = AnswerOptions(effort=reasoning_effort)
        conversation = cls(messages, answer=answer, **options).over(chat_template_kwargs)
        conversation.allow_calls(None, must_call=False, may_call_many=True)
        return conversation

    def over(self, variables: Mapping[str, Any] | None) -> "Conversation":
        """Adds the template variables of the program itself. As in vLLM, those may set options."""
        others = dict(variables or {})
        options = {name: others.pop(name) for name in OPTIONS if name in others}
        return replace(self, variables=others | self.variables, **options)

    def allow_calls(self, names: list[str] | None, must_call: bool, may_call_many: bool) -> None:
        """Lets the answer call the named tools, or all for None."""
        functions = [t.get("function", t) for t in self.tools or () if isinstance(t, Mapping)]
        self.answer.functions = [
            Function(each["name"], each.get("parameters"), bool(each.get("strict")))
            for each in functions
            if isinstance(each, Mapping) and isinstance(each.get("name"), str)
            if names is None or each["name"] in names
        ]
        self.answer.must_call, self.answer.may_call_many = must_call, may_call_many
        if must_call and not self.answer.functions:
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
