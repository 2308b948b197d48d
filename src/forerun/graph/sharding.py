"""One rank's part of a graph, for tensor parallelism.

Q, K, V, gate, up and the head are cut by output. O and down are cut by input, and an all-reduce
adds up their parts. All else is whole on each rank, and the logits are a slice of the vocabulary.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from forerun.graph import ops
from forerun.graph.ops import Graph, Op, Part, Weight
from forerun.layout import BLOCK_VALUES, PANEL_CHANNELS
from forerun.quantization.formats import FLOAT_FORMATS, Format

Range = tuple[int, int]


def shares(total: int, count: int, *units: int) -> list[Range]:
    """Nearly equal ranges, in the first of the units of which there are enough."""
    unit = next((each for each in units if total > each * (count - 1)), 1)
    pieces = -(-total // unit)
    return list(pairwise(min(-(-pieces * i // count) * unit, total) for i in range(count + 1)))


def query_heads(heads: int, kv_heads: int, ranks: int) -> list[Range]:
    """Each rank has whole KV heads or, if those are too few, some of one's query heads."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        return shares(heads, ranks, group)
    return [
        (index * group + begin, index * group + end)
        for index, (first, last) in enumerate(shares(ranks, kv_heads))
        for begin, end in shares(group, last - first)
    ]


def _cut(weight: Weight, rows: Range, columns: Range | None = None) -> Weight:
    sizes = [end - begin for begin, end in filter(None, (rows, columns))]
    shape = *sizes, *weight.shape[len(sizes) :]
    return weight._replace(shape=shape, part=Part(weight.shape, rows[0], (columns or (0, 0))[0]))


def shard(graph: Graph, formats: Mapping[Weight, Format], rank: int, ranks: int) -> Graph:
    _, kv_heads, head_dim = graph.cache
    heads = next(op.width for op in graph.ops if isinstance(op, ops.Attention)) // head_dim
    widths = (op.width for op in graph.ops if isinstance(op, ops.Multiply))
    if ranks > min(heads, graph.logits.width, *widths):
        raise ValueError(f"a model of {heads} attention heads is too small for {ranks} ranks")
    first, last = query_heads(heads, kv_heads, ranks)[rank]
    group = heads // kv_heads
    own_keys = first // group * head_dim, -(-last // group) * head_dim

    def narrowed(op: Op, columns: Range) -> Op:
        match op:
            case ops.Linear():
                bias = op.bias and _cut(op.bias, columns)
                return ops.Linear(op.x, _cut(op.weight, columns), bias)
            case ops.Attention():
                keys, values = (narrowed(each, own_keys) for each in (op.keys, op.values))
                return replace(op, queries=narrowed(op.queries, columns), keys=keys, values=values)
            case ops.Multiply():
                return ops.Multiply(narrowed(op.x, columns), narrowed(op.y, columns))
        assert isinstance(op, ops.Rope | ops.RmsNorm | ops.Activate | ops.Scale)
        return replace(op, x=narrowed(op.x, columns))

    def rule(original: Op, op: Op) -> Op:
        if original is graph.logits:
            return narrowed(op, shares(op.width, ranks, PANEL_CHANNELS)[rank])
        if not (isinstance(op, ops.Linear) and isinstance(op.x, ops.Attention | ops.Multiply)):
            return op
        format = formats[op.weight]
        unit = 1 if format.name in FLOAT_FORMATS else format.unit_values
        begin, end = first * head_dim, last * head_dim
        if isinstance(op.x, ops.Multiply):
            begin, end = shares(op.x.width, ranks, format.unit_values, BLOCK_VALUES)[rank]
        x = narrowed(op.x, (begin, end))
        # Blocks keep their values. One that two ranks share meets zeros for the other's inputs.
        columns = begin // unit * unit, min(-(-end // unit) * unit, op.x.width)
        if columns != (begin, end):
            x = ops.Pad(x, begin - columns[0], columns[1] - columns[0])
        weight = _cut(op.weight, (0, op.width), columns)
        return ops.AllReduce(ops.Linear(x, weight, None if rank else op.bias))

    cache = graph.cache._replace(heads=(own_keys[1] - own_keys[0]) // head_dim)
    return replace(graph.rewritten(rule), cache=cache)
