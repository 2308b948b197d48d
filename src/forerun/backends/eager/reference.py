"""The oracle: every op as its definition says, on NumPy or on any PyTorch device.

It keeps activations unquantized and uses the library's products, so it agrees with the kernels
within a tolerance and makes no promise about bits.
"""

import numpy as np
from numpy.typing import NDArray

from forerun.backends.eager import maths
from forerun.backends.eager.attention import PagedAttention
from forerun.backends.eager.kernels import Gated, Kernel, Rows, Tensor
from forerun.backends.eager.maths import cast
from forerun.backends.eager.spaces import Arrays
from forerun.backends.step import Setup
from forerun.graph import ops
from forerun.graph.ops import Weight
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
    label = "the reference"
    attention = PagedAttention

    def __init__(self, arrays: Arrays, setup: Setup) -> None:
        self.space, self._setup = arrays, setup
        self._matrices: dict[Weight, _Matrix] = {}

    def prepared(self, function: maths.Function) -> maths.Function:
        return function

    def bind(self, op: ops.Op) -> Kernel | None:
        arrays, xp = self.space, self.space.xp
        match op:
            case ops.Embed():
                table = self._matrix(op.table)
                return lambda rows: table.rows(rows.tokens)
            case ops.Linear():
                matrix = self._matrix(op.weight)
                return self._biased(lambda _, x: matrix.times(x), op.bias)
            case ops.RmsNorm():
                return self._biased(self._norm(self._vector(op.gains), op.epsilon), op.bias)
            case ops.Normalize():
                return self._norm(arrays.put(np.full(op.width, op.gain, np.float32)), op.epsilon)
            case ops.Angles():
                both = op.frequencies, op.long_frequencies or op.frequencies
                sets = arrays.put(np.array(both, np.float32))

                def angles(rows: Rows) -> Tensor:
                    frequencies = sets[arrays.put(rows.rope_sets)]
                    turns = arrays.put(rows.positions.astype(np.float32))[:, None] * frequencies
                    return xp.concatenate([xp.cos(turns), xp.sin(turns)], axis=1) * op.amplitude

                return angles
            case ops.Rope():
                rotate, head_dim = self.prepared(maths.rotate), self._setup.graph.cache.head_dim
                return lambda _, x, angles: rotate(xp, x, angles, head_dim)
            case ops.Attention():
                return self.attention(arrays, self._setup, op)
            case Gated():
                gated = self.prepared(maths.gated)
                return lambda _, gate, up: gated(xp, gate, up, op.activation)
            case ops.Activate():
                return lambda _, x: maths.activate(xp, x, op.activation, arrays.erf)
            case ops.Add():
                return lambda _, x, y: x + y
            case ops.Multiply():
                return lambda _, x, y: x * y
            case ops.Scale():
                return lambda _, x: x * op.factor
            case ops.Pad():

                def pad(_: Rows, x: Tensor) -> Tensor:
                    padded = xp.zeros((len(x), op.width), dtype=x.dtype, device=x.device)
                    padded[:, op.before : op.before + op.x.width] = x
                    return padded

                return pad
        return None

    def _norm(self, gains: Tensor, epsilon: float) -> Kernel:
        norm, xp = self.prepared(maths.rms_norm), self.space.xp
        return lambda _, x: norm(xp, x, gains, epsilon)

    def _biased(self, kernel: Kernel, weight: Weight | None) -> Kernel:
        if weight is None:
            return kernel
        bias = cast(self._vector(weight), self.space.dtype)

        def biased(rows: Rows, x: Tensor) -> Tensor:
            result = kernel(rows, x)
            return (result.reshape(-1, len(bias)) + bias).reshape(result.shape)

        return biased

    def _vector(self, weight: Weight) -> Tensor:
        self.space.held_bytes += self._setup.weights[weight].nbytes
        return self.space.put(self._setup.weights[weight].view(np.float32))

    def _matrix(self, weight: Weight) -> _Matrix:
        if weight not in self._matrices:
            format, data = self._setup.formats[weight], self._setup.weights[weight]
            self._matrices[weight] = _Matrix(self.space, format, data, weight.shape)
        return self._matrices[weight]
