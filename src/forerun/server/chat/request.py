"""Defines the bodies of /v1/chat/completions and /tokenize, and reads them as conversations."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt, model_validator

from forerun.chat.conversation import Conversation, Json
from forerun.errors import ParameterError
from forerun.server import bodies
from forerun.server.bodies import Alternatives, Body, InPieces, Open, Sampling, Steering, ToolName
from forerun.server.completions.request import ChoicesRequest
from forerun.server.fields import HARMLESS, PROMPT_FIELDS
from forerun.server.parts import content_of
from forerun.server.tools import callable_tools, custom_tool


class Function(Open):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Custom(Open):
    name: ToolName
    description: str | None = None
    format: Json | None = None


class Tool(Open):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _require_own_field(self) -> "Tool":
        if getattr(self, self.type) is None or (self.function and self.custom):
            raise ValueError(f"a tool of type {self.type} is described by its field {self.type}")
        return self

    @property
    def name(self) -> str:
        return str(getattr(self, self.type).name)

    def as_function(self) -> Json:
        if self.custom:
            return custom_tool(self.name, self.custom.description, self.custom.format)
        return self.model_dump(exclude_none=True)


Tools = Annotated[
    list[Tool], Field(max_length=bodies.MOST_TOOLS), InPieces, callable_tools("function", "custom")
]


class AllowedTools(Open):
    mode: Literal["auto", "required"]
    tools: Tools


class ToolSubset(Open):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Message(Open):
    role: str
    content: str | Annotated[list[dict[str, Any] | str], InPieces] | None = None

    def as_turn(self) -> dict[str, Any]:
        turn = self.model_dump(exclude_unset=True)
        if unread := [name for name in ("images", "audio") if turn.get(name)]:
            raise ParameterError(
                f"a message's {unread[0]} is not supported; its content may have text and images",
                "messages",
            )
        if self.role == "tool" and isinstance(self.content, list):
            turn["content"] = content_of(self.content, "messages", is_result=True)
        return turn


class _Chat(Steering):
    """Holds the fields that decide a chat's prompt, beside its messages."""

    tools: Tools | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def _conversation(self, messages: list[Message]) -> Conversation:
        return Conversation(
            [message.as_turn() for message in messages],
            [tool.as_function() for tool in self.tools] if self.tools else None,
            self.answer_options(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs or {},
        )


class ChatRequest(ChoicesRequest, _Chat):
    messages: Annotated[
        list[Message], Field(min_length=1, max_length=bodies.MOST_MESSAGES), InPieces
    ]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | ToolSubset | None = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="after")
    def _take_n_probs(self) -> "ChatRequest":
        if self.n_probs and not self.logprobs:
            self.logprobs, self.top_logprobs = True, self.n_probs
        return self

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise ParameterError("top_logprobs needs logprobs to be true", "top_logprobs")
        conversation = self._conversation(self.messages)
        conversation.answer.structure = self.structure()
        conversation.sampling["logprobs"] = (self.top_logprobs or 0) if self.logprobs else None
        if self.max_completion_tokens is not None:
            conversation.sampling["max_tokens"] = self.max_completion_tokens
        mode, chosen = self.tool_choice, None
        if isinstance(mode, Tool):
            chosen, mode = [mode], "required"
        elif isinstance(mode, ToolSubset):
            chosen, mode = mode.allowed_tools.tools, mode.allowed_tools.mode
        names = None if chosen is None else [tool.name for tool in chosen]
        is_many = self.parallel_tool_calls is not False and not isinstance(self.tool_choice, Tool)
        conversation.allow_calls([] if mode == "none" else names, mode == "required", is_many)
        return conversation


class TokenizeRequest(Body, _Chat):
    unsupported: ClassVar = PROMPT_FIELDS
    harmless: ClassVar = HARMLESS | {*Sampling.model_fields, "stream", "response_format"}
    prompt: str | None = None
    messages: Annotated[list[Message], Field(max_length=bodies.MOST_MESSAGES), InPieces] | None = (
        None
    )
    add_special_tokens: bool = True
    return_token_strs: bool | None = None
    with_pieces: bool | None = None  # llama-server's

    @model_validator(mode="before")
    @classmethod
    def _from_llama_server(cls, given: Any) -> Any:
        """Reads llama-server's `content`, which by default gets no special tokens."""
        match given:
            case {"content": text, **rest} if rest.get("prompt") is None:
                adds = rest.pop("add_special", False)
                return {"add_special_tokens": adds} | rest | {"prompt": text}
        return given

    def conversation(self) -> Conversation:
        return self._conversation(self.messages or [])


class DetokenizeRequest(Body):
    tokens: Annotated[list[StrictInt], Field(max_length=1 << 18), InPieces]
