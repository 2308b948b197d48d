"""Joins a coordinator to the engine's sequences."""

import time
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Tokens

from forerun.backends.step import Lookup
from forerun.engine.sequence import Sequence
from forerun.runner.runner import Runner
from forerun.speculation.coordinator import Coordinator, Outcome
from forerun.speculation.costs import StepCosts
from forerun.speculation.methods import ProposerFactory, lookup_range
from forerun.speculation.prefill_budget import PrefillBudget
from forerun.speculation.protocol import Context, Verdict
from forerun.speculation.source import GuardedReader, Source


class Speculation:
    """Gets drafts for the decoding sequences, and tells the coordinator how they fared."""

    def __init__(self, factory: ProposerFactory, runner: Runner) -> None:
        config, made = factory.config, factory.built(runner)
        longest = config.num_speculative_tokens or factory.longest_draft
        self._vocabulary, self.backends = runner.model.vocabulary, made.backends
        self.needs_hidden_states = factory.speculator is not None
        sources = [Source(each, longest, self._vocabulary) for each in made.model_free]
        self.reader = None  # of the target's states, for a drafter
        if made.of_model:
            prefiller = made.prefiller if config.adaptive else None
            prefill = prefiller and PrefillBudget(prefiller, time.perf_counter)
            sources.append(Source(made.of_model, longest, self._vocabulary, True, prefill or None))
            self.reader = made.state_reader and GuardedReader(made.state_reader, sources[-1])
        costs = StepCosts(runner.max_rows, runner.model.bytes_read)
        self.coordinator = Coordinator(sources, longest, config.adaptive, runner.max_rows, costs)
        self.lookup = None  # With one, a multi-step drafts in the proposers' place.
        if config.method == "ngram":
            self.lookup = Lookup(*lookup_range(config), longest, config.adaptive)
        # A proposer gets a copy of the tokens, so that it cannot touch the real ones.
        self._contexts: dict[Sequence, Context] = {}
        self._decoding: dict[Sequence, int] = {}  # in this step, with their lengths before it
        self._scheduled: Mapping[Sequence, int] = {}
        self._rows = 0
        self._has_prompt_rows = False

    def drafts(self, rows: Mapping[Sequence, int]) -> dict[Sequence, Tokens[int]]:
        """Returns the drafts for a scheduled batch. A draft takes only spare rows and free pages,
        and never delays a first token.
        """
        self._decoding = {
            sequence: len(sequence.tokens)
            for sequence, count in rows.items()
            if sequence.completion.token_ids
            and sequence.memory.num_cached + count == len(sequence.tokens)
        }
        self._scheduled, self._rows = rows, sum(rows.values())
        self._has_prompt_rows = self._rows > len(self._decoding)
        rooms, forced = {}, {}
        for sequence, length in self._decoding.items():
            context = self._contexts.get(sequence) or self._begin(sequence)
            context._hidden_state, context._seconds = sequence.hidden_state, sequence.seconds
            room = sequence.completion.max_tokens - len(sequence.completion.token_ids) - 1
            room = min(room, sequence.memory.longest_draft)
            if room := sequence.runnable(length + room) - length:
                rooms[context] = room
                if (guide := sequence.completion.guide) and (tokens := guide.forced()):
                    forced[context] = tokens[:room]
        proposed = self.coordinator.draft(rooms, self._rows, forced)
        drafts = {}
        for sequence, length in self._decoding.items() if proposed else ():
            draft = proposed.get(self._contexts[sequence], ())
            if draft and (guide := sequence.completion.guide):
                draft = guide.allowed_part(draft)
            sequence.memory.reserve(length + len(draft))
            drafts[sequence] = draft = draft[: sequence.memory.capacity - length]
            self._rows += len(draft)
        return drafts

    def settle(self, verdicts: Mapping[Sequence, Verdict], seconds: float) -> None:
        per_row = seconds / sum(self._scheduled.values())
        for sequence, rows in self._scheduled.items():
            sequence.seconds += per_row * rows
        outcomes = {
            self._contexts[sequence]: Outcome(sequence.tokens[length:], verdicts.get(sequence))
            for sequence, length in self._decoding.items()
        }
        self.coordinator.settle(outcomes, self._rows, None if self._has_prompt_rows else seconds)
        self.release_finished(self._decoding)
        self._decoding, self._scheduled = {}, {}

    def catch_up(self) -> None:
        """Copies the tokens of a multi-step into the proposers' contexts."""
        for sequence, context in self._contexts.items():
            context.tokens += sequence.tokens[len(context.tokens) :]
        self.release_finished()

    def release_finished(self, sequences: Iterable[Sequence] | None = None) -> None:
        for sequence in list(self._contexts) if sequences is None else sequences:
            if sequence.completion.finish_reason:
                self.coordinator.release(self._contexts.pop(sequence))

    def close(self) -> None:
        for backend in self.backends:
            backend.close()

    def _begin(self, sequence: Sequence) -> Context:
        request, index = sequence.request, sequence.completion.index
        tokens, num_prompt = sequence.tokens.tolist(), len(request.prompt.tokens)
        context = Context(tokens, num_prompt, self._vocabulary, request.sampler, index)
        self._contexts[sequence] = context
        context.cache_salt, context._memory = request.prompt.salt, sequence.memory
        context._max_length = len(request.prompt.tokens) + sequence.completion.max_tokens
        return context
