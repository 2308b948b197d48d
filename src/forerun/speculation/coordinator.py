"""Defines all that the engine sees of speculation: drafts before a step, and its outcome after."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from forerun.speculation.controller import Controller
from forerun.speculation.costs import StepCosts
from forerun.speculation.protocol import Context, Draft, Verdict
from forerun.speculation.source import Source

# A model is not asked where a cheaper draft is expected to give this number of tokens.
GOOD_ENOUGH = 2.0
NEXT_RATE = 0.75  # A model's next token is about this likely to be right, if those before it are.


class Outcome(NamedTuple):
    """An Outcome is what one step gave for one sequence."""

    committed: Sequence[int]
    verdict: Verdict | None  # if a draft ran


class Coordinator:
    """Asks the proposers for drafts, chooses those to run, and learns from each step's outcome."""

    def __init__(
        self, sources: list[Source], longest: int, adaptive: bool, max_rows: int, costs: StepCosts
    ) -> None:
        self.sources, self.controller = sources, Controller(costs)
        self.longest, self._adaptive, self._max_rows = longest, adaptive, max_rows
        self.clock = time.perf_counter
        self._offers: list[tuple[Source, Context, Draft]] = []
        self._drafting_seconds: float | None = None  # None if the step was not priced

    def draft(
        self,
        rooms: Mapping[Context, int],
        rows: int,
        forced: Mapping[Context, Sequence[int]] | None = None,
    ) -> dict[Context, Sequence[int]]:
        """Returns the draft that each sequence runs in the next step, if it has one.

        `rooms` has the longest draft that each decoding sequence can take, and `rows` the rows of
        the step without drafts. What a grammar has `forced` is sure, and no proposer is asked.
        """
        self._offers, self._drafting_seconds = [], None
        # The first step runs plain: until one is timed, nothing has a price.
        if (
            not rooms
            or rows >= self._max_rows
            or (self._adaptive and not self.controller.costs.is_known)
        ):
            return {}
        self.controller.begin(rows, len(rooms))
        self._drafting_seconds = 0.0
        if self._adaptive and self.controller.wants_plain_step and not forced:
            return {}
        best: dict[Context, tuple[list[float], Draft]] = {}
        if forced:
            best = {context: ([1.0] * len(each), Draft(each)) for context, each in forced.items()}
            rooms = {context: room for context, room in rooms.items() if context not in forced}
        for source in self.sources:
            if source.is_a_model and best:
                sure = {c for c, (chances, _) in best.items() if sum(chances) >= GOOD_ENOUGH}
                rooms = {context: room for context, room in rooms.items() if context not in sure}
            if not rooms:
                break
            for context, chances, draft in self._ask(source, rooms, self._max_rows - rows):
                if context not in best or sum(chances) > sum(best[context][0]):
                    best[context] = chances, draft
        if not best:
            return {}
        lengths = self.controller.lengths([each for each, _ in best.values()], not self._adaptive)
        chosen = zip(best.items(), lengths, strict=True)
        return {context: draft.tokens[:n] for (context, (_, draft)), n in chosen if n}

    def _ask(
        self, source: Source, rooms: Mapping[Context, int], spare_rows: int
    ) -> list[tuple[Context, list[float], Draft]]:
        limit = self.longest
        if self._adaptive:
            limit = source.budget.limit(len(rooms), self.controller.tokens_per_second)
        limit = min(limit, spare_rows, max(rooms.values()))
        if not limit or source.has_failed:
            return []
        if not (contexts := source.ready(rooms, self.controller.step_seconds)):
            return []
        if self._adaptive and source.is_a_model:
            goes_on = partial(self._is_worth_a_pass, source, len(contexts))
            for context in contexts:
                context._goes_on = goes_on
        began = self.clock()
        drafts = source.propose(contexts, [min(limit, rooms[each]) for each in contexts])
        chances = list(map(source.acceptance.chances, contexts, drafts))
        seconds = self.clock() - began
        self._drafting_seconds = (self._drafting_seconds or 0) + seconds
        source.budget.account(limit, seconds, chances, self.controller.row_price)
        offers = [offer for offer in zip(contexts, chances, drafts, strict=True) if offer[1]]
        self._offers += [(source, context, draft) for context, _, draft in offers]
        return offers

    def _is_worth_a_pass(self, source: Source, batch: int, context: Context, draft: Draft) -> bool:
        """Says whether a draft's next token is likely enough to pay for its pass and its row."""
        price = source.budget.token_price(self.controller.tokens_per_second)
        price += self.controller.price_at(batch * len(draft.tokens))
        return NEXT_RATE * source.acceptance.chances(context, draft)[-1] >= price

    def settle(self, outcomes: Mapping[Context, Outcome], rows: int, seconds: float | None) -> None:
        """Adds a step's tokens to their contexts, and updates the proposers and the estimates.

        `seconds` is what the step's `rows` rows took, or None if some were a prompt's.
        """
        draft_rows = tokens = 0
        for context, (committed, verdict) in outcomes.items():
            context.tokens += committed
            tokens += len(committed)
            if verdict:
                draft_rows += len(verdict.draft)
                for source in self.sources:
                    source.tell("observe", context, verdict)
        for source, context, draft in self._offers:
            source.judge(context, draft, outcomes[context].committed)
        self._offers = []
        if self._drafting_seconds is not None:
            steps = self.controller.end(draft_rows, self._drafting_seconds, tokens / len(outcomes))
            share = self.controller.step_seconds / len(outcomes)
            for context, (committed, _) in outcomes.items():
                context._saved_seconds += (len(committed) - steps) * share
        if seconds is not None:
            self.controller.costs.observe(rows, seconds)
            for source in self.sources:
                source.budget.earn(seconds)

    def release(self, context: Context) -> None:
        for source in self.sources:
            source.acceptance.release(context)
            source.tell("release", context)
            if source.prefill:
                source.prefill.release(context)

    def reset(self) -> None:
        for source in self.sources:
            source.tell("reset")
