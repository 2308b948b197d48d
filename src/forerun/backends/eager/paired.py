"""Defines the ops that plug-ins and PyTorch run as one kernel, where a model's graph has two."""

from dataclasses import dataclass, replace
from typing import Any

from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.op import Kernel, Op, ReferenceContext, Tensor
from forerun.graph.ops.attention import Attend, ChooseBlocks, StoreKv, StorePooled
from forerun.graph.ops.elementwise import Activate, Multiply, activate
from forerun.graph.weights import Weight
from forerun.layout import Activation

GATED_NAMES = {Activation.SILU: "SiluAndMul", Activation.GELU_TANH: "GeluAndMul"}


def gated(xp: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return activate(xp, gate, activation) * up


@dataclass(eq=False)
class Gated(Op):
    """Computes activation(gate) * up."""

    gate: Op
    up: Op
    activation: Activation

    def __post_init__(self) -> None:
        super().__post_init__()
        self.custom_op = GATED_NAMES[self.activation]

    def reference(self, on: ReferenceContext) -> Kernel:
        function = on.compiled(gated)
        return lambda _, gate, up: function(on.xp, gate, up, self.activation)


@dataclass(eq=False)
class Attention(Op):
    """Stores keys and values, and attends over them. Each has its own copy of a shared cache."""

    queries: Op
    keys: Op
    values: Op
    cache: KvCache
    group: int  # of the cache, in the model's graph
    scale: float
    sinks: Weight | None = None
    is_causal: bool = True
    reach: int = 0
    cap: float = 0.0
    blocks: Op | None = None
    block_size: int = 0

    custom_op = "Attention"

    @property
    def is_plain(self) -> bool:
        """Says whether it is the attention that every library has."""
        return not (self.sinks or self.cap or self.blocks or self.cache.latent_dim)

    def result_width(self) -> int:
        return self.queries.width // self.cache.head_dim * self.cache.value_dim


@dataclass(eq=False)
class Choice(Op):
    """Stores pooled keys, and chooses blocks of positions by them."""

    queries: Op
    keys: Op
    cache: KvCache
    group: int
    count: int

    custom_op = "Attention"

    def result_width(self) -> int:
        return self.count


def paired(graph: Graph) -> Graph:
    """Returns the graph with each pair of ops that has one kernel merged into one op."""

    def rule(_: Op, op: Op) -> Op:
        match op:
            case Multiply(x=Activate() as gate) if gate.activation in GATED_NAMES:
                return Gated(gate.x, op.y, gate.activation)
            case Attend(stored=StoreKv(keys=keys, values=values, cache=cache)):
                group, options = graph.group_of(cache), (op.scale, op.sinks, op.is_causal)
                own = Attention(op.queries, keys, values, cache, group, *options, op.reach, op.cap)
                return replace(own, blocks=op.blocks, block_size=op.block_size)
            case ChooseBlocks(stored=StorePooled(keys=keys, cache=cache)):
                return Choice(op.queries, keys, cache, graph.group_of(cache), op.count)
        return op

    return graph.rewritten(rule)


def unpaired(op: Op) -> Op:
    """Returns the plain ops that one of these stands for, or any other op as it is."""
    match op:
        case Gated():
            return Multiply(Activate(op.gate, op.activation), op.up)
        case Attention():
            stored = StoreKv(op.keys, op.values, op.cache)
            plain = Attend(op.queries, stored, op.scale, sinks=op.sinks, is_causal=op.is_causal)
            plain = replace(plain, blocks=op.blocks, block_size=op.block_size)
            return replace(plain, reach=op.reach, cap=op.cap)
        case Choice():
            return ChooseBlocks(op.queries, StorePooled(op.keys, op.cache), op.count)
    return op
