"""Defines a request: a prompt that has passed its checks, and a completion for each sample."""

import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.chat.answering import AnswerPlan
from forerun.chat.turn import Turn
from forerun.engine.completion import Completion
from forerun.engine.images import PlacedPiece
from forerun.engine.pooler import Pooler
from forerun.graph.lora import Adapter
from forerun.graph.weights import Range
from forerun.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler


class Prompt(NamedTuple):
    """Holds a prompt's tokens, and its text if that is known."""

    text: str | None
    tokens: list[int]
    salt: str | None = None  # Only prompts with the same one share caches.
    adapter: Adapter | None = None
    token_types: Sequence[int] = ()  # for an encoder; without them, all are 0
    bidirectional_spans: Sequence[Range] = ()  # Each one's tokens see each other, in one step.
    images: Sequence[PlacedPiece] = ()  # in order of position


@dataclass(eq=False)
class Request:
    """Holds a checked prompt, its sampling parameters, and a completion for each sample."""

    id: str
    prompt: Prompt
    params: SamplingParams
    sampler: Sampler
    completions: list[Completion]
    caller: Hashable  # The scheduler shares the batch out evenly among callers.
    is_streamed: bool = False  # It gets an update for each token, and not one at its end.
    wants_hidden_states: bool = False  # Its updates have the state that gave each token.
    # A beam continues an earlier request by one token, so it reuses even a partly filled page.
    is_beam: bool = False
    pooler: Pooler | None = None  # With one, it ends once that has its result, with no token.
    plan: AnswerPlan | None = None  # of a chat
    wants_message: bool = False  # Each sample's last output has it, parsed by the plan.
    num_cached_tokens: int | None = None
    metrics: RequestMetrics = field(
        default_factory=lambda: RequestMetrics(time.time(), time.perf_counter())
    )

    def __post_init__(self) -> None:
        self.num_unfinished = len(self.completions)
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = (
            None if self.params.prompt_logprobs is None else [None]
        )

    def new_turn(self) -> Turn:
        """Returns a reader for the `_raw_text` of one of a chat's samples."""
        guide = self.completions[0].guide
        assert self.plan and guide
        return self.plan.new_turn(guide.may_reason)

    def pooled(self) -> NDArray[np.float32]:
        """Returns the embedding or the score of a request that has ended, or raises its error."""
        if error := self.completions[0].error:
            raise error
        assert self.pooler and self.pooler.result is not None
        return self.pooler.result

    def take(self, completions: Iterable[Completion]) -> RequestOutput:
        """Returns what is new in these of its completions since they were last taken."""
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.tokens,
            prompt_logprobs=self.prompt_logprobs,
            outputs=list(map(self._take, completions)),
            finished=not self.num_unfinished,
            num_cached_tokens=self.num_cached_tokens or 0,
            metrics=RequestMetrics(**vars(self.metrics)),
        )

    def _take(self, completion: Completion) -> CompletionOutput:
        output = completion.take()
        if self.wants_message and output.finished():
            turn = self.new_turn()
            turn.feed(completion.text, output.finish_reason)
            output.message = turn.message(f"{self.prompt.tokens} {output.index}")
        return output


class Update(NamedTuple):
    """Holds what is new for a request. Of a streamed one, it has only the samples that advanced."""

    request: Request
    output: RequestOutput
