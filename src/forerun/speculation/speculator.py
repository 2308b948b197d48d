"""Drafts with a speculator, which picks with the request's own noise."""

from collections.abc import Sequence

import numpy as np

from forerun.speculation.drafters.speculator import SpeculatorRunner
from forerun.speculation.picking import GrowingDraft, Picker
from forerun.speculation.protocol import Context, Draft, Proposer


class SpeculatorProposer(Proposer):
    """Drafts from each context's hidden state, and so keeps nothing between steps."""

    def __init__(self, runner: SpeculatorRunner) -> None:
        self.runner, model = runner, runner.model
        self._picker = Picker(model.checkpoint.shortlist, model.shape.vocabulary)

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        active = drafts = list(map(GrowingDraft, contexts, limits))
        states = self.runner.first_states(np.array([each._hidden_state for each in contexts]))
        for step in range(self.runner.model.shape.steps):
            result = self.runner.run(step, [each.newest for each in active], states)
            has_room = map(self._picker.extend, active, result.logits, result.argmax_ids)
            kept = [
                row for row, fits in enumerate(has_room) if fits and active[row].is_worth_a_pass
            ]
            if not kept:
                break
            active, states = [active[row] for row in kept], self.runner.next_states(result, kept)
        return [each.finished() for each in drafts]
