"""Implements lookahead decoding (Fu et al., 2024), in one causal chain.

A window of guesses follows the draft, and each step replaces every guess by the target's
prediction after it: a Jacobi iteration. The tokens that one guess has been, step after step, trace
an n-gram that the target finds plausible. Those fill a pool, which drafts come from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from forerun.speculation.protocol import Context, Draft, Proposer, Verdict

Trace = tuple[int, ...]  # ends with the current guess
# How sure a token is, by where it comes from.
WRITTEN, TRACED, GUESSED = 0.45, 0.25, 0.05


@dataclass
class _State:
    # Both have one entry a token id at most.
    pool: dict[int, Trace] = field(default_factory=dict)  # an n-gram's rest, by its first token
    last_written: dict[int, int] = field(default_factory=dict)  # a token's latest position
    num_indexed: int = 0
    window: list[Trace] = field(default_factory=list)
    proposed: list[Trace] = field(default_factory=list)


class LookaheadProposer(Proposer):
    def __init__(self, ngram_size: int, window_size: int) -> None:
        self._ngram_size, self._window_size = ngram_size, window_size
        self._states: dict[Context, _State] = {}

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        return list(map(self._draft, contexts, limits))

    def observe(self, context: Context, verdict: Verdict) -> None:
        state = self._states.get(context)
        if state is None:
            return
        window = []
        rows = zip(state.proposed, verdict.draft, verdict.predictions[1:], strict=False)
        for trace, ran, prediction in list(rows)[verdict.num_accepted :]:
            longer = (*(trace if trace[-1] == ran else (ran,)), prediction)[-self._ngram_size :]
            if len(longer) == self._ngram_size:
                state.pool[longer[0]] = longer[1:]
            window.append(longer)
        state.window = window[-self._window_size :]

    def release(self, context: Context) -> None:
        self._states.pop(context, None)

    def _draft(self, context: Context, limit: int) -> Draft:
        state = self._states.get(context) or self._states.setdefault(context, _State())
        tokens, end = context.tokens, len(context.tokens) - 1
        fresh = range(state.num_indexed, end)
        state.last_written.update(zip(tokens[fresh.start : end], fresh, strict=True))
        state.num_indexed = end

        # The text's own n-grams are in the pool too, and come first.
        ngram: Sequence[int] = state.pool.get(tokens[end], ())
        confidence = TRACED
        if (position := state.last_written.get(tokens[end])) is not None:
            ngram, confidence = tokens[position + 1 : position + self._ngram_size], WRITTEN
        missing = self._window_size - len(state.window)
        fillers = [(token,) for token in tokens[max(0, len(tokens) - missing) :]]
        state.proposed = ([(token,) for token in ngram] + state.window + fillers)[:limit]
        confidences = [confidence] * len(ngram) + [GUESSED] * self._window_size
        return Draft([trace[-1] for trace in state.proposed], confidences[: len(state.proposed)])
