"""Runs a drafter on the CPU, wherever its target runs. Its cache has the target's page numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import BackendConfig
from forerun.backends.cpu import CpuBackend
from forerun.backends.step import NamedRows, Span, Step
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.linear import Linear
from forerun.layout import PANEL_CHANNELS
from forerun.models.drafters.parts import SHARED
from forerun.quantization.formats import panel_bytes
from forerun.runner.runner import Runner
from forerun.speculation.drafters.model import DrafterModel
from forerun.speculation.drafters.shortlist import Shortlist

# A shortlist takes this share of the bytes that a step of the target reads, within these tokens.
SHORTLIST_SHARE, SHORTEST, LONGEST = 0.035, 8192, 32768


class Work(NamedTuple):
    """Holds one sequence's part of a pass."""

    span: Span
    states: NDArray[np.float32] | None = None  # for each token, if the graph has an input


class Result(NamedTuple):
    """Holds one sequence's output rows."""

    argmax_ids: list[int]  # as places in the shortlist
    outputs: NamedRows


class DrafterRunner:
    """Holds a backend for each of a drafter's graphs, and the shortlist that their heads have."""

    def __init__(self, model: DrafterModel, target: Runner) -> None:
        self.graphs, layout, shared = model.graphs, model.layout, target.model.layout
        packed = model.packed_weights(target.num_threads)
        self._formats = dict(layout.formats)
        self._weights = layout.views(packed)
        used = {weight for graph in self.graphs.all for weight in graph.weights}
        for alias in used - layout.extents.keys():
            weight = alias._replace(name=alias.name.removeprefix(SHARED))
            self._weights[alias] = target.packed[slice(*shared.extents[weight])]
            if weight in shared.formats:
                self._formats[alias] = shared.formats[weight]
        self.shortlist = self._shortlist(model, target)
        self.ids = self.shortlist.ids if self.shortlist else model.head_ids  # of the logits

        block, pool = self.graphs.block, target.pools[0]
        self.max_rows = max(target.max_rows + pool.page_size, block.size if block else 0)
        self.backends: dict[Graph, CpuBackend] = {}
        for graph in self.graphs.all:
            short = self._shortened(graph)
            pages = (pool.num_pages,) * len(graph.cache_groups)
            sizes = pages, pool.page_size, self.max_rows, target.num_threads
            config = BackendConfig(short, self._formats, self._weights, *sizes)
            first = self.backends.get(self.graphs.filling)
            self.backends[graph] = CpuBackend(config, first.cache if first else None)
        if self.shortlist:
            self.shortlist.reset()

    def _shortlist(self, model: DrafterModel, target: Runner) -> Shortlist | None:
        head = self.graphs.drafting.head
        assert head
        panels = SHORTLIST_SHARE * target.model.bytes_read(1)
        panels //= panel_bytes(self._formats[head], head.shape[1])
        size = min(max(int(panels) * PANEL_CHANNELS, SHORTEST), LONGEST)
        if size >= head.shape[0] or head.shape[0] < target.model.vocabulary:
            return None
        return Shortlist(size, () if model.common is None else model.common.tolist())

    def _shortened(self, graph: Graph) -> Graph:
        if not (self.shortlist and (head := graph.head)):
            return graph
        shape = len(self.shortlist.ids), head.shape[1]
        short = head._replace(name=f"short.{head.name}", shape=shape)
        if short not in self._weights:
            format = self._formats[short] = self._formats[head]
            whole = self._weights[head]
            self._weights[short] = self.shortlist.shortened(whole, format, head.shape[1])

        def rule(_: Op, op: Op) -> Op:
            return replace(op, weight=short) if isinstance(op, Linear) and op.weight == head else op

        return graph.rewritten(rule)

    def run(self, graph: Graph, work: Sequence[Work]) -> Iterator[Result]:
        """Yields each span's result, from as few passes as hold them."""
        begin = rows = 0
        for end, each in enumerate(work):
            if rows + len(each.span.tokens) > self.max_rows:
                yield from self._pass(graph, work[begin:end])
                begin, rows = end, 0
            rows += len(each.span.tokens)
        if rows:
            yield from self._pass(graph, work[begin:])

    def _pass(self, graph: Graph, work: Sequence[Work]) -> Iterator[Result]:
        groups = len(graph.cache_groups)
        spans = tuple([span._replace(page_tables=[*span.page_tables] * groups) for span, _ in work])
        states = [each for _, each in work if each is not None]
        inputs = {name: np.concatenate(states) for name in graph.inputs}
        names = [name for name, op in graph.outputs.items() if op.width]
        ids, outputs, _ = self.backends[graph].run(Step(spans, names, inputs=inputs))
        end = 0
        for span in spans:
            rows, end = slice(end, end + span.num_outputs), end + span.num_outputs
            yield Result(ids[rows], {name: outputs[name][rows].copy() for name in names})
