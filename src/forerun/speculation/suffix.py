"""Implements suffix decoding, which drafts what usually followed the sequence's last tokens.

It looks in the sequence itself and in past outputs.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from forerun import native
from forerun.config.speculative import SpeculativeConfig
from forerun.speculation.protocol import Context, Draft, Proposer

if TYPE_CHECKING:
    from forerun._core import SuffixIndex

MOST_PAST_TOKENS = 1 << 19
MOST_SALTS = 64
END_OF_OUTPUT = -1


class _Past(NamedTuple):
    """Holds the outputs of one salt."""

    tokens: SuffixIndex
    lengths: deque[int]  # oldest first


class SuffixProposer(Proposer):
    def __init__(self, config: SpeculativeConfig) -> None:
        self._depth = config.suffix_decoding_max_tree_depth
        self._most_outputs = config.suffix_decoding_max_cached_requests
        factor = config.suffix_decoding_max_spec_factor
        self._bounds = factor, config.suffix_decoding_min_token_prob
        self._own: dict[Context, SuffixIndex] = {}
        self.reset()

    def reset(self) -> None:
        self.pasts: dict[str | None, _Past] = {}  # by salt, the least lately used first
        self._nothing: SuffixIndex = native.core().SuffixIndex()

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        return list(map(self._draft, contexts, limits))

    def release(self, context: Context) -> None:
        self._own.pop(context, None)
        output = [*context.tokens[context.num_prompt_tokens :], END_OF_OUTPUT]
        salt = context.cache_salt or None
        past = self.pasts.pop(salt, None) or _Past(native.core().SuffixIndex(), deque())
        self.pasts[salt] = past
        past.tokens.extend(output)
        past.lengths.append(len(output))
        while len(self.pasts) > 1 and (
            len(self.pasts) > MOST_SALTS
            or sum(len(each.tokens) for each in self.pasts.values()) > MOST_PAST_TOKENS
        ):
            del self.pasts[next(iter(self.pasts))]
        while len(past.lengths) > self._most_outputs or len(past.tokens) > MOST_PAST_TOKENS:
            past.tokens.drop_oldest(past.lengths.popleft())

    def _draft(self, context: Context, limit: int) -> Draft:
        own = self._own.get(context)
        if own is None:
            own = self._own[context] = native.core().SuffixIndex()
        own.extend(context.tokens[len(own) :])
        past = self.pasts.get(context.cache_salt or None)
        others = past.tokens if past else self._nothing
        return Draft(*own.continuation(others, self._depth, limit, *self._bounds))
