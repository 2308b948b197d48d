"""The loop: schedule, run one step, pick tokens, commit them."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable

from forerun.backends.step import Span, Step, StepResult
from forerun.config.engine import EngineConfig
from forerun.engine.guard import Guard
from forerun.engine.request import Request, Sequence
from forerun.engine.scheduler import Scheduler
from forerun.outputs import Logprob
from forerun.runner.runner import Runner
from forerun.runner.table import PageTable
from forerun.sampling.sampler import NO_TOKEN, Logits
from forerun.text.tokenizer import Tokenizer

logger = logging.getLogger("forerun")


class Engine:
    """Any thread may call it. A step advances the requests of all callers."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, config: EngineConfig) -> None:
        self.runner, self._tokenizer = runner, tokenizer
        self.scheduler = Scheduler(config.max_num_seqs, runner.max_rows)
        self.guard = Guard()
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
            self.scheduler.waiting.extend(
                Sequence(request, completion, PageTable(self.runner.pages, shares))
                for completion in request.completions
            )
        if self._abandoned:
            while self._abandoned:
                for completion in self._abandoned.popleft().completions:
                    completion.finish("abort")
            self.scheduler.drop_aborted()

    def _step(self) -> None:
        if self._arrived or self._abandoned:
            self._update_queue()
        batch = self.scheduler.schedule()
        if not batch.rows:
            return
        spans = []
        wants_logits = False
        for sequence, rows in batch.rows.items():
            begin = sequence.table.num_cached
            end = begin + rows
            outputs = max(0, end - max(begin, sequence.first_wanted()))
            spans.append(
                Span(tuple(sequence.tokens[begin:end]), begin, sequence.table.pages, outputs)
            )
            wants_logits |= sequence.wants_logits
        try:
            result = self.runner.backend.run(
                Step(tuple(spans), wants_logits, tuple(batch.page_copies))
            )
        except BaseException:
            while self.scheduler.running:  # Their pages may be half written.
                self.scheduler.preempt_newest()
            raise
        self.counts["steps"] += 1
        row = 0
        for sequence, span in zip(batch.rows, spans, strict=True):
            self._commit(sequence, span, result, row)
            row += span.num_outputs

    def _commit(self, sequence: Sequence, span: Span, result: StepResult, first_row: int) -> None:
        end = span.start + len(span.tokens)
        for row, position in enumerate(range(end - span.num_outputs, end), first_row):
            logits = None if result.logits is None else result.logits[row]
            if result.picks[row] == NO_TOKEN:
                self._fail(sequence, "the model's logits are not finite")
            elif position + 1 < len(sequence.tokens):
                self._score_prompt(sequence, position + 1, logits)
            else:
                self._emit(sequence, result.picks[row], logits)
            if sequence.completion.finish_reason:
                break
        sequence.table.advance(sequence.tokens, end)
        if sequence.completion.finish_reason:
            self.scheduler.retire(sequence)

    def _score_prompt(self, sequence: Sequence, position: int, logits: Logits | None) -> None:
        request = sequence.request
        if request.prompt_logprobs is not None and position == sequence.num_scored:
            top = request.params.prompt_logprobs
            scores = self._logprobs(request, logits, sequence.tokens[position], top)
            request.prompt_logprobs.append(scores)
            sequence.num_scored += 1

    def _emit(self, sequence: Sequence, token: int, logits: Logits | None) -> None:
        """`token` is the argmax, which stands if the request asks for no more than that."""
        request, completion = sequence.request, sequence.completion
        if logits is not None and not request.sampler.is_plain_argmax:
            token = request.sampler.pick(logits, sequence.tokens, completion.index)
            if token == NO_TOKEN:
                self._fail(sequence, "the sampling parameters rule out every token")
                return
        completion.commit(token, self._logprobs(request, logits, token, request.params.logprobs))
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

    def _logprobs(
        self, request: Request, logits: Logits | None, token: int, top: int | None
    ) -> dict[int, Logprob] | None:
        if top is None or logits is None:
            return None
        decode = self._tokenizer.decode if request.params.detokenize else lambda _: None
        return {
            each: Logprob(logprob, rank, decode(each))
            for each, logprob, rank in request.sampler.logprobs(logits, token, top)
        }

    def _fail(self, sequence: Sequence, cause: str) -> None:
        logger.warning("request %s failed: %s", sequence.request.id, cause)
        sequence.completion.finish("error", cause)

    def reset_prefix_cache(self) -> None:
        self.guard.run(self.runner.pages.forget_contents)

    def metrics(self) -> dict[str, float]:
        pages = self.runner.pages
        totals = ("prompt_tokens", "generation_tokens", "prefix_cache_hits", "steps")
        return {name: self.counts[name] for name in totals} | {
            "num_preemptions": self.scheduler.num_preemptions,
            "num_requests_running": len(self.scheduler.running),
            "num_requests_waiting": len(self.scheduler.waiting) + len(self._arrived),
            "kv_cache_usage_perc": 1 - pages.num_free / pages.num_pages,
        }
