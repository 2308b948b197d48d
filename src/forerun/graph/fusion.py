"""Defines the passes that merge plain ops into the larger ones of a plan. None changes a bit."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.graph.ops.elementwise import Activate, Add, Multiply, Scale
from forerun.graph.ops.experts import Combine, ExpertLinear
from forerun.graph.ops.linear import FusedLinear, HeadLinear, Linear, PackActivations
from forerun.graph.ops.norm import RmsNorm
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import Constant, Select
from forerun.graph.weights import Weight
from forerun.layout import Activation, Encoding
from forerun.quantization.formats import Format


def select_early(graph: Graph, knows_places: bool = False) -> Graph:
    """Moves each Select up past the ops whose other rows nothing reads, to spare those rows.

    For a backend that `knows_places`, it passes attention too. So a prompt's rows skip all the last
    layers that store no keys of their own, which are most of a small Gemma 4.
    """
    whole = {op for op in graph.outputs.values() if not op.selected}  # They need every token's row.
    for op in reversed(graph.ops):
        if not isinstance(op, Select) and (op.needs_every_token(knows_places) or op in whole):
            whole.update([op, *op.inputs().values()])
    selections: dict[Op, Op] = {}

    def selected(op: Op) -> Op:
        return op if op.selected or not op.width else selections.setdefault(op, Select(op))

    def rule(original: Op, op: Op) -> Op:
        if original in whole:
            return op
        return selected(op.x) if isinstance(op, Select) else op.with_inputs(selected)

    return graph.rewritten(rule)


def pack_activations(graph: Graph, packing_of: Callable[[Weight], tuple[Encoding, int]]) -> Graph:
    """Splits each Linear into PackActivations and FusedLinear. Q, K and V share the first."""
    packs: dict[tuple[Op, tuple[Encoding, int]], PackActivations] = {}

    @cache
    def constant(values: tuple[float, ...], is_selected: bool) -> Op:
        return Select(constant(values, False)) if is_selected else Constant(values)

    def rule(_: Op, op: Op) -> Op:
        if not isinstance(op, Linear | ExpertLinear | HeadLinear):
            return op
        key = op.x, packing_of(op.weight)
        if key not in packs:
            packs[key] = PackActivations(*key)
        if isinstance(op, HeadLinear):
            return FusedLinear(packs[key], op.weight, routes=constant(op.routes, op.selected))
        return FusedLinear(packs[key], op.weight, op.bias, routes=op.inputs().get("routes"))

    return graph.rewritten(rule)


def fuse(graph: Graph, formats: Mapping[Weight, Format]) -> Graph:
    """Merges small ops into their neighbours, in a graph whose activations are packed.

    A product is merged only into its sole reader, so that none runs twice.
    """
    readers, shared = _readers(graph), set[Op]()

    def is_open(product: FusedLinear | Combine) -> bool:
        return product.residual is None and product not in shared

    def are_twins(gate: FusedLinear, up: FusedLinear) -> bool:
        alike = gate.inputs() == up.inputs() and formats[gate.weight] == formats[up.weight]
        return alike and is_open(gate) and is_open(up)

    def fused(op: Op) -> Op:
        match op:
            case PackActivations(x=RmsNorm(bias=None) as norm) if norm.weight.shape[0] == op.width:
                return replace(op, x=norm.x, norm_weight=norm.weight, epsilon=norm.epsilon)
            case Multiply(
                x=Activate(x=FusedLinear(bias=None, gate=None, factor=1) as gate) as activated,
                y=FusedLinear(gate=None, factor=1) as up,
            ) if activated not in shared and are_twins(gate, up):
                return replace(up, gate=gate.weight, activation=activated.activation)
            case Scale(x=FusedLinear(factor=1) | Combine(factor=1) as product) if is_open(product):
                return replace(product, factor=op.factor)
            case Add(y=FusedLinear(routes=None) | Combine() as product) if is_open(product):
                return replace(product, residual=op.x)
            case StoreKv(keys=Rope() as rope, angles=None) if rope.head_dim == op.cache.head_dim:
                return replace(op, keys=rope.x, angles=rope.angles)
            case Attend(queries=Rope() as rope, angles=None) if rope.head_dim == op.cache.head_dim:
                return replace(op, queries=rope.x, angles=rope.angles)
        return op

    def rule(original: Op, op: Op) -> Op:
        result = fused(op)
        if readers[original] > 1:
            shared.add(result)
        return result

    return graph.rewritten(rule)


def fuse_activations(graph: Graph) -> Graph:
    """Has a product apply the GELU that alone reads it, as in an encoder's MLP."""
    readers = _readers(graph)

    def rule(original: Op, op: Op) -> Op:
        match op:
            case Activate(
                x=FusedLinear(activation=None, factor=1, residual=None, routes=None) as product,
                activation=Activation.GELU | Activation.GELU_TANH,
            ) if readers[original.inputs()["x"]] == 1:
                return replace(product, activation=op.activation)
        return op

    return graph.rewritten(rule)


def pack_results(graph: Graph) -> Graph:
    """Has a product pack its own result, if that is all that is done with it. It saves an event."""
    readers = _readers(graph)

    def rule(original: Op, op: Op) -> Op:
        match op:
            case PackActivations(x=FusedLinear(residual=None) as product, norm_weight=None):
                # A task has a panel's results at a time, and a unit's scale needs several.
                if readers[original.inputs()["x"]] == 1 and op.packing[0] != Encoding.PACKED_UNITS:
                    return replace(product, packing=op.packing)
        return op

    return graph.rewritten(rule)


def fully_fused(graph: Graph, formats: Mapping[Weight, Format]) -> Graph:
    """Applies all these passes, for the kernels in csrc."""
    graph = select_early(graph, knows_places=True)
    graph = pack_activations(graph, lambda weight: formats[weight].packing)
    return pack_results(fuse_activations(fuse(graph, formats)))


def _readers(graph: Graph) -> Counter[Op]:
    sources = (source for op in graph.ops for source in op.inputs().values())
    return Counter([*sources, *graph.outputs.values()])
