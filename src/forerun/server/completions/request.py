"""Defines the body of /v1/completions, and what it shares with that of chat completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import model_validator

from forerun.errors import ParameterError
from forerun.sampling.structured import StructuredOutputsParams
from forerun.server.bodies import Alternatives, Generation, InPieces, Open, TokenIds
from forerun.server.formats import ResponseFormat


class StreamOptions(Open):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesRequest(Generation):
    """Holds the fields of the two routes whose answers are choices."""

    stream_options: StreamOptions | None = None
    echo: bool | None = None
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    n_probs: Alternatives | None = None  # llama-server's

    def structure(self) -> StructuredOutputsParams | None:
        """Returns what `response_format` asks for, once the other fields have been checked."""
        if self.best_of not in (None, self.n or 1):
            raise ParameterError("best_of is not supported, unless it equals n", "best_of")
        format = self.response_format
        structure = format.structure("response_format") if format else None
        if structure and self.structured_outputs is not None:
            raise ParameterError(
                "response_format and structured_outputs cannot both be set", "response_format"
            )
        return structure


class CompletionRequest(ChoicesRequest):
    prompt: str | TokenIds | Annotated[list[str], InPieces] | Annotated[list[TokenIds], InPieces]
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True
    suffix: str | None = None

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
