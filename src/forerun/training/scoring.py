"""Measures a speculator's acceptance rate as the engine runs it, beside a bigram table's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.runner.speculator import SpeculatorRunner
from forerun.training.corpus import Corpus

ROWS_AT_ONCE = 64


class Acceptance(NamedTuple):
    """Holds the acceptance rates of a speculator and of a bigram table."""

    positions: int
    by_step: list[float]  # of the drafts whose earlier tokens were all accepted
    bigram: float  # of a first token that is the one which most often followed in the training data


def bigram_table(corpus: Corpus, vocabulary: int) -> NDArray[np.int64]:
    """Returns the token that most often follows each one, or else the commonest of all."""
    tokens = corpus.column("tokens")
    firsts = np.flatnonzero(corpus.column("remaining"))
    pairs, counts = np.unique(tokens[firsts] * vocabulary + tokens[firsts + 1], return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // vocabulary))]
    seen, commonest = np.unique(pairs // vocabulary, return_index=True)
    table = np.full(vocabulary, np.bincount(tokens).argmax())
    table[seen] = pairs[commonest] % vocabulary
    return table


def score(runner: SpeculatorRunner, held_out: Corpus, training: Corpus) -> Acceptance:
    """Measures acceptance from every position of greedy continuations."""
    shape, shortlist = runner.model.shape, runner.model.checkpoint.shortlist
    table, bigram_hits = bigram_table(training, shape.vocabulary), 0
    tried, accepted = [0] * shape.steps, [0] * shape.steps
    for file in held_out.files:
        tokens, remaining, hidden = held_out.passages([file])
        starts = np.flatnonzero(remaining)
        bigram_hits += int((table[tokens[starts]] == tokens[starts + 1]).sum())
        for first in range(0, len(starts), ROWS_AT_ONCE):
            places = starts[first : first + ROWS_AT_ONCE]
            states = runner.first_states(hidden[places].astype(np.float32))
            for step in range(shape.steps):
                result = runner.run(step, tokens[places].tolist(), states)
                ids = result.argmax_ids
                drafted = np.array(ids) if shortlist is None else shortlist[ids]
                is_right = drafted == tokens[places + 1]
                tried[step] += len(places)
                accepted[step] += int(is_right.sum())
                going = is_right & (remaining[places + 1] > 0)
                places, states = places[going] + 1, runner.next_states(result, going)
                if not len(places):
                    break
    rates = [hits / max(1, count) for hits, count in zip(accepted, tried, strict=True)]
    return Acceptance(tried[0], rates, bigram_hits / max(1, tried[0]))
