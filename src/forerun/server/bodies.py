"""Defines what the protocols' requests share, and the limits. The engine checks other ranges."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from forerun.chat.answering import AnswerOptions
from forerun.chat.answering import Effort as Effort
from forerun.errors import ParameterError
from forerun.server.fields import GENERATION_FIELDS, HARMLESS, Unsupported, check_unread
from forerun.server.synonyms import with_usual_names

MOST_SEQUENCES = 128  # of one request: its prompts times n
MOST_SCHEMA_BYTES = 64 << 10
MOST_TOOL_BYTES = 512 << 10  # of all the schemas that a grammar of calls has
MOST_MESSAGES, MOST_TOOLS = 4096, 512
MOST_REPEATED_SCORES = 1 << 18  # logprobs of a prompt, in the choices after its first
ITEMS_AT_ONCE = 32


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


def worst_fault(faults: Sequence[Any], depth: int = 0) -> ParameterError:
    """Words one of pydantic's errors, for a body that lies at a `depth` in what it has checked."""
    # Of a union's alternatives, the one that came furthest says the most.
    fault = max(faults, key=lambda each: (len(each["loc"]), "_type" not in each["type"]))
    path = [str(part) for part in fault["loc"][depth:] if re.fullmatch(r"\w+", str(part))]
    if fault["type"] == "json_invalid" or (not path and fault["type"] != "value_error"):
        return ParameterError("the body must be a JSON object, sent as application/json")
    message = fault["msg"].removeprefix("Value error, ")
    place = f"{'.'.join(path)}: " if path else ""
    return ParameterError(place + message, path[0] if path else message.split()[0])


InPieces = WrapValidator(_validate_in_pieces)
Alternatives = Annotated[int, Field(ge=0, le=20)]
Phrase = Annotated[str, Field(max_length=256)]
Phrases = Annotated[list[Phrase], Field(max_length=32)]
TokenIds = Annotated[list[StrictInt], InPieces]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
Budget = Annotated[int, Field(ge=-1)]  # of reasoning tokens; -1 for no limit


class Open(BaseModel):
    """Accepts the fields that clients add of their own, which mostly mean nothing here."""

    model_config = ConfigDict(extra="allow")


class Body(Open):
    """A Body is a whole request, of which no field that matters is ignored."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    harmless: ClassVar[frozenset[str]] = HARMLESS
    model: str | None = None

    @model_validator(mode="after")
    def _check_unread(self) -> "Body":
        check_unread(self.model_extra or {}, self.unsupported, self.harmless)
        return self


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
    repeat_last_n: int | None = None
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
    unsupported: ClassVar = GENERATION_FIELDS
    stream: bool | None = None
    cache_salt: Phrase | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_servers(cls, given: Any) -> Any:
        return with_usual_names(given, cls.model_fields) if isinstance(given, dict) else given


class ReasoningOptions(Open):
    """Holds OpenAI's `reasoning`, with OpenRouter's further fields."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None


class Thinking(Open):
    """Holds Anthropic's `thinking`, which other providers' clients send too."""

    type: str = "enabled"
    budget_tokens: Budget | None = None
    display: str | None = None


class Steering(Open):
    """Holds the fields with which clients steer reasoning. Every chat route takes them all."""

    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    think: bool | Effort | None = None  # Ollama's
    thinking_token_budget: Budget | None = None  # vLLM's
    thinking_budget_tokens: Budget | None = None  # llama-server's
    reasoning_budget: Budget | None = None  # NVIDIA's
    thinking_budget: Budget | None = None  # Alibaba's
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_short_forms(cls, given: Any) -> Any:
        """Reads a switch or an effort that stands in place of an object."""
        if not isinstance(given, dict):
            return given
        names = "reasoning", "thinking"
        short = [name for name in names if isinstance(given.get(name), bool | str)]
        given = given | ({"think": given[short[0]]} if short else {}) | dict.fromkeys(short)
        efforts = "reasoning_effort", "think"
        unset = [name for name in efforts if given.get(name) in ("default", "auto", "")]
        return given | dict.fromkeys(unset)

    def answer_options(self, effort: Effort | None = None) -> AnswerOptions:
        options, thinking = self.reasoning or ReasoningOptions(), self.thinking
        think = self.think
        switches = [
            thinking and thinking.type != "disabled",
            *(self.enable_thinking, options.enabled, think if isinstance(think, bool) else None),
        ]
        efforts = self.reasoning_effort, options.effort, effort, think
        budgets = [self.thinking_token_budget, self.thinking_budget_tokens, options.max_tokens]
        budgets += [self.reasoning_budget, self.thinking_budget]
        budgets.append(thinking.budget_tokens if thinking else None)
        is_hidden = options.exclude or (thinking and thinking.display == "omitted")
        return AnswerOptions(
            shows_reasoning=self.include_reasoning is not False and not is_hidden,
            thinks=next((each for each in switches if isinstance(each, bool)), None),
            effort=next((each for each in efforts if isinstance(each, str)), None),
            budget=next((each for each in budgets if each is not None and each >= 0), None),
        )
