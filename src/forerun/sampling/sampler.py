"""Picks a token from a row of logits.

A pick is a pure function of the logits, the tokens before it and the seed. The NumPy steps here are
single IEEE operations, which give the same bits everywhere; sums and noise are the native core's.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.sampling.params import GREEDY_BELOW, SamplingParams

if TYPE_CHECKING:
    from forerun._core import Isa

Logits = NDArray[np.float32]
NO_TOKEN = -1  # The logits hold NaN, or every token is ruled out.


def _scramble(bits: int) -> int:
    """Hashes 64 bits, as csrc/sampling/noise.h does."""
    bits = (bits + 0x9E3779B97F4A7C15) % (1 << 64)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % (1 << 64)
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % (1 << 64)
    return bits ^ bits >> 31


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

    def for_request(self, seed: int, num_prompt: int) -> Sampler:
        """Returns a sampler with another seed and prompt, which shares this one's tables."""
        other = copy.copy(self)
        other._seed, other._num_prompt = seed % (1 << 64), num_prompt
        return other

    def draw(self, sample_index: int) -> tuple[int, float] | None:
        """Returns the noise's key and 1 / temperature, if a pick depends on nothing else."""
        params = self._params
        if self._is_greedy or self._adjusts or params.min_p or params.top_k > 0 or params.top_p < 1:
            return None
        return _scramble(_scramble(self._seed) ^ sample_index), 1 / min(params.temperature, 1e30)

    @cached_property
    def _kernels(self) -> Isa:
        return native.kernels()

    def pick(self, logits: Logits, tokens: Sequence[int], sample_index: int) -> int:
        """Returns the token that follows `tokens`, or NO_TOKEN. The logits are left as they are."""
        if self._adjusts:
            logits = self._adjusted(logits, tokens)
        if self._is_greedy:
            return self._kernels.argmax(logits)
        params = self._params
        filters = params.min_p, min(params.top_k, len(logits)), params.top_p
        noise = self._seed, sample_index, len(tokens)
        return self._kernels.sample(logits, params.temperature, *filters, *noise)

    def logprobs(self, logits: Logits, token: int, top: int) -> list[tuple[int, float, int]]:
        """Returns (token, logprob, rank) of `token`, then of the `top` best, or all for -1."""
        count = len(logits) if top < 0 else min(top, len(logits))
        return self._kernels.logprobs(logits, token, count)

    def _adjusted(self, raw: Logits, tokens: Sequence[int]) -> Logits:
        params = self._params
        num_output = len(tokens) - self._num_prompt
        if len(self._allowed):
            logits = np.full_like(raw, -np.inf)
            logits[self._allowed] = raw[self._allowed]
        else:
            logits = raw.copy()
        if banned := self._bans.after(tokens, num_output):
            logits[banned] = -np.inf
        for lead, last in self._banned_runs:
            if len(lead) <= num_output and list(tokens[len(tokens) - len(lead) :]) == lead:
                logits[last] = -np.inf
        if num_output < params.min_tokens:
            logits[self._ending_tokens] = -np.inf
        if len(self._biased):
            logits[self._biased] += self._biases
        if params.repetition_penalty != 1:
            seen, penalty = np.array(tokens, np.intp), np.float32(params.repetition_penalty)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if self._counts_tokens and num_output:
            seen, counts = np.unique(np.array(tokens[self._num_prompt :]), return_counts=True)
            logits[seen] -= counts.astype(np.float32) * np.float32(params.frequency_penalty)
            logits[seen] -= np.float32(params.presence_penalty)
        return logits
