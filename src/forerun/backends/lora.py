"""Lays out an adapter's factors for the native core, as csrc/kernels/lora.h reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.graph.graph import Graph
from forerun.graph.lora import Adapter
from forerun.graph.ops.elementwise import Gather
from forerun.graph.ops.linear import Linear
from forerun.graph.weights import Operand, Weight
from forerun.layout import BLOCK_VALUES, PANEL_CHANNELS

if TYPE_CHECKING:
    from forerun import _core

NO_BYTES = np.empty(0, np.uint8)


def bind(adapter: Adapter, graph: Graph, operands: Sequence[Operand]) -> _core.Adapter:
    """Returns the adapter for a plan's operands, which may be sorted, or one rank's slices."""
    products = (op for op in graph.ops if isinstance(op, Linear))
    orders = {op.weight: list(op.x.order) for op in products if isinstance(op.x, Gather)}

    def entry(weight: Operand) -> tuple[NDArray[np.uint8], NDArray[np.uint8], int, bool, float]:
        key = weight.whole._replace(is_sorted=False) if isinstance(weight, Weight) else None
        if key is None or key not in adapter.factors or not isinstance(weight, Weight):
            return NO_BYTES, NO_BYTES, 0, False, 0
        (a, b, scale), (channels, inputs) = adapter.factors[key], weight.shape
        if weight.shard:
            a, b = a[:, weight.shard.first_column :], b[weight.shard.first_row :]
        a = np.pad(a[:, orders.get(weight, slice(inputs))], [(0, 0), (0, -inputs % BLOCK_VALUES)])
        b = np.pad(b[:channels], [(0, -channels % PANEL_CHANNELS), (0, 0)])
        panels = b.reshape(-1, PANEL_CHANNELS, len(a)).swapaxes(1, 2)
        return (
            a.ravel().view(np.uint8),
            panels.ravel().view(np.uint8),
            len(a),
            a.itemsize == 2,
            scale,
        )

    bound: _core.Adapter = native.core().Adapter(list(map(entry, operands)))
    return bound
