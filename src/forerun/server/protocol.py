"""Defines the bodies of requests, with their limits. The engine checks the other ranges."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

MOST_SEQUENCES = 128  # of one request: its prompts times n
MOST_SCHEMA_BYTES = 64 << 10
MOST_REPEATED_SCORES = 1 << 18  # logprobs of a prompt, in the choices after its first
ITEMS_AT_ONCE = 32
# These fields would change the answer, so ignoring them would mislead.
UNSUPPORTED = {
    "chat_template": "a request cannot set it; start the server with --chat-template",
    "functions": "use tools",
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar"), "use structured_outputs"
    ),
    **dict.fromkeys(
        (
            *("audio", "documents", "logits_processors", "lora_request", "prompt_embeds"),
            *("suffix", "truncate_prompt_tokens", "use_beam_search", "web_search_options"),
        ),
        "Forerun has no such feature",
    ),
}


def _validate_in_pieces(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Validates a long list or dict in pieces, and stops at the first that has a fault. Pydantic
    would describe every wrong item.
    """
    if isinstance(value, list | dict) and len(value) > ITEMS_AT_ONCE:
        kind, items = type(value), list(value.items()) if isinstance(value, dict) else value
        for end in range(ITEMS_AT_ONCE, len(items), ITEMS_AT_ONCE):
            try:
                validate(kind(items[end - ITEMS_AT_ONCE : end]))
            except ValidationError:
                return validate(kind(items[:end]))  # It raises with the items' own indices.
    return validate(value)


InPieces = WrapValidator(_validate_in_pieces)
Alternatives = Annotated[int, Field(ge=0, le=20)]
Phrase = Annotated[str, Field(max_length=256)]
Phrases = Annotated[list[Phrase], Field(max_length=32)]
TokenIds = Annotated[list[StrictInt], InPieces]


class Open(BaseModel):
    """Accepts the fields that clients add of their own, which mostly mean nothing here."""

    model_config = ConfigDict(extra="allow")


class Body(Open):
    model: str | None = None

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "Body":
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value:
                raise ValueError(f"{name} is not supported: {UNSUPPORTED[name]}")
        return self


class StreamOptions(Open):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Open):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Open):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Sampling(Open):
    """Holds the fields of SamplingParams. One that is absent takes the model's default."""

    n: Annotated[int, Field(ge=1, le=MOST_SEQUENCES)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Phrase | Phrases | None = None
    stop_token_ids: Annotated[list[StrictInt], Field(max_length=1024), InPieces] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: Alternatives | None = None
    logit_bias: Annotated[dict[str, float], InPieces] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Annotated[list[Phrase], Field(max_length=256)] | None = None
    structured_outputs: dict[str, Any] | None = None


class Generation(Body, Sampling):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    cache_salt: Phrase | None = None
    return_token_ids: bool | None = None


class CompletionRequest(Generation):
    prompt: str | TokenIds | Annotated[list[str], InPieces] | Annotated[list[TokenIds], InPieces]
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class Function(Open):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # Without it, what no grammar can check is passed over.


class Tool(Open):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Open):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Field(max_length=128)]


class ToolSubset(Open):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(Open):
    tools: Annotated[list[Tool], Field(max_length=128)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


class Message(Open):
    role: str
    content: str | Annotated[list[dict[str, Any] | str], InPieces] | None = None


class ChatRequest(Generation, Conversation):
    messages: Annotated[list[Message], Field(min_length=1, max_length=4096), InPieces]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | ToolSubset | None = None
    parallel_tool_calls: bool | None = None


class TokenizeRequest(Body, Conversation):
    prompt: str | None = None
    messages: Annotated[list[Message], Field(max_length=4096), InPieces] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    tokens: Annotated[list[StrictInt], Field(max_length=1 << 18), InPieces]
