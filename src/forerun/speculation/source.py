"""Wraps one proposer, so that its drafts are checked and its failure is survived."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile
from typing import Any

from forerun.cache.memory import SequenceMemory
from forerun.errors import logger
from forerun.runner.layer_states import LayerStates, StateReader
from forerun.speculation.acceptance import AcceptanceEstimator
from forerun.speculation.controller import DraftBudget
from forerun.speculation.prefill_budget import PrefillBudget
from forerun.speculation.protocol import Context, Draft, Proposer

MOST_MISSES = 20


class Source:
    """A Source is one guarded proposer, with its acceptance rates and its draft budget."""

    def __init__(
        self,
        proposer: Proposer,
        longest: int,
        vocabulary: int,
        is_a_model: bool = False,
        prefill: PrefillBudget | None = None,
    ) -> None:
        self.proposer, self._vocabulary = proposer, vocabulary
        self.acceptance = AcceptanceEstimator()
        self.budget = DraftBudget(longest, prefill.pass_seconds if prefill else 0)
        self.has_failed = False
        self.is_a_model = is_a_model  # Its drafts take time, and it is a fault if none comes true.
        self._first_misses: int | None = 0  # until a draft comes true, or the misses are reported
        self.prefill = prefill  # if it must prefill a sequence before it drafts

    def ready(self, contexts: Iterable[Context], step_seconds: float) -> list[Context]:
        """Returns the contexts that it can draft for now."""
        if not (budget := self.prefill):
            return list(contexts)
        return self.attempt(lambda: [c for c in contexts if budget.is_ready(c, step_seconds)]) or []

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        """Returns a draft for each context, cut at its limit and at whatever is not a token id."""

        def checked() -> list[Draft]:
            drafts = list(self.proposer.propose(tuple(contexts), tuple(limits)))
            if len(drafts) != len(limits):
                raise ValueError(f"it gave {len(drafts)} drafts for {len(limits)} contexts")
            return list(map(self._clean, drafts, limits))

        return self.attempt(checked) or [Draft(())] * len(contexts)

    def judge(self, context: Context, draft: Draft, committed: Sequence[int]) -> None:
        self.acceptance.judge(context, draft, committed)
        if not (self.is_a_model and committed) or self._first_misses is None:
            return
        self._first_misses = None if draft.tokens[0] == committed[0] else self._first_misses + 1
        if self._first_misses == MOST_MISSES:
            logger.warning(
                "none of the drafter's first %d drafts was right. Is it made for this model?",
                MOST_MISSES,
            )

    def tell(self, event: str, *arguments: object) -> None:
        """Calls one of the protocol's optional methods."""
        if method := getattr(self.proposer, event, None):
            self.attempt(lambda: method(*arguments))

    def attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return None if self.has_failed else action()
        except Exception:
            name = type(self.proposer).__name__
            logger.exception("the proposer %s failed; decoding goes on without it", name)
            self.has_failed = True
            return None

    def _clean(self, given: Draft | Sequence[int], limit: int) -> Draft:
        draft = given if isinstance(given, Draft) else Draft(given)
        tokens = list(map(int, takewhile(self._is_token, islice(draft.tokens, limit))))
        if draft.confidences is None or len(draft.confidences) < len(tokens):
            return Draft(tokens)
        given_confidences = islice(draft.confidences, len(tokens))
        return Draft(tokens, [min(float(c), 1.0) if c > 0 else 0.0 for c in given_confidences])

    def _is_token(self, value: Any) -> bool:
        is_integer = type(value) is int or isinstance(value, numbers.Integral)
        return is_integer and bool(0 <= value < self._vocabulary)


class GuardedReader:
    """Reads the target's states for a source's proposer, until either of the two fails."""

    def __init__(self, reader: StateReader, source: Source) -> None:
        self._reader, self._source, self.layers = reader, source, reader.layers

    def wants(self, memory: SequenceMemory, rows: int, num_tokens: int, num_left: int) -> bool:
        is_alive = not self._source.has_failed
        return is_alive and self._reader.wants(memory, rows, num_tokens, num_left)

    def read(self, states: Sequence[LayerStates]) -> None:
        self._source.attempt(lambda: self._reader.read(states))
