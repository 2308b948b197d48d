"""Runs a drafter beside its target, whose page numbers its cache has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import Backend, BackendConfig, Link
from forerun.backends.chain import Picked, run_ahead
from forerun.backends.step import NO_ROWS, NamedRows, Span, Step
from forerun.graph.graph import Graph
from forerun.runner.runner import Runner
from forerun.speculation.drafters.model import MOST_ROWS, DrafterModel
from forerun.speculation.drafters.shortlist import Shortlist


class Work(NamedTuple):
    """Holds one sequence's part of a pass."""

    span: Span
    inputs: NamedRows = NO_ROWS  # with a row for each token


class Result(NamedTuple):
    """Holds one sequence's output rows."""

    argmax_ids: list[int]  # as places in any shortlist, or as tokens from a backend that `picks`
    outputs: NamedRows


class DrafterRunner:
    """Holds a backend for each of a drafter's graphs, and the shortlist that their heads have."""

    def __init__(self, model: DrafterModel, target: Runner) -> None:
        self.graphs, (runnable, formats) = model.graphs, model.runnable(target.model)
        weights = model.layout.views(model.packed_weights(target.num_threads))
        for alias, weight in model.shared_weights().items():
            weights[alias] = target.packed[slice(*target.model.layout.extents[weight])]
        self.shortlist = None
        self.ids = None if model.head_ids is None else model.head_ids.astype(np.int32)  # of logits
        if size := model.shortlist_size(target.model):
            common = () if model.common is None else model.common.tolist()
            self.shortlist = Shortlist(size, common, self._refresh)
            self.ids = self.shortlist.ids

        block, pool = self.graphs.block, target.pools[0]
        self.max_rows = min(target.max_rows, MOST_ROWS) + pool.page_size
        self.max_rows = max(self.max_rows, block.size if block else 0)
        self.backends: dict[Graph, Backend] = {}
        lender = target.backend
        for graph, own in runnable.items():
            if self.shortlist and graph.head and own.head and own.head not in weights:
                whole = weights[graph.head], formats[graph.head], graph.head.shape[1]
                weights[own.head] = self.shortlist.shortened(*whole)
            pages = (pool.num_pages,) * len(graph.cache_groups)
            sizes = pages, pool.page_size, self.max_rows, target.num_threads
            config = BackendConfig(own, formats, weights, *sizes)
            shares = graph is self.graphs.drafting
            config = replace(config, head_tokens=self.ids, lender=lender, shares_cache=shares)
            self.backends[graph] = lender = target.placement.drafter_platform.build(config)
        self.picks, self._last = lender.picks, lender
        if self.shortlist:
            self.shortlist.reset()

    def _refresh(self, array: NDArray[Any], begin: int, end: int) -> None:
        self._last.refresh(array, begin, end)  # It knows the weights of all the others.

    def run(self, graph: Graph, work: Sequence[Work]) -> Iterator[Result]:
        """Yields each span's result."""
        for some in self._passes(work):
            step = self._step(graph, work[some])
            names = [name for name, op in graph.outputs.items() if op.width]
            names = names if any(span.num_outputs for span in step.spans) else []
            ids, outputs, *_ = self.backends[graph].run(step._replace(outputs=names))
            end = 0
            for span in step.spans:
                rows, end = slice(end, end + span.num_outputs), end + span.num_outputs
                yield Result(ids[rows], {name: each[rows].copy() for name, each in outputs.items()})

    def draft(self, work: Sequence[Work], lengths: Sequence[int]) -> Iterator[list[Picked]]:
        """Yields each span's whole draft, from backends that `pick`. A span has the Pick of its
        draft's first token. It is the work that fills a chain's cache, or else a block.
        """
        graphs, block = self.graphs, self.graphs.block
        filling, drafting = self.backends[graphs.filling], self.backends[graphs.drafting]
        for some in self._passes(work, drafting.kept_rows):
            step = self._step(graphs.drafting if block else graphs.filling, work[some])
            own = lengths[some]
            if not block:
                yield from run_ahead(step, [filling] + [drafting] * (max(own) - 1), own)
            elif block.markov:
                first = [Span(each.tokens[:1], 0, (), 1, picks=each.picks) for each in step.spans]
                plain = Step(tuple([each._replace(picks=None) for each in step.spans]))
                markov = [self.backends[block.markov]] * max(own)
                yield from run_ahead(Step(tuple(first)), markov, own, Link(drafting, plain))
            else:
                result = drafting.run(Step(tuple(map(_picking_in_each_row, step.spans))))
                picks = zip(result.argmax_ids, result.chances, strict=True)
                for span, length in zip(step.spans, own, strict=True):
                    yield list(islice(picks, span.num_outputs))[:length]

    def _passes(self, work: Sequence[Work], most_outputs: float = np.inf) -> Iterator[slice]:
        """Cuts some work into as few passes as hold it."""
        begin = rows = outputs = 0
        for end, (span, *_) in enumerate(work):
            rows, outputs = rows + len(span.tokens), outputs + span.num_outputs
            if end > begin and (rows > self.max_rows or outputs > most_outputs):
                yield slice(begin, end)
                begin, rows, outputs = end, len(span.tokens), span.num_outputs
        if work:
            yield slice(begin, len(work))

    def _step(self, graph: Graph, work: Sequence[Work]) -> Step:
        groups, names = len(graph.cache_groups), work[0].inputs
        spans = tuple([e.span._replace(page_tables=[*e.span.page_tables] * groups) for e in work])
        return Step(spans, inputs={n: np.concatenate([e.inputs[n] for e in work]) for n in names})


def _picking_in_each_row(span: Span) -> Span:
    (first,) = span.picks or ()
    picks = [first._replace(position=first.position + row) for row in range(span.num_outputs)]
    return span._replace(picks=picks)
