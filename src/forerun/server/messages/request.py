"""Defines the body of /v1/messages, and reads it as a conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.chat.conversation import BILLING_LINE, Conversation, Json
from forerun.chat.turn import function_call
from forerun.errors import ParameterError
from forerun.server import bodies
from forerun.server.formats import Format
from forerun.server.messages.tools import Tools
from forerun.server.parts import content_of, record_of, text_of

Blocks = Annotated[list[dict[str, Any]], bodies.InPieces]


class ToolChoice(bodies.Open):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(bodies.Open):
    effort: bodies.Effort | None = None
    format: Format | None = None


class Message(bodies.Open):
    role: Literal["user", "assistant", "system"]
    content: str | Blocks


class MessagesRequest(bodies.Generation, bodies.Steering):
    messages: Annotated[
        list[Message], Field(min_length=1, max_length=bodies.MOST_MESSAGES), bodies.InPieces
    ]
    system: str | Blocks | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    stop_sequences: bodies.Phrases | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # This is its earlier place.
    n: Literal[1] | None = None

    def conversation(self) -> Conversation:
        system = BILLING_LINE.sub("", text_of(self.system, "system"))
        messages = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            content = message.content
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            if message.role == "assistant":
                _add_assistant(messages, blocks)
            else:
                _add(messages, message.role, blocks)
        tools = [tool.as_function() for tool in self.tools or ()]
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefilled and not last["content"] and messages[1:]:
            is_prefilled, messages = False, messages[:-1]
        config = self.output_config or OutputConfig()
        conversation = Conversation(
            messages,
            tools or None,
            self.answer_options(config.effort),
            {"stop": self.stop_sequences} if self.stop_sequences else {},
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            variables=self.chat_template_kwargs or {},
        )
        if format := config.format or self.output_format:
            conversation.answer.structure = format.structure("output_config")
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
            call_id = block.get("tool_use_id")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    if others or not blocks:
        messages.append({"role": role, "content": content_of(others, "messages")})


def _add_assistant(messages: list[Json], blocks: list[Json]) -> None:
    """Adds a turn, or several if it has the results of hosted tools. Messages in a row are one."""

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    turn()
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
                turn()["content"] += text
            case {"type": "thinking", "thinking": str(text)}:
                turn()["reasoning"] = turn().get("reasoning", "") + text
            case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use"}:
                name, arguments = block.get("name", ""), block.get("input")
                call = function_call(str(block.get("id")), name, arguments)
                turn().setdefault("tool_calls", []).append(call)
            case {"type": str(kind), "tool_use_id": id} if kind.endswith("_tool_result"):
                result = record_of(block.get("content"))
                messages.append({"role": "tool", "tool_call_id": id, "content": result})
            case {"type": "redacted_thinking" | "fallback"}:  # Neither has text for a model.
                pass
            case _:
                raise ParameterError(
                    f"an assistant's block of type {block.get('type')!r:.80} cannot be read",
                    "messages",
                )
