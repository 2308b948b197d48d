"""Defines the results that a caller gets back. docs/api.md describes the fields."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Pooled = TypeVar("Pooled")


@dataclass
class Logprob:
    """Holds a token's log-probability, its rank and its text."""

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(frozen=True)
class SpecDecodeMetrics:
    """Counts a sample's drafts, their tokens, and those that were accepted."""

    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


@dataclass
class CompletionOutput:
    """Holds the output of one sample, or a piece of it in a stream."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None
    spec_decode_metrics: SpecDecodeMetrics | None = None
    message: dict[str, Any] | None = None  # of a chat, once the sample has ended
    num_reasoning_tokens: int = 0  # so far
    # This is `text` with the special tokens that mark a chat's reasoning and calls.
    _raw_text: str = field(default="", repr=False, compare=False)
    # These are the ranges of `_raw_text` that accepted draft tokens wrote.
    _drafted: list[tuple[int, int]] = field(default_factory=list, repr=False, compare=False)
    # These are the hidden states that gave each token, if the request asked for them.
    _hidden_states: list[Any] = field(default_factory=list, repr=False, compare=False)
    _error: ValueError | None = field(default=None, repr=False, compare=False)  # that ended it

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Holds a request's times and its count of tokens.

    `arrival_time` is from time.time(), and each `_ts` from time.perf_counter().
    """

    arrival_time: float
    queued_ts: float
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0
    num_generation_tokens: int = 0


@dataclass
class RequestOutput:
    """Holds a request's prompt and the outputs of its samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    """Holds the tokens of a text or a pair, and its embedding, score or classes."""

    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass
class BeamSearchSequence:
    """Holds one beam, whose tokens and text include the prompt."""

    tokens: list[int]
    text: str
    cum_logprob: float
    finish_reason: str


@dataclass
class BeamSearchOutput:
    """Holds the beams of one prompt, the best first."""

    sequences: list[BeamSearchSequence]


@dataclass
class Metric:
    name: str
    value: float
