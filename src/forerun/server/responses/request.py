"""Defines the body of /v1/responses, and reads it as a conversation."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forerun.chat.conversation import Conversation, Json
from forerun.errors import ParameterError
from forerun.server.bodies import MOST_MESSAGES, MOST_TOOLS, Generation, InPieces, Open, Steering
from forerun.server.fields import GENERATION_FIELDS, STATELESS, Unsupported
from forerun.server.formats import Format
from forerun.server.responses.items import TOOL_LISTS, Item, add_item
from forerun.server.responses.tools import Tool, Tools

NO_LOGPROBS = Unsupported("use /v1/chat/completions for logprobs")


class ToolSubset(Open):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools


class Text(Open):
    format: Format | None = None


class ResponsesRequest(Generation, Steering):
    unsupported: ClassVar = GENERATION_FIELDS | {"prompt": STATELESS, "top_logprobs": NO_LOGPROBS}
    input: str | Annotated[list[Item], Field(max_length=MOST_MESSAGES), InPieces]
    instructions: str | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | ToolSubset | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    max_output_tokens: int | None = None
    metadata: dict[str, str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: Annotated[list[str], InPieces] | None = None
    n: Literal[1] | None = None

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        return self.input

    def offered_tools(self) -> dict[str, Tool]:
        """Returns the tools, with those that the input brings, by the names that the model sees."""
        lists = [self.tools, *(item.tools for item in self.items if item.type in TOOL_LISTS)]
        offered: dict[str, Tool] = {}
        for tool in (tool for tools in lists for tool in tools or ()):
            if offered.get(tool.full_name, tool).type != tool.type:
                raise ParameterError(f"two tools have the name {tool.full_name}", "tools")
            offered[tool.full_name] = tool
        if len(offered) > MOST_TOOLS:
            raise ParameterError(f"there are over {MOST_TOOLS} tools in all", "tools")
        return offered

    def conversation(self) -> Conversation:
        if "message.output_text.logprobs" in (self.include or ()):
            raise ParameterError(f"include cannot have logprobs: {NO_LOGPROBS.advice}", "include")
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.items:
            add_item(messages, item)
        if not messages:
            raise ParameterError("input has no message", "input")
        conversation = Conversation(
            messages,
            [tool.as_function() for tool in self.offered_tools().values()] or None,
            self.answer_options(),
            variables=self.chat_template_kwargs or {},
            may_shorten=self.truncation == "auto",
        )
        if self.text and self.text.format:
            conversation.answer.structure = self.text.format.structure("text")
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
