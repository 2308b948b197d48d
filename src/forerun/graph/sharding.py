"""Cuts out one rank's part of a graph, for tensor parallelism.

A row-parallel Linear, such as O or down, is cut by input, and an all-reduce adds up its parts. The
ops that feed it follow their own sharding rules, back to the Linears that are cut by output. The
logits are cut too, into slices of the vocabulary. All else is whole on each rank.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from forerun.graph.graph import LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Pad
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.rows import AllReduce
from forerun.graph.weights import Range, Weight
from forerun.layout import BLOCK_VALUES, PANEL_CHANNELS
from forerun.quantization.formats import FLOAT_FORMATS, Format


def shard(graph: Graph, formats: Mapping[Weight, Format], rank: int, ranks: int) -> Graph:
    @cache  # Two readers of one op, such as layers that share a cache, must still share it.
    def narrow(op: Op, columns: Range) -> Op:
        return op.sharded(columns, narrow)

    def cut_by_input(op: Linear) -> Op:
        format = formats[op.weight]
        begin, end = op.x.split(ranks, format.unit_values, BLOCK_VALUES)[rank]
        x = narrow(op.x, (begin, end))
        # Blocks keep their values. One that two ranks share meets zeros for the other's inputs.
        unit = 1 if format.name in FLOAT_FORMATS else format.unit_values
        columns = begin // unit * unit, min(-(-end // unit) * unit, op.x.width)
        if columns != (begin, end):
            x = Pad(x, begin - columns[0], columns[1] - columns[0])
        weight = op.weight.sliced((0, op.width), columns)
        return AllReduce(Linear(x, weight, None if rank else op.bias))

    def rule(original: Op, op: Op) -> Op:
        if original is graph.outputs[LOGITS]:
            return narrow(op, op.split(ranks, PANEL_CHANNELS)[rank])
        return cut_by_input(op) if isinstance(op, Linear) and op.is_row_parallel else op

    own = graph.rewritten(rule)
    head = next(each for each in own.weights if each.shard and each.whole == graph.head)
    return replace(own, head=head)
