"""Lays out an adapter's factors for the native kernels, as csrc/kernels/lora.h reads them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.graph.graph import Graph
from forerun.graph.lora import Adapter
from forerun.graph.ops.linear import Linear
from forerun.graph.weights import Operand
from forerun.layout import BLOCK_VALUES, PANEL_CHANNELS

if TYPE_CHECKING:
    from forerun import _core

NO_BYTES = np.empty(0, np.uint8)


Entry = tuple[NDArray[np.uint8], NDArray[np.uint8], int, bool, float]


def entries(adapter: Adapter, graph: Graph, operands: Iterable[Operand]) -> list[Entry]:
    """Returns each operand's A and B, its rank, whether those are float16, and its scale."""
    products: dict[Operand, Linear] = {op.weight: op for op in graph.ops if isinstance(op, Linear)}

    def entry(weight: Operand) -> Entry:
        if weight not in products or not (factors := adapter.factors_of(products[weight])):
            return NO_BYTES, NO_BYTES, 0, False, 0
        a, b, scale = factors
        a = np.pad(a, [(0, 0), (0, -a.shape[1] % BLOCK_VALUES)])
        b = np.pad(b, [(0, -len(b) % PANEL_CHANNELS), (0, 0)])
        panels = b.reshape(-1, PANEL_CHANNELS, len(a)).swapaxes(1, 2).ravel()
        return a.ravel().view(np.uint8), panels.view(np.uint8), len(a), a.itemsize == 2, scale

    return list(map(entry, operands))


def bind(adapter: Adapter, graph: Graph, operands: Iterable[Operand]) -> _core.Adapter:
    """Returns the adapter for a plan's operands."""
    bound: _core.Adapter = native.core().Adapter(entries(adapter, graph, operands))
    return bound
