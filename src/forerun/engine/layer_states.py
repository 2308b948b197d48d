"""Hands a step's layer states to the drafter or the trainer that reads them."""

from typing import NamedTuple

from forerun.backends.step import Step, StepResult
from forerun.engine.scheduler import Batch
from forerun.engine.sequence import Sequence
from forerun.graph.graph import LAYER_STATES
from forerun.runner.layer_states import LayerStates, StateReader


class StateRequest(NamedTuple):
    """A StateRequest is what a reader wants of one step."""

    reader: StateReader
    wanted: list[Sequence | None]  # by span

    @classmethod
    def of(cls, reader: StateReader, batch: Batch) -> "StateRequest | None":
        wanted: list[Sequence | None] = []
        for each, rows in batch.rows.items():
            left = each.completion.max_tokens - len(each.completion.token_ids)
            wanted.append(each if reader.wants(each.memory, rows, len(each.tokens), left) else None)
        return cls(reader, wanted) if any(wanted) else None

    def added_to(self, step: Step) -> Step:
        return step._replace(outputs={*step.outputs, LAYER_STATES}, layers=self.reader.layers)

    def deliver(self, step: Step, result: StepResult) -> None:
        """Gives the reader the rows that stand, once the step's tokens are committed."""
        states, first_row = [], 0
        for each, span in zip(self.wanted, step.spans, strict=True):
            if each and (count := each.memory.num_cached - span.start):
                rows = result.outputs[LAYER_STATES][first_row : first_row + count]
                states.append(LayerStates(each.request, each.memory, each.tokens, span.start, rows))
            first_row += len(span.tokens)
        self.reader.read(states)
