"""Drafts with a smaller model, which has its own cache and picks with the request's own noise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from forerun.backends.chain import run_ahead
from forerun.backends.step import Span, Step
from forerun.cache.memory import SequenceMemory
from forerun.graph.graph import LOGITS
from forerun.layout import MAX_NGRAM
from forerun.runner.runner import Runner
from forerun.sampling.sampler import Logits
from forerun.speculation.picking import GrowingDraft, Picker
from forerun.speculation.protocol import Context, Draft, Proposer

KEPT_START = 4  # These first tokens are never skipped, since they are attention's sinks.


@dataclass
class _Follower:
    """Holds the draft model's view of one sequence."""

    draft: GrowingDraft
    memory: SequenceMemory
    skipped: int
    tokens: list[int]  # the sequence's, without the skipped
    num_committed: int = 0  # when the draft began
    num_run: int = 0  # of the committed and drafted tokens; the memory counts only committed ones

    def catch_up(self) -> None:
        """Keeps what the cache has of the last draft, as far as that came true."""
        tokens, valid = self.tokens, self.num_committed
        tokens += self.draft.context.tokens[len(tokens) + self.skipped :]
        for guess, token in zip(self.draft.tokens, tokens[valid:], strict=False):
            if guess != token:
                break
            valid += 1
        self.num_run = min(valid, self.num_run, len(tokens) - 1)
        self.memory.commit(tokens, self.num_run)
        self.num_committed, self.draft = len(tokens), GrowingDraft(self.draft.context, 0)

    def next_span(self, most_rows: int, vocabulary: int) -> Span | None:
        """Returns the tokens to run next, or None if a window's pages have run out."""
        tokens, start, memory = self.tokens, self.num_run, self.memory
        pending = tokens[start : start + most_rows]
        drafted = self.draft.tokens[max(0, start - self.num_committed) :]
        pending += drafted[: most_rows - len(pending)]
        end = start + len(pending)
        memory.commit(tokens, min(start, len(tokens) - 1))
        if not memory.reserve(end) or end > memory.capacity:
            return None
        self.num_run, is_complete = end, end == len(tokens) + len(self.draft.tokens)
        # An id past our vocabulary is the target's padding; any token can stand in for it.
        part = tuple([token % vocabulary for token in pending])
        sure = min(end, len(tokens) - 1)  # The last token may be run again.
        span = memory.span(tokens, part, start, int(is_complete), sure)
        guesses = self.draft.tokens[: max(0, start - self.num_committed)]
        return span._replace(history=[*span.history, *guesses][1 - MAX_NGRAM :])


class DraftModelProposer(Proposer):
    """Drafts by running a smaller model token by token, for all sequences in one batch."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.longest = runner, runner.max_model_len
        self._picker = Picker(None, runner.model.vocabulary)
        self._followers: dict[Context, _Follower] = {}

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        batch = {
            context: follower
            for context, limit in zip(contexts, limits, strict=True)
            if (follower := self._prepare(context, limit, contexts))
        }
        active = list(batch.values())
        if self.runner.backend.picks and self.runner.backend.runs_multi_step:
            self._run_ahead(active)
        else:
            while active:
                results = self._run(active)
                active = [e for e, logits, top in results if self._extend(e.draft, logits, top)]
        followers = map(batch.get, contexts)
        return [f.draft.finished() if f else Draft(()) for f in followers]

    def release(self, context: Context) -> None:
        if follower := self._followers.pop(context, None):
            follower.catch_up()
            follower.memory.release()

    def reset(self) -> None:
        self.runner.forget_prefixes()

    def seconds_per_token(self, rows: int, clock: Callable[[], float]) -> float:
        """Times a step. It runs twice, since a first step also plans, and maps the weights."""
        runner, timings = self.runner, []
        tokens = (0,) * min(rows, runner.max_rows, runner.max_model_len)
        for _ in range(2):
            memory = runner.new_memory()
            memory.open(memory.find_prefix(tokens, 0), len(tokens))
            began = clock()
            runner.backend.run(Step((memory.span((), tokens, 0, 0, len(tokens)),)))
            timings.append(clock() - began)
            memory.release()
        return max(min(timings), 1e-9) / len(tokens)

    def backlog(self, context: Context) -> tuple[int, int]:
        length = len(context.tokens)
        if follower := self._followers.get(context):
            return length - follower.skipped - follower.num_run, follower.skipped
        hit = self.runner.new_memory(context.cache_salt).find_prefix(context.tokens, length - 1)
        return length - hit.length * self.runner.config.block_size, 0

    def prefill(self, context: Context, skipped: int) -> bool:
        follower = self._prepare(context, 1, [context], skipped)
        is_done = False
        for spans, _ in self._steps([follower] if follower else []):
            self.runner.backend.run(Step(spans))
            is_done = bool(spans[-1].num_outputs)
        return is_done

    def _prepare(
        self, context: Context, limit: int, batch: Sequence[Context], skipped: int | None = None
    ) -> _Follower | None:
        """Returns its follower, or None if the draft model's context or cache has no room."""
        if skipped is None:
            skipped = self._followers[context].skipped if context in self._followers else 0
        length = len(context.tokens) - skipped
        limit = min(limit, self.runner.max_model_len - length)
        if length <= self.runner.short_rope_limit:
            limit = min(limit, self.runner.short_rope_limit - length + 1)
        if limit < 1:
            self.release(context)
            return None
        while not self._reserve(context, skipped, length + limit - 1):
            resting = next((each for each in self._followers if each not in batch), None)
            if resting is None:
                return None
            self.release(resting)  # It is preempted, or does not draft now.
        follower = self._followers[context]
        follower.catch_up()
        follower.draft.limit = min(limit, follower.memory.longest_draft)
        return follower

    def _reserve(self, context: Context, skipped: int, length: int) -> bool:
        is_long = len(context.tokens) - skipped > self.runner.short_rope_limit
        follower = self._followers.get(context)
        if follower and (follower.memory.uses_long_rope, follower.skipped) == (is_long, skipped):
            return follower.memory.reserve(length)
        self.release(context)
        memory = self.runner.new_memory(context.cache_salt)
        tokens = context.tokens[:KEPT_START] + context.tokens[KEPT_START + skipped :]
        if is_long:
            memory.switch_to_long_rope()
        if not memory.open(memory.find_prefix(tokens, len(tokens) - 1), length):
            return False
        cached = memory.num_cached
        self._followers[context] = _Follower(
            GrowingDraft(context, 0), memory, skipped, tokens, num_committed=cached, num_run=cached
        )
        return True

    def _steps(
        self, followers: list[_Follower]
    ) -> Iterator[tuple[tuple[Span, ...], list[_Follower]]]:
        """Yields the spans of all pending tokens, in as few steps as hold them, with owners."""
        waiting = followers[::-1]
        while waiting:
            spans, owners, budget = [], [], self.runner.max_rows
            while waiting and budget:
                follower = waiting[-1]
                span = follower.next_span(budget, self.runner.model.vocabulary)
                if span is None or span.num_outputs:
                    waiting.pop()
                if span:
                    spans.append(span)
                    owners.append(follower)
                    budget -= len(span.tokens)
            if spans:
                yield tuple(spans), owners

    def _run(self, followers: list[_Follower]) -> Iterator[tuple[_Follower, Logits, int]]:
        """Runs all pending tokens, and yields the logits and the argmax that follow them."""
        for spans, owners in self._steps(followers):
            complete = [each for each, s in zip(owners, spans, strict=True) if s.num_outputs]
            result = self.runner.backend.run(Step(spans, [LOGITS]))
            yield from zip(complete, result.logits, result.argmax_ids, strict=True)

    def _run_ahead(self, followers: list[_Follower]) -> None:
        """Has the backend run the pending tokens, and then each whole draft."""
        for spans, owners in self._steps(followers):
            lengths = [min(e.draft.limit, e.memory.capacity - e.num_run + 1) for e in owners]
            picking = [
                span._replace(
                    picks=[self._picker.for_backend(each.draft.context)] * span.num_outputs
                )
                for span, each in zip(spans, owners, strict=True)
            ]
            found = run_ahead(Step(tuple(picking)), [self.runner.backend] * max(lengths), lengths)
            for follower, picks in zip(owners, found, strict=True):
                follower.draft.take([(token, _confidence(chance)) for token, chance in picks])
                follower.num_run += max(0, len(follower.draft.tokens) - 1)

    def _extend(self, draft: GrowingDraft, logits: Logits, top: int) -> bool:
        """Adds a token to the draft, and says whether to go on."""
        length, context = len(draft.tokens), draft.context
        if top >= context._vocabulary:  # It is this model's padding.
            top = context.pick(logits)
        has_room = self._picker.extend(draft, logits, top)
        draft.confidences[length:] = map(_confidence, draft.confidences[length:])
        return has_room and draft.is_worth_a_pass


def _confidence(chance: float) -> float:
    """Raises a probability, since the two models agree more often than the smaller one thinks."""
    return 0.3 + 0.69 * chance
