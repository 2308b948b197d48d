"""The passes that turn plain ops into the larger ones that a plan runs. None changes a bit."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from forerun.graph.ops import (
    Activate,
    Add,
    Attention,
    Graph,
    Linear,
    Multiply,
    Op,
    RmsNorm,
    Rope,
    Scale,
    Select,
    Weight,
)
from forerun.layout import Activation, Encoding
from forerun.quantization.formats import Format


@dataclass(eq=False)
class Stage(Op):
    """`x`, normed if there are gains, in the form that a product reads."""

    x: Op
    encoding: Encoding
    zero_point: int
    gains: Weight | None = None
    epsilon: float = 0.0


@dataclass(eq=False)
class Product(Op):
    """factor * activation(gate @ x) * (weight @ x + bias) + residual"""

    x: Op
    weight: Weight
    bias: Weight | None = None
    gate: Weight | None = None
    activation: Activation | None = None
    factor: float = 1
    residual: Op | None = None
    gains: Weight | None = None  # It norms `x` itself, where that is not staged.
    epsilon: float = 0.0

    def result_width(self) -> int:
        return self.weight.shape[0]


@dataclass(eq=False)
class RotaryAttention(Attention):
    """Rotates its queries and keys as it reads them."""

    angles: Op | None = None


def select_early(graph: Graph) -> Graph:
    """Moves Select up to the last attention: past it, rows that give no result are of no use."""
    attention = [index for index, op in enumerate(graph.ops) if isinstance(op, Attention)]
    if not attention:
        return graph
    # What comes after it in this order feeds no other attention, and so works row by row.
    late = set(graph.ops[attention[-1] + 1 :])
    selections: dict[Op, Op] = {}

    def selected(op: Op) -> Op:
        return op if op.selected else selections.setdefault(op, Select(op))

    def rule(original: Op, op: Op) -> Op:
        if original not in late or not op.inputs():
            return op
        if isinstance(op, Select):
            return selected(op.x)
        return replace(op, **{name: selected(x) for name, x in op.inputs().items()})  # type: ignore[arg-type]

    return graph.rewritten(rule)


def stage_products(graph: Graph, formats: Mapping[Weight, Format]) -> Graph:
    """Splits each Linear into Stage and Product. Those of one input (Q, K, V) share the Stage."""
    stages: dict[tuple[Op, Encoding, int], Stage] = {}

    def rule(_: Op, op: Op) -> Op:
        if not isinstance(op, Linear):
            return op
        key = (op.x, *formats[op.weight].staging)
        if key not in stages:
            stages[key] = Stage(*key)
        return Product(stages[key], op.weight, op.bias)

    return graph.rewritten(rule)


def fuse(graph: Graph, formats: Mapping[Weight, Format]) -> Graph:
    """Takes a staged graph. A product is merged only into its sole reader, so none runs twice."""
    readers = Counter(source for op in graph.ops for source in op.inputs().values())
    readers.update(graph.states)
    shared: set[Op] = set()

    def is_open_product(op: Op) -> bool:
        return isinstance(op, Product) and op.residual is None and op not in shared

    def are_twins(gate: Product, up: Product) -> bool:
        alike = gate.x is up.x and formats[gate.weight] == formats[up.weight]
        return alike and is_open_product(gate) and is_open_product(up)

    def fused(op: Op) -> Op:
        match op:
            case Stage(x=RmsNorm() as norm) if norm.gains.shape == (norm.width,) and not norm.bias:
                return replace(op, x=norm.x, gains=norm.gains, epsilon=norm.epsilon)
            case Multiply(
                x=Activate(x=Product(bias=None, gate=None, factor=1) as gate) as activated,
                y=Product(gate=None, factor=1) as up,
            ) if activated not in shared and are_twins(gate, up):
                return replace(up, gate=gate.weight, activation=activated.activation)
            case Scale(x=Product(factor=1) as product) if is_open_product(product):
                return replace(product, factor=op.factor)
            case Add(y=Product() as product) if is_open_product(product):
                return replace(product, residual=op.x)
            case Attention(queries=Rope() as q, keys=Rope() as k) if q.angles is k.angles:
                return RotaryAttention(q.x, k.x, op.values, op.layer, op.scale, op.window, q.angles)
        return op

    def rule(original: Op, op: Op) -> Op:
        result = fused(op)
        if readers[original] > 1:
            shared.add(result)
        return result

    return graph.rewritten(rule)


def unstage(graph: Graph) -> Graph:
    """For a GPU, where one more event costs more than each product norming its own input."""

    def rule(_: Op, op: Op) -> Op:
        match op:
            case Product(x=Stage() as stage):
                return replace(op, x=stage.x, gains=stage.gains, epsilon=stage.epsilon)
        return op

    return graph.rewritten(rule)
