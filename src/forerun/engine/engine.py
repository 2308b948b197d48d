"""The loop: schedule, draft, run one step, pick tokens, commit them."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Tokens

import numpy as np

from forerun.backends.step import Span, Step, StepResult
from forerun.config.engine import EngineConfig
from forerun.engine import ahead
from forerun.engine.guard import Guard
from forerun.engine.request import Request, Sequence
from forerun.engine.scheduler import Batch, Scheduler
from forerun.engine.speculating import Speculation
from forerun.outputs import Logprob, SpecDecodeMetrics
from forerun.runner.runner import Runner
from forerun.runner.table import PageTable
from forerun.sampling.sampler import NO_TOKEN, Logits
from forerun.speculation.protocol import Verdict
from forerun.text.spelling import Speller
from forerun.text.tokenizer import Tokenizer

logger = logging.getLogger("forerun")

TOTALS = (
    "prompt_tokens",
    "generation_tokens",
    "prefix_cache_hits",
    "steps",
    "spec_decode_num_drafts",
    "spec_decode_num_draft_tokens",
    "spec_decode_num_accepted_tokens",
)


def _step_for(batch: Batch, drafts: Mapping[Sequence, Tokens[int]]) -> Step:
    spans, wants_logits = [], False
    for sequence, rows in batch.rows.items():
        begin = sequence.table.num_cached
        tokens = (*sequence.tokens[begin : begin + rows], *drafts.get(sequence, ()))
        outputs = max(0, begin + len(tokens) - max(begin, sequence.first_wanted()))
        table = sequence.table
        spans.append(Span(tokens, begin, table.pages, outputs, table.uses_long_rope))
        wants_logits |= sequence.wants_logits
    return Step(tuple(spans), wants_logits, tuple(batch.page_copies))


class Engine:
    """Any thread may call it. A step advances the requests of all callers."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, config: EngineConfig) -> None:
        self.runner, self.speller = runner, Speller(tokenizer)
        self.scheduler = Scheduler(config.max_num_seqs, runner.max_rows)
        self.guard = Guard()
        self.speculation: Speculation | None = None
        self.counts: Counter[str] = Counter()
        self._shares_prefixes = config.enable_prefix_caching
        self._arrived: deque[Request] = deque()
        self._abandoned: deque[Request] = deque()

    def submit(self, requests: Iterable[Request]) -> None:
        self._arrived.extend(requests)

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends those that are unfinished, and frees their pages."""
        self._abandoned.extend(request for request in requests if not request.finished)
        # The garbage collector can close an abandoned stream in the middle of a step.
        if self._abandoned and not self.guard.held_here:
            self.guard.run(self._update_queue)

    def step(self) -> None:
        self.guard.run(self._step)

    def _update_queue(self) -> None:
        while self._arrived:
            request = self._arrived.popleft()
            shares = self._shares_prefixes or request.is_beam
            for completion in request.completions if self.speculation else ():
                completion.draft_counts = SpecDecodeMetrics()
                if self.speculation and self.speculation.needs_hidden_states:
                    completion.hidden_states = deque(maxlen=1)
            self.scheduler.waiting.extend(
                Sequence(
                    request,
                    completion,
                    PageTable(self.runner.pages, shares, request.prompt.salt),
                    self.runner.short_rope_limit,
                )
                for completion in request.completions
            )
        if self._abandoned:
            while self._abandoned:
                for completion in self._abandoned.popleft().completions:
                    completion.finish("abort")
            self.scheduler.drop_aborted()
            if self.speculation:
                self.speculation.release_finished()

    def _step(self) -> None:
        if self._arrived or self._abandoned:
            self._update_queue()
        batch = self.scheduler.schedule()
        if not batch.rows:
            return
        speculation = self.speculation
        may_run_ahead = self.runner.backend.runs_ahead and (not speculation or speculation.lookup)
        try:
            if may_run_ahead and all(map(ahead.is_plain_decoding, batch.rows)):
                self._run_ahead(batch)
            else:
                self._run(batch)
        except BaseException:
            while self.scheduler.running:  # Their pages may be half written.
                self.scheduler.preempt_newest()
            raise
        self.counts["steps"] += 1

    def _run_ahead(self, batch: Batch) -> None:
        lookup = self.speculation.lookup if self.speculation else None
        allowed = ahead.reserve(batch.rows, lookup, self.runner.max_rows)
        result = self.runner.backend.run(_step_for(batch, {})._replace(ahead=allowed))
        for sequence, rounds in zip(batch.rows, result.rounds, strict=True):
            for num_drafted, picks in rounds:
                # Of the draft's wrong part, only the length is known.
                draft = [*picks[:-1], *[NO_TOKEN] * num_drafted][:num_drafted]
                span = Span((0, *draft), len(sequence.tokens) - 1, (), 1 + num_drafted)
                if not sequence.completion.finish_reason:  # as by a stop string
                    self._commit(sequence, span, draft, StepResult(picks, None), 0)
        if self.speculation:
            self.speculation.catch_up()

    def _run(self, batch: Batch) -> None:
        speculation = self.speculation
        clock = speculation.drafter.clock if speculation else time.perf_counter
        drafts = speculation.drafts(batch.rows) if speculation else {}
        step = _step_for(batch, drafts)
        if drafts:
            self.runner.backend.prepare(sum([len(span.tokens) for span in step.spans]))
        began = clock()
        result = self.runner.backend.run(step)
        seconds = clock() - began
        verdicts, row = {}, 0
        for sequence, span in zip(batch.rows, step.spans, strict=True):
            draft = drafts.get(sequence, ())
            accepted = self._commit(sequence, span, draft, result, row)
            if draft:
                predictions = result.picks[row : row + span.num_outputs]
                verdicts[sequence] = Verdict(draft, accepted, predictions)
            row += span.num_outputs
        if speculation:
            speculation.settle(verdicts, seconds)

    def _commit(
        self, sequence: Sequence, span: Span, draft: Tokens[int], result: StepResult, first_row: int
    ) -> int:
        """Picks each token as if there were no draft. A row counts only if the draft token that it
        ran was the pick before it. Returns how many were.
        """
        tokens, completion = sequence.tokens, sequence.completion
        end, accepted = span.start + len(span.tokens), 0
        for row, position in enumerate(range(end - span.num_outputs, end), first_row):
            logits = None if result.logits is None else result.logits[row]
            if result.picks[row] == NO_TOKEN:
                self._fail(sequence, "the model's logits are not finite")
            elif position + 1 < len(tokens):
                self._score_prompt(sequence, position + 1, logits)
            else:
                if completion.hidden_states is not None:
                    completion.hidden_states.append(result.states[0][row].copy())
                guess = draft[accepted] if accepted < len(draft) else None
                if not self._emit(sequence, result.picks[row], logits, guess):
                    break
                accepted += 1
                if completion.finish_reason:
                    draft = draft[:accepted]  # What lies past the end is in no count.
            if completion.finish_reason:
                break
        if draft:
            completion.count_draft(len(draft), accepted)
            self.counts["spec_decode_num_drafts"] += 1
            self.counts["spec_decode_num_draft_tokens"] += len(draft)
            self.counts["spec_decode_num_accepted_tokens"] += accepted
        sequence.table.advance(tokens, min(end, len(tokens) - 1))
        if completion.finish_reason:
            self.scheduler.retire(sequence)
        return accepted

    def _score_prompt(self, sequence: Sequence, position: int, logits: Logits | None) -> None:
        request = sequence.request
        if request.prompt_logprobs is not None and position == sequence.num_scored:
            top = request.params.prompt_logprobs
            scores = self._logprobs(request, logits, sequence.tokens[position], top)
            request.prompt_logprobs.append(scores)
            sequence.num_scored += 1

    def _emit(
        self, sequence: Sequence, token: int, logits: Logits | None, guess: int | None
    ) -> bool:
        """`token` is the argmax, which stands if the request asks for no more than that.
        Says whether the token that it commits is the guess.
        """
        request, completion = sequence.request, sequence.completion
        if logits is not None and not request.sampler.is_plain_argmax:
            guide = completion.guide
            masked = np.where(guide.allowed()[: len(logits)], logits, -np.inf) if guide else logits
            token = request.sampler.pick(masked, sequence.tokens, completion.index)
            if token == NO_TOKEN or (guide and guide.fault):
                cause = guide and guide.fault
                self._fail(sequence, cause or "the sampling parameters rule out every token")
                return False
        logprobs = self._logprobs(request, logits, token, request.params.logprobs)
        completion.commit(token, logprobs, drafted=token == guess)
        sequence.tokens.append(token)

        metrics = request.metrics
        metrics.last_token_ts = time.perf_counter()
        if not metrics.num_generation_tokens:
            metrics.first_token_ts = metrics.last_token_ts
            metrics.first_token_latency = metrics.first_token_ts - metrics.queued_ts
            self.counts["prompt_tokens"] += len(request.prompt.tokens)
            self.counts["prefix_cache_hits"] += request.num_cached_tokens or 0
        metrics.num_generation_tokens += 1
        self.counts["generation_tokens"] += 1
        return token == guess

    def _logprobs(
        self, request: Request, logits: Logits | None, token: int, top: int | None
    ) -> dict[int, Logprob] | None:
        if top is None or logits is None:
            return None
        decode = self.speller.text if request.params.detokenize else lambda _: None
        return {
            each: Logprob(logprob, rank, decode(each))
            for each, logprob, rank in request.sampler.logprobs(logits, token, top)
        }

    def _fail(self, sequence: Sequence, cause: str) -> None:
        logger.warning("request %s failed: %s", sequence.request.id, cause)
        sequence.completion.finish("error", cause)

    def reset_prefix_cache(self) -> None:
        self.guard.run(self.runner.pages.forget_contents)
        if self.speculation:
            self.guard.run(self.speculation.drafter.reset)

    def metrics(self) -> dict[str, float]:
        pages = self.runner.pages
        return {name: self.counts[name] for name in TOTALS} | {
            "num_preemptions": self.scheduler.num_preemptions,
            "num_requests_running": len(self.scheduler.running),
            "num_requests_waiting": len(self.scheduler.waiting) + len(self._arrived),
            "kv_cache_usage_perc": 1 - pages.num_free / pages.num_pages,
            "device_memory_bytes": sum(each.device_bytes for each in self.runner.backends),
        }
