"""Drafts with a speculator, which picks with the request's own noise."""

from collections.abc import Sequence

import numpy as np

from forerun.backends.chain import run_ahead
from forerun.backends.step import NamedRows, Span, Step
from forerun.speculation.drafters.speculator import SpeculatorRunner
from forerun.speculation.picking import GrowingDraft, Picker
from forerun.speculation.protocol import Context, Draft, Proposer


class SpeculatorProposer(Proposer):
    """Drafts from each context's hidden state, and so keeps nothing between steps."""

    def __init__(self, runner: SpeculatorRunner) -> None:
        self.runner, model = runner, runner.model
        self._picker = Picker(runner.ids, model.shape.vocabulary)

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        drafts, first = list(map(GrowingDraft, contexts, limits)), self.runner.in_order[0]
        if first.picks:
            for begin in range(0, len(drafts), first.kept_rows):
                self._run_ahead(drafts[begin : begin + first.kept_rows])
        else:
            self._run_in_turn(drafts)
        return [each.finished() for each in drafts]

    def _first_states(self, drafts: list[GrowingDraft]) -> NamedRows:
        return self.runner.first_states(np.array([each.context._hidden_state for each in drafts]))

    def _run_ahead(self, drafts: list[GrowingDraft]) -> None:
        spans = [
            Span((each.newest,), 0, (), 1, picks=[self._picker.for_backend(each.context)])
            for each in drafts
        ]
        step = Step(tuple(spans), inputs=self._first_states(drafts))
        found = run_ahead(step, self.runner.in_order, [each.limit for each in drafts])
        for draft, picks in zip(drafts, found, strict=True):
            draft.take(picks)

    def _run_in_turn(self, active: list[GrowingDraft]) -> None:
        states = self._first_states(active)
        for step in range(self.runner.model.shape.steps):
            result = self.runner.run(step, [each.newest for each in active], states)
            has_room = map(self._picker.extend, active, result.logits, result.argmax_ids)
            kept = [
                row for row, fits in enumerate(has_room) if fits and active[row].is_worth_a_pass
            ]
            if not kept:
                break
            active, states = [active[row] for row in kept], self.runner.next_states(result, kept)
