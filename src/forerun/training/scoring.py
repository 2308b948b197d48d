"""Measures a speculator's acceptance rate as the engine runs it, beside a bigram table's."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.step import NamedRows, Span
from forerun.graph.graph import HIDDEN_STATE, LAYER_STATES
from forerun.runner.runner import Runner
from forerun.speculation.drafters.runner import DrafterRunner, Work
from forerun.speculation.drafters.speculator import SpeculatorRunner
from forerun.training.corpus import Corpus

ROWS_AT_ONCE = 64


class Acceptance(NamedTuple):
    """Holds the acceptance rates of a speculator and of a bigram table."""

    positions: int
    by_step: list[float]  # of the drafts whose earlier tokens were all accepted
    bigram: float  # of a first token that is the one which most often followed in the training data

    @classmethod
    def of(cls, tried: list[int], accepted: list[int], bigram_hits: int) -> "Acceptance":
        rates = [hits / max(1, count) for hits, count in zip(accepted, tried, strict=True)]
        return cls(tried[0], rates, bigram_hits / max(1, tried[0]))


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
                drafted = np.array(ids) if shortlist is None or runner.picks else shortlist[ids]
                is_right = drafted == tokens[places + 1]
                tried[step] += len(places)
                accepted[step] += int(is_right.sum())
                going = is_right & (remaining[places + 1] > 0)
                places, states = places[going] + 1, runner.next_states(result, going)
                if not len(places):
                    break
    return Acceptance.of(tried, accepted, bigram_hits)


def score_chain(
    runner: DrafterRunner, target: Runner, held_out: Corpus, training: Corpus, steps: int
) -> Acceptance:
    """Measures the same for an EAGLE-3 drafter, whose texts begin with their prompts."""
    table, bigram_hits = bigram_table(training, target.model.vocabulary), 0
    tried, accepted = [0] * steps, [0] * steps
    pool, width = target.pools[0], target.model.hidden_size

    def work(token: int, place: int, inputs: NamedRows) -> list[Work]:
        """Takes pages in turn, since a target with a window has too few for a long text."""
        pages = [page % pool.num_pages for page in range(place // pool.page_size + 1)]
        first = max(1, pool.group.first_seen(place))
        return [Work(Span((token,), place, [pages], 1, first_seen=first), inputs)]

    def draft_at(at: int, tokens: list[int], state: NDArray[Any], is_answer: bool) -> None:
        """Reads one token and, in an answer, drafts for as long as it is right."""
        graph, inputs = runner.graphs.filling, {LAYER_STATES: state}
        for step, place in enumerate(range(at, min(at + steps, len(tokens) - 1))):
            (((top,), outputs),) = runner.run(graph, work(tokens[place], place, inputs))
            tried[step] += is_answer
            token = top if runner.ids is None or runner.picks else runner.ids[top]
            if not is_answer or token != tokens[place + 1]:
                return
            accepted[step] += 1
            graph, inputs = runner.graphs.drafting, {HIDDEN_STATE: outputs[HIDDEN_STATE]}

    for file in held_out.files:
        passages = held_out.passages([file])
        for first in passages.starts():
            text = slice(first, first + passages.remaining[first] + 1)
            tokens, states = passages.tokens[text].tolist(), passages.states[text]
            for at in range(1, len(tokens) - 1):
                if runner.shortlist:
                    runner.shortlist.add([tokens[at]])
                is_answer = bool(states[at, -width:].any())
                bigram_hits += bool(is_answer and table[tokens[at]] == tokens[at + 1])
                draft_at(at, tokens, states[at : at + 1, :-width].astype(np.float32), is_answer)
    return Acceptance.of(tried, accepted, bigram_hits)
