"""Represents a LoRA adapter, and adds its products to a graph.

An adapter is never merged into the weights. A product computes W x + B (scale * A x) for the rows
that have one, so sequences with different adapters, or with none, share a step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.graph.graph import Graph
from forerun.graph.op import Kernel, Op, ReferenceContext, RowUse, Tensor, cast
from forerun.graph.ops.elementwise import Add, Gather
from forerun.graph.ops.linear import FusedLinear, Linear, Shrink
from forerun.graph.weights import Weight


class Factors(NamedTuple):
    """Holds an adapter's two matrices for one weight, both in float32 or in float16."""

    a: NDArray[np.floating]  # [rank, inputs]
    b: NDArray[np.floating]  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """An Adapter holds factors for some of a model's matrices."""

    factors: Mapping[Weight, Factors]  # by whole weights, with their columns as they are stored
    digest: bytes  # of all that. A name would not do, since it can be given to other weights.
    adapts_images: bool = False  # It has factors for the image encoder too, which are not here.

    def factors_of(self, product: Linear) -> Factors | None:
        """Returns the factors for a product, whose weight may be sorted or one rank's slice."""
        weight, (channels, inputs) = product.weight, product.weight.shape
        if not (whole := self.factors.get(weight.whole._replace(is_sorted=False))):
            return None
        _, top, left, *_ = weight.shard or ((), 0, 0)
        columns = list(product.x.order) if isinstance(product.x, Gather) else slice(inputs)
        return Factors(whole.a[:, left:][:, columns], whole.b[top:][:channels], whole.scale)


@dataclass(eq=False)
class LowRank(Op):
    """Computes B (scale * A x) for each row whose adapter has factors for a product, or else 0."""

    x: Op
    channels: int
    factors_in: Callable[[Adapter], Factors | None]

    row_use, custom_op = RowUse.OWN, "LoRA"

    def result_width(self) -> int:
        return self.channels

    def reference(self, on: ReferenceContext) -> Kernel:
        def low_rank(rows: Any, x: Tensor) -> Tensor:
            result, end = on.put(np.zeros((len(x), self.channels), np.float32)), 0
            for span in rows.step.spans:
                begin, end = end, end + (span.num_outputs if self.selected else len(span.tokens))
                if span.adapter and (own := self.factors_in(rows.step.adapters[span.adapter])):
                    a, b = (on.put(each.astype(np.float32)) for each in (own.a, own.b))
                    result[begin:end] = (cast(x[begin:end], a.dtype) @ a.T * own.scale) @ b.T
            return cast(result, x.dtype)

        return low_rank


def with_low_rank_products(graph: Graph) -> Graph:
    """Adds an adapter's product to each of a plain graph's, as an op of its own."""

    def rule(_: Op, op: Op) -> Op:
        if not isinstance(op, Linear):
            return op
        return Add(op, LowRank(op.x, op.width, partial(Adapter.factors_of, product=op)))

    return graph.rewritten(rule)


def with_adapters(graph: Graph) -> Graph:
    """Lets each product of a fused graph add an adapter's. Rows without one keep their bits."""

    def rule(_: Op, op: Op) -> Op:
        if not isinstance(op, FusedLinear) or op.routes:
            return op
        shrunk_gate = Shrink(op.x, op.gate) if op.gate else None
        return replace(op, shrunk=Shrink(op.x, op.weight), shrunk_gate=shrunk_gate)

    return graph.rewritten(rule)
