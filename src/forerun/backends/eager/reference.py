"""Runs every op as its definition says, on NumPy or any PyTorch device, as the tests' oracle.

It keeps activations unquantized and uses the library's products, so it agrees with the kernels
within a tolerance and makes no promise about bits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import BackendConfig
from forerun.backends.eager.attention import PagedAttention, PagedChoice
from forerun.backends.eager.paired import Attention, Choice
from forerun.backends.eager.spaces import Arrays
from forerun.graph.op import Kernel, Op, Tensor, cast
from forerun.graph.weights import Weight
from forerun.layout import PANEL_CHANNELS
from forerun.quantization.formats import FLOAT_FORMATS, Format, panel_bytes

VALUES_AT_ONCE = 1 << 23  # that are unpacked


class _Matrix:
    def __init__(
        self, arrays: Arrays, format: Format, data: NDArray[np.uint8], shape: tuple[int, ...]
    ) -> None:
        self._arrays, self._format, (self._channels, self._columns) = arrays, format, shape
        self._panels = arrays.put(data.reshape(-1, panel_bytes(format, self._columns)))
        self._whole: Tensor | None = None
        if format.name in FLOAT_FORMATS or not arrays.keeps_blocks:
            self._whole = arrays.xp.concatenate(list(map(self._unpacked, self._pieces())))
            self._whole, self._panels = self._whole[: self._channels], None
        arrays.held_bytes += (self._panels if self._whole is None else self._whole).nbytes

    def times(self, x: Tensor) -> Tensor:
        if self._whole is not None:
            return x @ self._whole.T
        parts = [x @ self._unpacked(piece).T for piece in self._pieces()]
        return self._arrays.xp.concatenate(parts, axis=1)[:, : self._channels]

    def rows(self, indices: NDArray[np.int64]) -> Tensor:
        put = self._arrays.put
        if self._whole is not None:
            return self._whole[put(indices)]
        panels, places = np.unique(indices // PANEL_CHANNELS, return_inverse=True)
        unpacked = self._unpacked(self._panels[put(panels)])
        return unpacked[put(places * PANEL_CHANNELS + indices % PANEL_CHANNELS)]

    def _pieces(self) -> list[Tensor]:
        step = max(1, VALUES_AT_ONCE // (PANEL_CHANNELS * self._columns))
        return [self._panels[first : first + step] for first in range(0, len(self._panels), step)]

    def _unpacked(self, panels: Tensor) -> Tensor:
        values = self._format.unpack(panels, self._arrays.xp)
        return cast(values[:, : self._columns], self._arrays.dtype)


class Reference:
    """Provides each op's own definition as its kernel, and is the context that those run in."""

    label = "the reference"
    attention = PagedAttention

    def __init__(self, arrays: Arrays, config: BackendConfig) -> None:
        self.space, self.xp, self._config = arrays, arrays.xp, config
        self._matrices: dict[Weight, _Matrix] = {}

    def bind(self, op: Op) -> Kernel | None:
        if isinstance(op, Attention):
            return self.attention(self.space, self._config, op)
        if isinstance(op, Choice):
            return PagedChoice(self.space, self._config, op)
        return op.reference(self)

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return function

    def erf(self, x: Tensor) -> Tensor:
        return self.space.erf(x)

    def put(self, array: NDArray[Any]) -> Tensor:
        return self.space.put(array)

    def vector(self, weight: Weight) -> Tensor:
        self.space.held_bytes += self._config.weights[weight].nbytes
        return self.space.put(self._config.weights[weight].view(np.float32))

    def matrix(self, weight: Weight) -> _Matrix:
        if weight not in self._matrices:
            every = weight._replace(expert=None)
            format, data = self._config.formats[every], self._config.weights[every]
            if weight.expert is not None:
                data = data.reshape(weight.experts, -1)[weight.expert]
            self._matrices[weight] = _Matrix(self.space, format, data, weight.shape)
        return self._matrices[weight]
