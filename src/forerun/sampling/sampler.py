"""Picks a token from a row of logits.

A pick is a pure function of the logits, the tokens before it and the seed. Its sums and its noise
are the native core's, so it is the same everywhere.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.backends.picks import Change, Edit, Pick
from forerun.sampling.params import GREEDY_BELOW, SamplingParams

if TYPE_CHECKING:
    from forerun._core import Isa

Logits = NDArray[np.float32]


class Bans(NamedTuple):
    """Holds the tokens that a model itself rules out, whatever a request asks for."""

    always: tuple[int, ...] = ()
    at_first: tuple[int, ...] = ()  # as a sample's first token
    runs: tuple[tuple[int, ...], ...] = ()  # None is completed, even if the prompt has begun it.

    def after(self, tokens: Sequence[int], num_output: int) -> list[int]:
        """Returns those that may not follow `tokens`, whose last `num_output` are the sample's."""
        ends = [last for *lead, last in self.runs if not lead or list(tokens[-len(lead) :]) == lead]
        return [*self.always, *(() if num_output else self.at_first), *ends]


NO_BANS = Bans()


class Sampler:
    """Picks the tokens of all samples of one request."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        num_prompt: int,
        ending_tokens: Collection[int] = (),
        banned_runs: Collection[Sequence[int]] = (),
        bans: Bans = NO_BANS,
    ) -> None:
        """Builds the tables that adjust the logits.

        `ending_tokens` are held off until min_tokens. No banned run is ever completed.
        """
        self._params, self._seed, self._num_prompt = params, seed % (1 << 64), num_prompt
        self._ending_tokens, self._bans = list(ending_tokens), bans
        self._banned_runs = [(list(run[:-1]), run[-1]) for run in banned_runs]
        self._allowed = np.array(params.allowed_token_ids or (), np.intp)
        biases = params.logit_bias or {}
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._counts_tokens = bool(params.frequency_penalty or params.presence_penalty)
        self._adjusts = bool(
            biases
            or banned_runs
            or any(bans)
            or params.allowed_token_ids
            or params.min_tokens
            or params.repetition_penalty != 1
            or self._counts_tokens
        )
        self._is_greedy = params.temperature < GREEDY_BELOW
        self.is_plain_argmax = self._is_greedy and not self._adjusts
        filters = params.min_p or params.top_k > 0 or params.top_p < 1
        self.has_no_filter = not self._adjusts and (self._is_greedy or not filters)
        is_penalized = self._counts_tokens or params.repetition_penalty != 1
        self._reads_tokens = bool(is_penalized or banned_runs or bans.runs)

    def for_request(self, seed: int, num_prompt: int) -> Sampler:
        """Returns a sampler with another seed and prompt, which shares this one's tables."""
        other = copy.copy(self)
        other._seed, other._num_prompt = seed % (1 << 64), num_prompt
        return other

    def is_steady(self, length: int) -> bool:
        """Says whether only the noise tells apart its picks after `length` tokens and more."""
        return not self._reads_tokens and length - self._num_prompt >= (
            self._params.min_tokens or 1
        )

    def pick_after(
        self, tokens: Sequence[int], sample_index: int, allowed: NDArray[np.bool_] | None = None
    ) -> Pick:
        """Returns the way to pick the token that follows `tokens`."""
        params, edits = self._params, list(self._edits(tokens)) if self._adjusts else ()
        temperature = 0 if self._is_greedy else params.temperature
        filters = params.min_p, params.top_k, params.top_p
        return Pick(self._seed, sample_index, len(tokens), temperature, *filters, edits, allowed)

    @cached_property
    def _kernels(self) -> Isa:
        return native.kernels()

    def pick(self, logits: Logits, tokens: Sequence[int], sample_index: int) -> int:
        """Returns the token that follows `tokens`, or NO_TOKEN. The logits are left as they are."""
        return self.follow(self.pick_after(tokens, sample_index), logits)

    def follow(self, pick: Pick, raw: Logits) -> int:
        return pick.token_of(raw, self._kernels)

    def logprobs(self, logits: Logits, token: int, top: int) -> list[tuple[int, float, int]]:
        """Returns (token, logprob, rank) of `token`, then of the `top` best, or all for -1."""
        count = len(logits) if top < 0 else min(top, len(logits))
        return self._kernels.logprobs(logits, token, count)

    def _edits(self, tokens: Sequence[int]) -> Iterator[Edit]:
        params = self._params
        num_output = len(tokens) - self._num_prompt
        if len(self._allowed):
            yield Edit(Change.KEEP_ONLY, self._allowed)
        banned = self._bans.after(tokens, num_output)
        for lead, last in self._banned_runs:
            if len(lead) <= num_output and list(tokens[len(tokens) - len(lead) :]) == lead:
                banned.append(last)
        if num_output < params.min_tokens:
            banned += self._ending_tokens
        if banned:
            yield Edit(Change.BAN, np.array(banned, np.intp))
        if len(self._biased):
            yield Edit(Change.ADD, self._biased, self._biases)
        if not (last := params.repeat_last_n):
            return
        if params.repetition_penalty != 1:
            penalty, latest = np.float32(params.repetition_penalty), tokens[-last:]
            yield Edit(Change.PENALIZE, np.array(latest if last > 0 else tokens, np.intp), penalty)
        if self._counts_tokens and (counted := last if last > 0 else num_output):
            seen, counts = np.unique(np.array(tokens[-counted:]), return_counts=True)
            if penalty := np.float32(params.frequency_penalty):
                yield Edit(Change.ADD, seen, counts.astype(np.float32) * -penalty)
            if penalty := np.float32(params.presence_penalty):
                yield Edit(Change.ADD, seen, -penalty)
