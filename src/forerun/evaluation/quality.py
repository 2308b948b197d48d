"""Measures what quantization costs on a text: perplexity, KL divergence, top-token agreement."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forerun.backends.step import Step
from forerun.graph.graph import LOGITS
from forerun.runner.runner import Runner
from forerun.text.tokenizer import Tokenizer

WINDOW = 512
ROWS_AT_ONCE = 64  # of logits, which are large

# A scorer yields, in pieces, the logits of a window's positions from a given one on.
Scorer = Callable[[list[int], int], Iterator[NDArray[np.float32]]]


class Quality(NamedTuple):
    """Holds how closely a model follows its reference on a text."""

    positions: int
    perplexity: float
    reference_perplexity: float
    kl_divergence: float  # from the reference, in nats; the mean over positions
    kl_error: float  # the standard error of that mean
    top_agreement: float


def text_windows(tokenizer: Tokenizer, text: str, limit: int, size: int) -> list[list[int]]:
    """Cuts a text as llama-perplexity does: into whole windows, each beginning with any BOS."""
    tokens, bare = tokenizer.encode(text[: 32 * limit])[:limit], tokenizer.encode("a", False)
    lead = [token for token in tokenizer.encode("a")[:1] if token != bare[0]]
    size = min(size, len(tokens))
    if size < 4:
        raise ValueError(f"the text has {len(tokens)} tokens, which is too few to score")
    firsts = range(0, len(tokens) - size + 1, size)
    return [lead + tokens[first + len(lead) : first + size] for first in firsts]


def scorer_of(runner: Runner) -> Scorer:
    """Returns a scorer that runs steps past the scheduler, so the engine must be idle."""

    def logits(tokens: list[int], first: int) -> Iterator[NDArray[np.float32]]:
        limit = runner.short_rope_limit
        if first < limit < len(tokens):
            yield from logits(tokens[:limit], first)
            first = limit
        memory = runner.new_memory()
        if len(tokens) > limit:
            memory.switch_to_long_rope()
        try:
            memory.open(memory.find_prefix(tokens, 0), len(tokens))
            for start in range(0, len(tokens), runner.max_rows):
                part = tuple(tokens[start : start + runner.max_rows])
                outputs = max(0, min(len(part), start + len(part) - first))
                memory.reserve(start + len(part))
                span = memory.span(tokens, part, start, outputs, start + len(part))
                yield runner.backend.run(Step((span,), [LOGITS])).logits.copy()
                memory.commit(tokens, start + len(part))
        finally:
            memory.release()

    return logits


def _logprobs(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def measure(model: Scorer, reference: Scorer, windows: Sequence[list[int]]) -> Quality:
    """Scores the second half of each window, so that every position has some context."""
    columns: list[NDArray[np.float64]] = []
    for window in tqdm(windows, "Scoring", unit="window", delay=1):
        first = len(window) // 2
        both = [np.concatenate(list(scorer(window[:-1], first))) for scorer in (model, reference)]
        shared = min(logits.shape[1] for logits in both)  # Vocabularies may differ by padding.
        for begin in range(0, len(both[0]), ROWS_AT_ONCE):
            ours, theirs = (_logprobs(each[begin : begin + ROWS_AT_ONCE, :shared]) for each in both)
            actual = np.arange(len(ours)), window[first + 1 + begin :][: len(ours)]
            divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
            agrees = ours.argmax(axis=1) == theirs.argmax(axis=1)
            columns.append(np.stack([ours[actual], theirs[actual], divergence, agrees]))
    table = np.concatenate(columns, axis=1)
    logprob, reference_logprob, divergence, agreement = table.mean(axis=1)
    return Quality(
        table.shape[1],
        float(np.exp(-logprob)),
        float(np.exp(-reference_logprob)),
        float(divergence),
        float(table[2].std()) / math.sqrt(table.shape[1]),
        float(agreement),
    )
