"""Defines the body of /v1/messages, and reads it as a conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.server.bodies import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Effort,
    Generation,
    InPieces,
    Open,
    Phrases,
    Steering,
    ToolName,
    only_types,
)
from forerun.server.conversation import (
    BILLING_LINE,
    Conversation,
    Json,
    function_call,
    function_tool,
    json_structure,
)
from forerun.server.parts import content_of, text_of

Blocks = Annotated[list[dict[str, Any]], InPieces]


class Tool(Open):
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Open):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Format(Open):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Open):
    effort: Effort | None = None
    format: Format | None = None


class Message(Open):
    role: Literal["user", "assistant", "system"]
    content: str | Blocks


class MessagesRequest(Generation, Steering):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES), InPieces]
    system: str | Blocks | None = None
    tools: (
        Annotated[list[Tool], Field(max_length=MOST_TOOLS), InPieces, only_types("custom")] | None
    ) = None
    tool_choice: ToolChoice | None = None
    stop_sequences: Phrases | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # This is its earlier place.
    n: Literal[1] | None = None

    def conversation(self) -> Conversation:
        system = BILLING_LINE.sub("", text_of(self.system, "system"))
        messages = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            content = message.content
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            (_add_assistant if message.role == "assistant" else _add)(
                messages, message.role, blocks
            )
        tools = [
            function_tool(each.name, each.description, each.input_schema, each.strict)
            for each in self.tools or ()
        ]
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefilled and not last["content"] and messages[1:]:
            is_prefilled, messages = False, messages[:-1]
        config = self.output_config or OutputConfig()
        conversation = Conversation(
            messages,
            tools,
            self.demands(config.effort),
            {"stop": self.stop_sequences} if self.stop_sequences else {},
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            variables=self.chat_template_kwargs or {},
        )
        if format := config.format or self.output_format:
            conversation.demands.structure = json_structure(format.schema_, is_strict=False)
        choice = self.tool_choice or ToolChoice(type="auto")
        names = {"none": [], "tool": [str(choice.name)]}.get(choice.type)
        is_many = not choice.disable_parallel_tool_use and choice.type != "tool"
        conversation.allow_calls(names, choice.type in ("any", "tool"), is_many)
        return conversation


def _add(messages: list[Json], role: str, blocks: list[Json]) -> None:
    """Adds the results of tools, each as a message, and then the rest."""
    others = [block for block in blocks if block.get("type") != "tool_result"]
    for block in blocks:
        if block.get("type") == "tool_result":
            result = content_of(block.get("content"), "messages", is_result=True)
            if block.get("is_error"):
                result = f"Error: {result}" if isinstance(result, str) else ["Error:", *result]
            messages.append(
                {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            )
    if others or not blocks:
        messages.append({"role": role, "content": content_of(others, "messages")})


def _add_assistant(messages: list[Json], role: str, blocks: list[Json]) -> None:
    """Adds a turn, less the blocks that only Anthropic's models and tools can read."""
    if not messages or messages[-1]["role"] != role:  # Messages in a row are one turn.
        messages.append({"role": role, "content": ""})
    turn = messages[-1]
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                turn["content"] += text
            case {"type": "thinking", "thinking": str(text)}:
                turn["reasoning"] = turn.get("reasoning", "") + text
            case {"type": "tool_use"}:
                call = function_call(
                    str(block.get("id")), block.get("name", ""), block.get("input")
                )
                turn.setdefault("tool_calls", []).append(call)
