"""Cuts out one rank's part of a graph, for tensor parallelism.

A row-parallel Linear, such as O or down, is cut by input, and an all-reduce adds up its parts. The
ops that feed it follow their own sharding rules, back to the Linears that are cut by output. The
logits are cut too, into slices of the vocabulary. All else is whole on each rank.

Every rank runs the whole router, and a slice of each expert's inner width. If the experts are too
narrow to cut between blocks, each rank has some of them whole.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from forerun.arithmetic import ceil_div
from forerun.graph.graph import LOGITS, Graph
from forerun.graph.op import Op, shares
from forerun.graph.ops.elementwise import Add, Pad, ScaleRows
from forerun.graph.ops.experts import Combine, ExpertLinear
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
        columns = begin // unit * unit, min(ceil_div(end, unit) * unit, op.x.width)
        if columns != (begin, end):
            x = Pad(x, begin - columns[0], columns[1] - columns[0])
        weight = op.weight.sliced((0, op.width), columns)
        return AllReduce(Linear(x, weight, None if rank else op.bias))

    def cut_experts(down: ExpertLinear) -> Op:
        (channels, inner), unit = down.weight.shape, formats[down.weight].unit_values
        if inner > unit * (ranks - 1):
            columns = shares(inner, ranks, unit)[rank]
            weight, bias = down.weight.sliced((0, channels), columns), None if rank else down.bias
            return replace(down, x=narrow(down.x, columns), weight=weight, bias=bias)
        if ranks > (count := down.weight.experts):
            raise ValueError(f"{count} experts of {inner} channels are too few for {ranks} ranks")
        return _with_experts(down, shares(count, ranks)[rank])

    def rule(original: Op, op: Op) -> Op:
        if original is graph.outputs[LOGITS]:
            return narrow(op, op.split(ranks, PANEL_CHANNELS)[rank])
        match op:
            case Linear(is_row_parallel=True):
                return cut_by_input(op)
            case Combine(x=ExpertLinear() as down):
                return AllReduce(replace(op, x=cut_experts(down)))
            # A shared expert joins the others before their all-reduce, which spares it its own.
            case ScaleRows(x=AllReduce() as total):
                return AllReduce(replace(op, x=total.x))
            case Add(x=AllReduce() as first, y=AllReduce() as second):
                return AllReduce(Add(first.x, second.x))
        return op

    own = graph.rewritten(rule)
    head = next(each for each in own.weights if each.shard and each.whole == graph.head)
    return replace(own, head=head)


def _with_experts(op: Op, experts: Range) -> Op:
    """Returns a part of a mixture of experts, in which the others give zeros."""
    if not isinstance(op, ExpertLinear):
        return op.with_inputs(lambda x: _with_experts(x, experts))
    x = _with_experts(op.x, experts) if op.has_input_per_choice else op.x
    bias = op.bias and op.bias.of_experts(experts)
    return replace(op, x=x, weight=op.weight.of_experts(experts), bias=bias)
