"""Cuts a model down to the few layers that a GPU's self-test runs, with random weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from forerun.graph.graph import POSITIONS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, ChooseBlocks
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.rows import Embed, Input, NgramRows
from forerun.graph.weights import Weight
from forerun.quantization.formats import Format

VOCABULARY = 2048
CHOSEN_BLOCKS = 3  # A short test then has more than a row may choose.


def formats_of(miniature: Graph, formats: Mapping[Weight, Format]) -> dict[Weight, Format]:
    """Returns a miniature's share of a model's formats."""
    named = {weight.name: each for weight, each in formats.items()}
    return {w: formats.get(w, named[w.name]) for w in miniature.weights if len(w.shape) == 2}


def miniatures(graph: Graph) -> Iterator[Graph]:
    """Yields the graph with a small vocabulary and ever more of its first layers, and then all."""

    def cut(table: Weight) -> Weight:
        return table._replace(shape=(min(VOCABULARY, table.shape[0]), table.shape[1]))

    def shrunk(_: Op, op: Op) -> Op:
        if isinstance(op, Embed):
            return replace(op, table=cut(op.table))
        if isinstance(op, Attend):  # Gemma 4's scale, with random norms, would magnify rounding.
            return replace(op, scale=min(op.scale, op.cache.head_dim**-0.5))
        if isinstance(op, ChooseBlocks):
            return replace(op, count=CHOSEN_BLOCKS)
        if isinstance(op, NgramRows):  # Any rows that differ will do, and need no file.
            return Input(POSITIONS, op.width)
        if isinstance(op, Linear) and op.weight == graph.head:
            return replace(op, weight=cut(op.weight))
        return op

    small, count = graph.rewritten(shrunk), 2
    while count < len(small.layer_inputs) - 1:
        yield _first_layers(small, count)
        count += max(1, count // 4)
    yield small


def _first_layers(graph: Graph, count: int) -> Graph:
    kept: dict[Op, Op] = {}

    def rule(old: Op, op: Op) -> Op:
        kept[old] = kept[graph.layer_inputs[count]] if old is graph.layer_inputs[-1] else op
        return kept[old]

    return replace(graph.rewritten(rule), layer_inputs=())
