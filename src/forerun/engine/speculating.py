"""Joins a drafter to the engine's sequences."""

from collections.abc import Collection, Iterable, Mapping
from collections.abc import Sequence as Tokens

from forerun.backends.step import Backend, Lookup
from forerun.engine.sequence import Sequence
from forerun.speculation.drafter import Drafter, Outcome
from forerun.speculation.protocol import Context, Verdict


class Speculation:
    """Gets drafts for the decoding sequences, and tells the drafter how they fared."""

    def __init__(
        self,
        drafter: Drafter,
        vocabulary: int,
        needs_hidden_states: bool,
        lookup: Lookup | None,
        backends: Collection[Backend],
    ) -> None:
        """Takes the drafter, and the `backends` that run its models. With `lookup`, a multi-step
        drafts in the drafter's place.
        """
        self.drafter, self._vocabulary = drafter, vocabulary
        self.needs_hidden_states, self.lookup, self.backends = needs_hidden_states, lookup, backends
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
        proposed = self.drafter.draft(rooms, self._rows, forced)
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
        self.drafter.settle(outcomes, self._rows, None if self._has_prompt_rows else seconds)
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
                self.drafter.release(self._contexts.pop(sequence))

    def _begin(self, sequence: Sequence) -> Context:
        request, index = sequence.request, sequence.completion.index
        context = self._contexts[sequence] = Context(
            sequence.tokens.tolist(),
            len(request.prompt.tokens),
            self._vocabulary,
            request.sampler,
            index,
        )
        context.cache_salt, context._memory = request.prompt.salt, sequence.memory
        context._max_length = len(request.prompt.tokens) + sequence.completion.max_tokens
        return context
