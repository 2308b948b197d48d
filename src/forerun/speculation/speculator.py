"""Drafts with a speculator, which picks with the request's own noise."""

import math
from collections.abc import Sequence

import numpy as np

from forerun import native
from forerun.runner.speculator import SpeculatorRunner
from forerun.sampling.sampler import NO_TOKEN, Logits
from forerun.speculation.protocol import Context, Draft, Proposer

# Once a draft is this unlikely to be right so far, a further token is not worth a pass.
UNSURE_BELOW = 0.4


class SpeculatorProposer(Proposer):
    """Drafts from each context's hidden state, and so keeps nothing between steps."""

    def __init__(self, runner: SpeculatorRunner, stops_when_unsure: bool) -> None:
        self.runner, self._kernels = runner, native.kernels()
        self._unsure_below = UNSURE_BELOW if stops_when_unsure else 0
        self._shortlist = runner.model.checkpoint.shortlist
        self._spread = np.full(runner.model.shape.vocabulary, -np.inf, np.float32)

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        tokens: list[list[int]] = [[] for _ in contexts]
        confidences: list[list[float]] = [[] for _ in contexts]
        active = list(range(len(contexts)))
        states = self.runner.first_states(np.array([each._hidden_state for each in contexts]))
        for step in range(self.runner.model.shape.steps):
            newest = [(tokens[index] or contexts[index].tokens)[-1] for index in active]
            result = self.runner.run(step, newest, states)
            going = []
            for row, index in enumerate(active):
                token, confidence = self._pick(
                    contexts[index], result.logits[row], result.argmax_ids[row], tokens[index]
                )
                if token != NO_TOKEN:
                    tokens[index].append(token)
                    confidences[index].append(confidence)
                    is_sure = math.prod(confidences[index]) >= self._unsure_below
                    if is_sure and len(tokens[index]) < limits[index]:
                        going.append(row)
            if not going:
                break
            active, states = [active[row] for row in going], self.runner.next_states(result, going)
        return list(map(Draft, tokens, confidences))

    def _pick(
        self, context: Context, logits: Logits, top: int, drafted: list[int]
    ) -> tuple[int, float]:
        """Returns the token and its probability. `top` is the argmax of the logits."""
        shortlist, place = self._shortlist, top
        if place != NO_TOKEN and not context._sampler.is_plain_argmax:
            if shortlist is None:
                place = context.pick(logits, drafted)
            else:
                self._spread[shortlist] = logits
                token = context.pick(self._spread, drafted)
                place = NO_TOKEN if token == NO_TOKEN else int(shortlist.searchsorted(token))
        if place == NO_TOKEN:
            return NO_TOKEN, 0
        probability = math.exp(self._kernels.logprobs(logits, place, 0)[0][1])
        return place if shortlist is None else int(shortlist[place]), probability
