"""Cuts the products whose weights stay on the CPU out of a graph that runs on a GPU.

Attention, recurrence and all caches stay on the GPU. So each of the CPU's parts is a function of
some rows alone, and where a product runs changes no bit.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from forerun.graph.graph import Graph
from forerun.graph.op import Op, RowUse
from forerun.graph.ops.elementwise import (
    Activate,
    Add,
    ClampedSwiglu,
    Multiply,
    Slice,
    concatenated,
)
from forerun.graph.ops.experts import ExpertLinear
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.rows import Input
from forerun.graph.weights import Weight
from forerun.quantization.formats import Format

ROWS, ROUTES, RESULT = "rows", "routes", "result"  # the inputs and the output of a CPU's part


class Split(NamedTuple):
    """A Split says which matrices stay on the CPU."""

    on_cpu: frozenset[Weight] = frozenset()
    cached: frozenset[Weight] = frozenset()  # of those experts; each layer has `slots` on the GPU
    slots: int = 0

    def in_slots(self, weight: Weight) -> Weight:
        """Returns the GPU's stand-in for a matrix or a bias of experts."""
        return weight._replace(name=f"slots.{weight.name}", experts=self.slots)

    def cached_weights(self, graph: Graph) -> list[Weight]:
        """Returns the matrices that have slots, and their biases."""
        products = (op for op in graph.ops if isinstance(op, ExpertLinear))
        return [weight for op in products if op.weight in self.cached for weight in op.weights()]

    def with_slots(self, formats: Mapping[Weight, Format]) -> dict[Weight, Format]:
        return {**formats, **{self.in_slots(weight): formats[weight] for weight in self.cached}}


WHOLE = Split()


@dataclass(eq=False)
class Send(Op):
    """Gives rows to a part of the CPU's. If its experts are cached, the result is the routes with
    each id's slot, or -1 where the CPU computes it.
    """

    x: Op
    routes: Op | None
    part: Graph
    is_cached: bool

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.routes.width if self.routes and self.is_cached else 0

    def lower(self) -> None:
        return None


@dataclass(eq=False)
class Receive(Op):
    """Stands for that part's result. The CPU computes it while the GPU works on `meanwhile`."""

    sent: Send
    meanwhile: Op | None = None

    row_use = RowUse.OWN

    def result_width(self) -> int:
        return self.sent.part.outputs[RESULT].width

    def lower(self) -> None:
        return None


@dataclass
class _Part:
    """Holds the products that read the same rows, and all of an MLP that follows from them."""

    x: Op
    routes: Op | None
    ops: list[Op] = field(default_factory=list)
    results: dict[Op, int] = field(default_factory=dict)  # that others read, with their columns

    def copied(self, x: Op, routes: Op | None, change: Callable[[Op], Op] = lambda op: op) -> Op:
        """Returns its results side by side, for other inputs."""
        made = {self.x: x, **({self.routes: routes} if self.routes and routes else {})}
        for op in self.ops:
            made[op] = change(op.with_inputs(made.__getitem__))
        results = [made[op] for op in self.results]
        return concatenated(*results) if len(results) > 1 else results[0]


def movable_weights(graph: Graph) -> Iterator[list[Weight]]:
    """Yields each layer's matrices that may stay on the CPU. Routers and gates are too small."""
    for layer in graph.layers:
        products = (op for op in layer if isinstance(op, Linear | ExpertLinear))
        yield list(dict.fromkeys(op.weight for op in products if not op.weight.is_sensitive))


def _parts(graph: Graph, on_cpu: Collection[Weight]) -> dict[Op, _Part]:
    owners, by_input = dict[Op, _Part](), dict[tuple[Op, Op | None], _Part]()
    for op in graph.ops:
        part = None
        if isinstance(op, Linear | ExpertLinear) and op.weight in on_cpu:
            routes, part = op.inputs().get("routes"), owners.get(op.x)
            if not part or part.routes is not routes:
                part = by_input.setdefault((op.x, routes), _Part(op.x, routes))
        elif isinstance(op, Activate | Multiply | ClampedSwiglu):
            first, *others = map(owners.get, op.inputs().values())
            part = first if all(each is first for each in others) else None
        if part:
            owners[op] = part
            part.ops.append(op)
    read = [
        x for op in graph.ops for x in op.inputs().values() if owners.get(x) is not owners.get(op)
    ]
    for op in [*read, *graph.outputs.values()]:
        if part := owners.get(op):
            part.results.setdefault(op, sum(each.width for each in part.results))
    return owners


def split_graph(graph: Graph, split: Split) -> Graph:
    """Returns the GPU's graph. Each Send in it holds a part of the CPU's."""
    owners, replaced, received = _parts(graph, split.on_cpu), dict[Op, Op](), dict[int, Op]()

    def from_slots(op: Op) -> Op:
        if not isinstance(op, ExpertLinear):
            return op
        bias = op.bias and split.in_slots(op.bias)
        return replace(op, weight=split.in_slots(op.weight), bias=bias)

    def result_of(part: _Part) -> Op:
        x, routes = replaced[part.x], part.routes and replaced[part.routes]
        own = part.copied(Input(ROWS, x.width), routes and Input(ROUTES, routes.width))
        is_cached = part.ops[0].weights()[0] in split.cached
        sent = Send(x, routes, Graph({RESULT: own}), is_cached)
        if not is_cached:
            return Receive(sent)
        # Each side gives zeros for the other's experts.
        return Add(hits := part.copied(x, sent, from_slots), Receive(sent, hits))

    def rule(original: Op, op: Op) -> Op:
        if (part := owners.get(original)) and original in part.results:
            op = received.get(id(part)) or received.setdefault(id(part), result_of(part))
            op = Slice(op, part.results[original], original.width) if len(part.results) > 1 else op
        replaced[original] = op
        return op

    return graph.rewritten(rule)
