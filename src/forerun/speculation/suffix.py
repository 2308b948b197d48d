"""Suffix decoding: the usual continuation of the sequence's end, in itself and in past outputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from forerun import native
from forerun.config.speculative import SpeculativeConfig
from forerun.speculation.protocol import Context, Draft, Proposer

if TYPE_CHECKING:
    from forerun._core import SuffixIndex

MOST_PAST_TOKENS = 1 << 19
END_OF_OUTPUT = -1


class SuffixProposer(Proposer):
    def __init__(self, config: SpeculativeConfig) -> None:
        self._depth = config.suffix_decoding_max_tree_depth
        self._most_outputs = config.suffix_decoding_max_cached_requests
        self._bounds = (
            config.suffix_decoding_max_spec_factor,
            config.suffix_decoding_min_token_prob,
        )
        self._own: dict[Context, SuffixIndex] = {}
        self.reset()

    def reset(self) -> None:
        self.past: SuffixIndex = native.core().SuffixIndex()
        self._past_lengths: deque[int] = deque()  # oldest first

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        return list(map(self._draft, contexts, limits))

    def release(self, context: Context) -> None:
        self._own.pop(context, None)
        output = [*context.tokens[context.num_prompt_tokens :], END_OF_OUTPUT]
        self.past.extend(output)
        self._past_lengths.append(len(output))
        while len(self._past_lengths) > self._most_outputs or len(self.past) > MOST_PAST_TOKENS:
            self.past.drop_oldest(self._past_lengths.popleft())

    def _draft(self, context: Context, limit: int) -> Draft:
        own = self._own.get(context)
        if own is None:
            own = self._own[context] = native.core().SuffixIndex()
        own.extend(context.tokens[len(own) :])
        return Draft(*own.continuation(self.past, self._depth, limit, *self._bounds))
