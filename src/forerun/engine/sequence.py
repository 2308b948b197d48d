"""Defines a sequence: one sample of a request, as the scheduler and the engine work on it."""

from array import array
from collections.abc import Sequence as Tokens
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import Backend
from forerun.backends.picks import Pick
from forerun.cache.memory import SequenceMemory
from forerun.engine.completion import Completion
from forerun.engine.request import Request
from forerun.graph.graph import HIDDEN_STATE, LOGITS


class Sequence:
    """Holds a sample's tokens and memory. Running it means running the tokens not yet cached."""

    def __init__(
        self,
        request: Request,
        completion: Completion,
        memory: SequenceMemory,
        short_rope_limit: int,
        drafts_from_hidden_state: bool,
        backend: Backend,
    ) -> None:
        self.request, self.completion, self.memory = request, completion, memory
        self._short_rope_limit = short_rope_limit
        self.hidden_state: NDArray[np.float32] | None = None  # that gave the newest token
        scores_prompt = request.prompt_logprobs is not None and completion.index == 0
        self.num_scored = 1 if scores_prompt else len(request.prompt.tokens)  # of the prompt
        self.seconds = 0.0  # its share of the steps' time, if the engine speculates
        self.safe_until = 0  # Below this length, it need not make way for a short request again.
        self.outputs: set[str] = set()  # those of the graph that it needs beside the argmax
        has_logprobs = scores_prompt or request.params.logprobs is not None
        may_mask = completion.guide is not None and completion.guide.may_mask
        sampler = request.sampler
        draws = backend.runs_multi_step and sampler.has_no_filter and not may_mask
        # The backend picks its tokens, so no logits come to the host.
        self.is_picked = (backend.picks or draws) and not has_logprobs
        # A mask depends on a row's argmax and on the rows before it, so its pick follows the step.
        self.is_picked_later = self.is_picked and may_mask
        if not self.is_picked and (has_logprobs or may_mask or not sampler.is_plain_argmax):
            self.outputs.add(LOGITS)
        if drafts_from_hidden_state or request.wants_hidden_states or request.pooler:
            self.outputs.add(HIDDEN_STATE)

    @cached_property
    def tokens(self) -> "array[int]":
        """Returns its prompt and its output. A sample that waits in line needs no copy yet."""
        return array("i", self.request.prompt.tokens)

    @property
    def is_scoring(self) -> bool:
        return self.num_scored < len(self.request.prompt.tokens)

    @property
    def is_safe(self) -> bool:
        return len(self.tokens) < self.safe_until

    @property
    def ends_in_image(self) -> bool:
        images = self.request.prompt.images
        return bool(images) and images[-1].mark.end == len(self.tokens)

    def first_wanted(self) -> int:
        """Returns the first position whose results are still needed."""
        if pooler := self.request.pooler:
            return pooler.next_position
        return (self.num_scored if self.is_scoring else len(self.tokens)) - 1

    def picks(self, draft: Tokens[int]) -> list[Pick]:
        """Returns how to pick after its newest token and each drafted one. Argmaxes need none."""
        sampler, tokens, index = self.request.sampler, self.tokens, self.completion.index
        if sampler.is_plain_argmax or self.is_picked_later:
            return []
        first, counts = sampler.pick_after(tokens, index), range(1, len(draft) + 1)
        if sampler.is_steady(len(tokens)):
            return [first, *(first._replace(position=len(tokens) + n) for n in counts)]
        return [first, *(sampler.pick_after(tokens + array("i", draft[:n]), index) for n in counts)]

    def must_switch_rope(self) -> bool:
        """Says whether the next logits lie past the context of LongRoPE's short factors."""
        return not self.memory.uses_long_rope and self.first_wanted() >= self._short_rope_limit

    def runnable(self, length: int) -> int:
        """Returns how many of the first `length` positions its present RoPE factors can serve."""
        return length if self.memory.uses_long_rope else min(length, self._short_rope_limit)

    def num_pending(self) -> int:
        """Returns how many of its tokens can run next. A bidirectional span runs alone."""
        cached, end = self.memory.num_cached, self.runnable(len(self.tokens))
        for first, last in self.request.prompt.bidirectional_spans:
            if cached < last:
                return min(end, first if cached < first else last) - cached
        return end - cached

    def is_at_bidirectional_span(self) -> bool:
        """Says whether its pending tokens must all run in one step."""
        cached = self.memory.num_cached
        spans = self.request.prompt.bidirectional_spans
        return any(first <= cached < last for first, last in spans)
