"""Drafts with a speculator, which picks with the request's own noise."""

from collections.abc import Sequence

import numpy as np

from forerun.runner.speculator import SpeculatorRunner
from forerun.speculation.picking import GrowingDraft, Picker
from forerun.speculation.protocol import Context, Draft, Proposer

# Once a draft is this unlikely to be right so far, a further token is not worth a pass.
UNSURE_BELOW = 0.4


class SpeculatorProposer(Proposer):
    """Drafts from each context's hidden state, and so keeps nothing between steps."""

    def __init__(self, runner: SpeculatorRunner, stops_when_unsure: bool) -> None:
        self.runner, model = runner, runner.model
        unsure_below = UNSURE_BELOW if stops_when_unsure else 0
        self._picker = Picker(model.checkpoint.shortlist, model.shape.vocabulary, unsure_below)

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        active = drafts = list(map(GrowingDraft, contexts, limits))
        states = self.runner.first_states(np.array([each._hidden_state for each in contexts]))
        for step in range(self.runner.model.shape.steps):
            result = self.runner.run(step, [each.newest for each in active], states)
            goes_on = map(self._picker.extend, active, result.logits, result.argmax_ids)
            if not (going := [row for row, each in enumerate(goes_on) if each]):
                break
            active, states = [active[row] for row in going], self.runner.next_states(result, going)
        return [each.finished() for each in drafts]
