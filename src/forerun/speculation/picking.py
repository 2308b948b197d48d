"""Picks a drafter's tokens as the request itself would, from logits that may be a shortlist's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.backends.chain import Picked
from forerun.backends.picks import NO_TOKEN, Pick
from forerun.sampling.sampler import Logits
from forerun.speculation.protocol import Context, Draft


@dataclass(eq=False)
class GrowingDraft:
    """Holds a draft that is being made, token by token."""

    context: Context
    limit: int
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    @property
    def newest(self) -> int:
        return (self.tokens or self.context.tokens)[-1]

    @property
    def is_worth_a_pass(self) -> bool:
        return self.context._goes_on(self.context, self.finished())

    def take(self, picks: Sequence[Picked]) -> None:
        """Adds the tokens that a backend has picked, up to any failure."""
        for token, chance in picks:
            if not 0 <= token < self.context._vocabulary:
                break
            self.tokens.append(token)
            self.confidences.append(chance)

    def finished(self) -> Draft:
        return Draft(self.tokens, self.confidences)


class Picker:
    """Adds tokens to drafts."""

    def __init__(self, ids: NDArray[np.int32] | None, vocabulary: int) -> None:
        """Takes the `ids` that the logits are of, if they are not of the whole vocabulary."""
        self._ids, self._kernels = ids, native.kernels()
        self._spread = np.full(vocabulary, -np.inf, np.float32)

    def for_backend(self, context: Context) -> Pick:
        """Returns how a backend picks a draft's first token. It takes the later ones alike, so
        their penalties do not count the draft's own.
        """
        pick = context._sampler.pick_after(context.tokens, context._index)
        if not pick.edits:
            return pick._replace(wants_chance=True)
        size, edits = len(self._spread), []
        ids = np.arange(size) if self._ids is None else self._ids
        places = np.full(max(size, context._vocabulary), -1)
        places[ids] = np.arange(len(ids))
        for edit in pick.edits:
            is_listed = (own := places[edit.tokens]) >= 0
            values = np.asarray(edit.values)[is_listed] if np.ndim(edit.values) else edit.values
            edits.append(edit._replace(tokens=own[is_listed], values=values))
        return pick._replace(edits=edits, wants_chance=True)

    def extend(
        self, draft: GrowingDraft, logits: Logits, top: int, confidence: float | None = None
    ) -> bool:
        """Adds a token, and says whether there is room for more. `top` is the argmax of the logits.

        The token's probability stands for its `confidence`, unless the drafter gives one.
        """
        ids, place, context = self._ids, top, draft.context
        if place != NO_TOKEN and not context._sampler.is_plain_argmax:
            if ids is None:
                place = context.pick(logits, draft.tokens)
            else:
                self._spread[ids] = logits
                token = context.pick(self._spread, draft.tokens)
                self._spread[ids] = -np.inf
                place = NO_TOKEN if token == NO_TOKEN else int((ids == token).argmax())
        if place == NO_TOKEN or not (scores := self._kernels.logprobs(logits, place, 0)):
            return False
        draft.tokens.append(place if ids is None else int(ids[place]))
        draft.confidences.append(math.exp(scores[0][1]) if confidence is None else confidence)
        return len(draft.tokens) < draft.limit
