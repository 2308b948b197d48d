"""Turns a step's results into tokens. Every token takes this one path, drafted or not."""

import time
from collections import Counter

import numpy as np

from forerun.backends.backend import Backend
from forerun.backends.picks import NO_TOKEN
from forerun.backends.step import Iteration, NamedRows
from forerun.engine.pooler import Pooler
from forerun.engine.request import Request
from forerun.engine.sequence import Sequence
from forerun.errors import LogitsError, ParameterError, logger
from forerun.graph.graph import HIDDEN_STATE
from forerun.outputs import Logprob
from forerun.sampling.sampler import Logits
from forerun.text.spelling import Speller


class TokenCommitter:
    """Picks tokens from a step's results, and adds them to their sequences."""

    def __init__(self, speller: Speller, counts: Counter[str], backend: Backend) -> None:
        self._speller, self._counts, self._backend = speller, counts, backend

    def commit(
        self, sequence: Sequence, iteration: Iteration, outputs: NamedRows, rows: Logits | None
    ) -> int:
        """Picks each token as if there were no draft, and returns how many drafted ones were right.

        A row counts only if the draft token that it ran was the pick before it. `rows` has the
        step's logits, if this sequence's have come to the host.
        """
        tokens, completion = sequence.tokens, sequence.completion
        first, argmax_ids, first_row, draft, num_drafted = iteration
        if pooler := sequence.request.pooler:
            states = outputs[HIDDEN_STATE][first_row:][: len(argmax_ids)]
            self._pool(sequence, pooler, first, states)
            return 0
        accepted = 0
        for offset, argmax in enumerate(argmax_ids):
            row = first_row + offset
            logits = None if rows is None else rows[row]
            if argmax == NO_TOKEN:
                _fail(sequence, LogitsError("the model's logits are not finite"))
            elif first + offset + 1 < len(tokens):
                self._score_prompt(sequence, first + offset + 1, logits)
            else:
                if HIDDEN_STATE in sequence.outputs:
                    sequence.hidden_state = outputs[HIDDEN_STATE][row].copy()
                guess = draft[accepted] if accepted < len(draft) else None
                token = self._picked(sequence, argmax, row, logits)
                if not self._emit(sequence, token, logits, guess) or not _may_go_on(sequence):
                    break
                accepted += 1
                if completion.finish_reason:
                    num_drafted = accepted  # What lies past the end is in no count.
            if completion.finish_reason:
                break
        if num_drafted:
            completion.count_draft(num_drafted, accepted)
            self._counts["spec_decode_num_drafts"] += 1
            self._counts["spec_decode_num_draft_tokens"] += num_drafted
            self._counts["spec_decode_num_accepted_tokens"] += accepted
        sequence.memory.commit(tokens, min(first + len(argmax_ids), len(tokens) - 1))
        return accepted

    def _pool(self, sequence: Sequence, pooler: Pooler, first: int, rows: Logits) -> None:
        if len(rows):
            pooler.add(first, rows)
        sequence.memory.commit(sequence.tokens, first + len(rows))
        if pooler.result is None:
            return
        if not np.isfinite(pooler.result).all():
            _fail(sequence, LogitsError("the model's result is not finite"))
        sequence.completion.finish("stop")
        self._count_prompt(sequence.request)

    def _count_prompt(self, request: Request) -> None:
        """Records that a request has its first result."""
        metrics = request.metrics
        metrics.first_token_ts = metrics.last_token_ts = time.perf_counter()
        metrics.first_token_latency = metrics.first_token_ts - metrics.queued_ts
        self._counts["prompt_tokens"] += len(request.prompt.tokens)
        self._counts["prefix_cache_hits"] += request.num_cached_tokens or 0

    def _score_prompt(self, sequence: Sequence, position: int, logits: Logits | None) -> None:
        request = sequence.request
        if request.prompt_logprobs is not None and position == sequence.num_scored:
            top = request.params.prompt_logprobs
            scores = self._logprobs(request, logits, sequence.tokens[position], top)
            request.prompt_logprobs.append(scores)
            sequence.num_scored += 1

    def _picked(self, sequence: Sequence, token: int, row: int, logits: Logits | None) -> int:
        """Returns the backend's `token`, unless a mask or the sampler has yet to apply."""
        sampler, guide = sequence.request.sampler, sequence.completion.guide
        if sequence.is_picked and not sequence.is_picked_later:
            return token
        allowed = guide.allowed(token) if guide else None
        if sampler.is_plain_argmax and (allowed is None or allowed[token]):
            return token
        pick = sampler.pick_after(sequence.tokens, sequence.completion.index, allowed)
        return self._backend.pick(row, pick) if logits is None else sampler.follow(pick, logits)

    def _emit(
        self, sequence: Sequence, token: int, logits: Logits | None, guess: int | None
    ) -> bool:
        """Commits the next token, and says whether it is the guess."""
        request, completion = sequence.request, sequence.completion
        if completion.guide and (fault := completion.guide.fault):
            _fail(sequence, ParameterError(fault, "structured_outputs"))
            return False
        if token < 0:
            _fail(sequence, ParameterError("the sampling parameters rule out every token"))
            return False
        logprobs = self._logprobs(request, logits, token, request.params.logprobs)
        state = sequence.hidden_state if request.wants_hidden_states else None
        completion.commit(token, logprobs, token == guess, state)
        sequence.tokens.append(token)

        metrics = request.metrics
        metrics.last_token_ts = time.perf_counter()
        if not metrics.num_generation_tokens:
            self._count_prompt(request)
        metrics.num_generation_tokens += 1
        self._counts["generation_tokens"] += 1
        return token == guess

    def _logprobs(
        self, request: Request, logits: Logits | None, token: int, top: int | None
    ) -> dict[int, Logprob] | None:
        if top is None or logits is None:
            return None
        decode = self._speller.text if request.params.detokenize else lambda _: None
        return {
            each: Logprob(logprob, rank, decode(each))
            for each, logprob, rank in request.sampler.logprobs(logits, token, top)
        }


def _may_go_on(sequence: Sequence) -> bool:
    """Says whether a sample can take its next row in this step. Its grammar may need longer."""
    completion = sequence.completion
    if completion.finish_reason or not completion.guide:
        return True
    return not completion.awaits_guide and completion.guide.prepare()


def _fail(sequence: Sequence, error: ValueError) -> None:
    logger.warning("request %s failed: %s", sequence.request.id, error)
    sequence.completion.fail(error)
