"""Represents a LoRA adapter, and adds its products to a fused graph.

An adapter is never merged into the weights. A product computes W x + B (scale * A x) for the rows
that have one, so sequences with different adapters, or with none, share a step.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.linear import FusedLinear, Shrink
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


def with_adapters(graph: Graph) -> Graph:
    """Lets each product add an adapter's. Rows without one keep their bits."""

    def rule(_: Op, op: Op) -> Op:
        if not isinstance(op, FusedLinear) or op.routes:
            return op
        shrunk_gate = Shrink(op.x, op.gate) if op.gate else None
        return replace(op, shrunk=Shrink(op.x, op.weight), shrunk_gate=shrunk_gate)

    return graph.rewritten(rule)
