"""A request, and the sequences (one for each sample) that the engine works on for it."""

from __future__ import annotations

import time
from array import array
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from forerun.engine.completion import Completion
from forerun.outputs import Logprob, RequestMetrics, RequestOutput
from forerun.runner.table import PageTable
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]
    salt: str | None = None  # Only prompts with the same one share caches.


@dataclass(eq=False)
class Request:
    id: str
    prompt: Prompt
    params: SamplingParams
    sampler: Sampler
    completions: list[Completion]
    # A beam continues an earlier request by one token, so it reuses even a partly filled page.
    is_beam: bool = False
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int | None = None
    metrics: RequestMetrics = field(
        default_factory=lambda: RequestMetrics(time.time(), time.perf_counter())
    )

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    def take(self) -> RequestOutput:
        """All output that is new since the last call."""
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.tokens,
            prompt_logprobs=self.prompt_logprobs,
            outputs=[completion.take() for completion in self.completions],
            finished=self.finished,
            num_cached_tokens=self.num_cached_tokens or 0,
            metrics=replace(self.metrics),
        )


class Sequence:
    """Its tokens, and how many of them are cached. Running it means running the rest."""

    def __init__(
        self, request: Request, completion: Completion, table: PageTable, short_rope_limit: int
    ) -> None:
        self.request, self.completion, self.table = request, completion, table
        self._short_rope_limit = short_rope_limit
        self.tokens = array("i", request.prompt.tokens)
        scores_prompt = request.prompt_logprobs is not None and completion.index == 0
        self.num_scored = 1 if scores_prompt else len(self.tokens)  # of the prompt's tokens
        self.wants_logits = (
            scores_prompt
            or request.params.logprobs is not None
            or not request.sampler.is_plain_argmax
        )

    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""
        if self.num_scored < len(self.request.prompt.tokens):
            return self.num_scored - 1
        return len(self.tokens) - 1

    def must_switch_rope(self) -> bool:
        """Says whether the next logits lie past the context of LongRoPE's short factors."""
        return not self.table.uses_long_rope and self.first_wanted() >= self._short_rope_limit

    def runnable(self, length: int) -> int:
        """Returns how many of the first `length` positions its present RoPE factors can serve."""
        return length if self.table.uses_long_rope else min(length, self._short_rope_limit)

    def num_pending(self) -> int:
        """Returns how many tokens a step could run for it."""
        return self.runnable(len(self.tokens)) - self.table.num_cached
