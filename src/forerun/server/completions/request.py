"""Defines the body of /v1/completions, and what it shares with that of chat completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from forerun.errors import ParameterError
from forerun.sampling.structured import StructuredOutputsParams
from forerun.server.bodies import Alternatives, Generation, InPieces, Open, TokenIds
from forerun.server.conversation import json_structure
from forerun.settings import LARGEST_SIZE


class StreamOptions(Open):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Open):
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Open):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChoicesRequest(Generation):
    """Holds the fields of the two routes whose answers are choices."""

    stream_options: StreamOptions | None = None
    echo: bool | None = None
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    n_probs: Alternatives | None = None  # llama-server's

    @model_validator(mode="before")
    @classmethod
    def _from_llama_server(cls, given: Any) -> Any:
        """Gives llama-server's fields their usual names. A usual one that is set comes first."""
        if not isinstance(given, dict):
            return given
        limit = LARGEST_SIZE if given.get("n_predict") == -1 else given.get("n_predict")
        usual = {"max_tokens": limit, "repetition_penalty": given.get("repeat_penalty")}
        kinds = {"grammar": given.get("grammar") or None, "json": given.get("json_schema")}
        if structure := {kind: value for kind, value in kinds.items() if value is not None}:
            if given.get("structured_outputs"):
                raise ValueError("structured_outputs cannot be set beside grammar or json_schema")
            usual["structured_outputs"] = structure
        return given | {name: value for name, value in usual.items() if given.get(name) is None}

    def structure(self) -> StructuredOutputsParams | None:
        """Returns what `response_format` asks for, once the other fields have been checked."""
        if self.best_of not in (None, self.n or 1):
            raise ParameterError("best_of is not supported, unless it equals n", "best_of")
        format = self.response_format
        if format is None or format.type == "text":
            return None
        if self.structured_outputs is not None:
            raise ParameterError(
                "response_format and structured_outputs cannot both be set", "response_format"
            )
        if format.type == "json_object":
            return json_structure({"type": "object"}, is_strict=True)
        if format.json_schema is None or format.json_schema.schema_ is None:
            raise ParameterError(
                "response_format needs a json_schema that has a schema", "response_format"
            )
        return json_structure(format.json_schema.schema_, format.json_schema.strict)


class CompletionRequest(ChoicesRequest):
    prompt: str | TokenIds | Annotated[list[str], InPieces] | Annotated[list[TokenIds], InPieces]
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _take_n_probs(self) -> "CompletionRequest":
        if self.n_probs and self.logprobs is None:
            self.logprobs = self.n_probs
        return self

    @property
    def prompts(self) -> Sequence[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt

    def sampling(self) -> dict[str, Any]:
        """Returns the fields of SamplingParams that follow from this route's own."""
        own: dict[str, Any] = {"logprobs": self.logprobs}
        if self.echo and self.logprobs is not None:
            own["prompt_logprobs"] = self.logprobs
        if self.echo and self.max_tokens == 0:  # Only the prompt is scored; the token is dropped.
            own["max_tokens"] = 1
        if structure := self.structure():
            own["structured_outputs"] = structure
        return own
