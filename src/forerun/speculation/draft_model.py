"""Drafts from a smaller model, which has its own cache and picks with the request's own noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from forerun import native
from forerun.backends.step import Span, Step
from forerun.runner.runner import Runner
from forerun.runner.table import PageTable
from forerun.sampling.sampler import NO_TOKEN, Logits
from forerun.speculation.protocol import Context, Draft, Proposer

# Once a draft is this unlikely to be right so far, a further token is not worth a pass.
UNSURE_BELOW = 0.3


@dataclass
class _Follower:
    """The draft model's view of one sequence."""

    context: Context
    table: PageTable
    limit: int = 0
    num_committed: int = 0  # when the draft began
    drafted: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    num_run: int = 0  # of the committed and drafted tokens; the table counts only committed ones

    def catch_up(self) -> None:
        """Keeps what the cache has of the last draft, as far as that came true."""
        tokens, valid = self.context.tokens, self.num_committed
        for guess, token in zip(self.drafted, tokens[valid:], strict=False):
            if guess != token:
                break
            valid += 1
        self.num_run = min(valid, self.num_run, len(tokens) - 1)
        self.table.advance(tokens, self.num_run)
        self.num_committed, self.drafted, self.confidences = len(tokens), [], []

    def pending(self) -> list[int]:
        from_draft = self.drafted[max(0, self.num_run - self.num_committed) :]
        return self.context.tokens[self.num_run :] + from_draft


class DraftModelProposer(Proposer):
    def __init__(self, runner: Runner, stops_when_unsure: bool) -> None:
        self.runner = runner
        self._unsure_below = UNSURE_BELOW if stops_when_unsure else 0
        self._kernels = native.kernels()
        self._followers: dict[Context, _Follower] = {}

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        batch = {
            context: follower
            for context, limit in zip(contexts, limits, strict=True)
            if (follower := self._prepare(context, limit, contexts))
        }
        active = list(batch.values())
        while active:
            active = [each for each, logits in self._run(active) if self._extend(each, logits)]
        followers = map(batch.get, contexts)
        return [Draft(f.drafted, f.confidences) if f else Draft(()) for f in followers]

    def release(self, context: Context) -> None:
        if follower := self._followers.pop(context, None):
            follower.catch_up()
            follower.table.release()

    def reset(self) -> None:
        self.runner.pages.forget_contents()

    def _prepare(self, context: Context, limit: int, batch: Sequence[Context]) -> _Follower | None:
        """None if the draft model's context or cache has no room."""
        tokens = context.tokens
        limit = min(limit, self.runner.max_model_len - len(tokens))
        if len(tokens) <= self.runner.short_rope_limit:
            limit = min(limit, self.runner.short_rope_limit - len(tokens) + 1)
        if limit < 1:
            self.release(context)
            return None
        while not self._reserve(context, len(tokens) + limit - 1):
            resting = next((each for each in self._followers if each not in batch), None)
            if resting is None:
                return None
            self.release(resting)  # The target has preempted it.
        follower = self._followers[context]
        follower.catch_up()
        follower.limit = limit
        return follower

    def _reserve(self, context: Context, length: int) -> bool:
        is_long = len(context.tokens) > self.runner.short_rope_limit
        follower = self._followers.get(context)
        if follower and follower.table.uses_long_rope == is_long:
            return follower.table.grow(length)
        self.release(context)
        table = PageTable(
            self.runner.pages, self.runner.config.enable_prefix_caching, context.cache_salt
        )
        if is_long:
            table.switch_to_long_rope()
        if not table.open(table.find_prefix(context.tokens, len(context.tokens) - 1), length):
            return False
        cached = table.num_cached
        self._followers[context] = _Follower(context, table, num_committed=cached, num_run=cached)
        return True

    def _run(self, followers: list[_Follower]) -> Iterator[tuple[_Follower, Logits]]:
        """Runs all pending tokens, in as few steps as hold them. Yields each follower's logits."""
        vocabulary, waiting = self.runner.model.vocabulary, followers[::-1]
        while waiting:
            spans, complete, budget = [], [], self.runner.max_rows
            while waiting and budget:
                follower = waiting[-1]
                pending = follower.pending()
                # An id past our vocabulary is the target's padding; any token can stand in for it.
                part = tuple([token % vocabulary for token in pending[:budget]])
                if is_complete := len(part) == len(pending):
                    complete.append(waiting.pop())
                table, start = follower.table, follower.num_run
                spans.append(Span(part, start, table.pages, int(is_complete), table.uses_long_rope))
                follower.num_run += len(part)
                budget -= len(part)
            logits = self.runner.backend.run(Step(tuple(spans), wants_logits=True)).logits
            assert logits is not None
            yield from zip(complete, logits, strict=True)

    def _extend(self, follower: _Follower, logits: Logits) -> bool:
        """Adds a token to the draft, and says whether to go on."""
        token = follower.context.pick(logits, follower.drafted)
        scores = [] if token == NO_TOKEN else self._kernels.logprobs(logits, token, 0)
        if not scores:
            return False
        follower.drafted.append(token)
        # The two models agree more often than the smaller one's probability says.
        follower.confidences.append(0.3 + 0.69 * math.exp(scores[0][1]))
        is_sure = math.prod(follower.confidences) >= self._unsure_below
        return is_sure and len(follower.drafted) < follower.limit
