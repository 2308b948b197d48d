"""Defines the body of /v1/responses, and reads it as a conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from forerun.errors import ParameterError
from forerun.sampling.structured import StructuredOutputsParams
from forerun.server.bodies import (
    MOST_MESSAGES,
    MOST_TOOLS,
    UNSUPPORTED,
    Generation,
    InPieces,
    OnlyFunctions,
    Open,
    Steering,
    ToolName,
)
from forerun.server.conversation import (
    Conversation,
    Json,
    function_call,
    function_tool,
    json_structure,
)
from forerun.server.parts import content_of, text_of

STATELESS = "this server stores nothing, so send the whole history as input"
CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")


def _full_name(namespace: object, name: object) -> Any:
    return f"{namespace}__{name}" if namespace else name


def _flattened(tools: Any) -> Any:
    """Puts the tools of each namespace in its place."""
    flat = []
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"type": "namespace", "name": name, "tools": list(own)}:
                flat += [each | {"namespace": name} for each in own if isinstance(each, dict)]
            case _:
                flat.append(tool)
    return flat if isinstance(tools, list) else tools


class Tool(Open):
    type: Literal["function"] = "function"
    name: ToolName
    namespace: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def full_name(self) -> str:
        """Returns the name that the model knows it by."""
        return str(_full_name(self.namespace, self.name))


Tools = Annotated[
    list[Tool], Field(max_length=MOST_TOOLS), InPieces, OnlyFunctions, BeforeValidator(_flattened)
]


class ToolSubset(Open):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools


class Format(Open):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class Text(Open):
    format: Format | None = None


class Item(Open):
    type: str = "message"
    role: str | None = None
    content: str | Annotated[list[Any], InPieces] | None = None
    summary: Annotated[list[Any], InPieces] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None


class ResponsesRequest(Generation, Steering):
    unsupported: ClassVar = UNSUPPORTED | {
        **dict.fromkeys(
            ("previous_response_id", "conversation", "prompt", "background"), STATELESS
        ),
        "top_logprobs": "use /v1/chat/completions for logprobs",
    }
    input: str | Annotated[list[Item], Field(max_length=MOST_MESSAGES), InPieces]
    instructions: str | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | ToolSubset | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    max_output_tokens: int | None = None
    metadata: dict[str, str] | None = None
    n: Literal[1] | None = None

    def conversation(self) -> Conversation:
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in items:
            _add(messages, item)
        if not messages:
            raise ParameterError("input has no message", "input")
        tools = [
            function_tool(each.full_name, each.description, each.parameters, each.strict)
            for each in self.tools or ()
        ]
        variables = self.chat_template_kwargs or {}
        conversation = Conversation(messages, tools, self.demands(), variables=variables)
        conversation.demands.structure = self._structure()
        if self.max_output_tokens is not None:
            conversation.sampling["max_tokens"] = self.max_output_tokens
        mode, chosen = self.tool_choice, None
        if isinstance(mode, Tool):
            chosen, mode = [mode], "required"
        elif isinstance(mode, ToolSubset):
            chosen, mode = mode.tools, mode.mode
        names = None if chosen is None else [tool.full_name for tool in chosen]
        is_many = self.parallel_tool_calls is not False and not isinstance(self.tool_choice, Tool)
        conversation.allow_calls([] if mode == "none" else names, mode == "required", is_many)
        return conversation

    def _structure(self) -> StructuredOutputsParams | None:
        format = self.text.format if self.text else None
        if format is None or format.type == "text":
            return None
        if format.type == "json_object":
            return json_structure({"type": "object"}, is_strict=True)
        if format.schema_ is None:
            raise ParameterError("text.format needs a schema", "text")
        return json_structure(format.schema_, format.strict)


def _add(messages: list[Json], item: Item) -> None:
    """Adds an item to the messages. Reasoning, text and calls in a row are one assistant's turn.

    The items of tools that run elsewhere, such as a web search, are passed over.
    """

    def turn(*without: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    if item.type == "item_reference":
        raise ParameterError(f"an item_reference is not supported: {STATELESS}", "input")
    if item.type == "reasoning":
        if text := text_of(item.content or item.summary, "input"):
            turn("content", "tool_calls", "reasoning")["reasoning"] = text
    elif item.type in CALLS:
        if item.name is None or item.call_id is None:
            raise ParameterError(f"a {item.type} needs a name and a call_id", "input")
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        call = function_call(item.call_id, _full_name(item.namespace, item.name), arguments)
        turn().setdefault("tool_calls", []).append(call)
    elif item.type in RESULTS:
        result = content_of(item.output, "input", is_result=True)
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
    elif item.type == "message" and item.role == "assistant":
        turn("content")["content"] = text_of(item.content, "input")
    elif item.type == "message":
        if item.role is None:
            raise ParameterError("a message needs a role", "input")
        messages.append({"role": item.role, "content": content_of(item.content, "input")})
