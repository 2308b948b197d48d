"""Defines the spaces whose tensors are arrays, on which the reference can compute."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.eager.kernels import Space
from forerun.graph.op import Tensor
from forerun.machine import reserve_memory


class Arrays(Space, Protocol):
    xp: Any  # NumPy or PyTorch. Only calls that mean the same in both are used.
    dtype: Any  # of activations
    keeps_blocks: bool  # Quantized weights stay so, and are unpacked at each use.

    def erf(self, x: Tensor) -> Tensor: ...

    def put(self, array: NDArray[Any]) -> Tensor:
        """Returns the array in this space, in the type that it has."""

    def empty_cache(self, shape: tuple[int, ...]) -> Tensor: ...


class _NumpyArrays:
    name, xp, dtype, keeps_blocks, held_bytes = "the host", np, np.float32, False, 0

    def erf(self, x: Tensor) -> Tensor:
        return np.vectorize(math.erf, [np.float32])(x)

    def put(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    upload = download = put

    def empty_cache(self, shape: tuple[int, ...]) -> Tensor:
        return reserve_memory(2 * math.prod(shape)).view(np.float16).reshape(shape)


HOST: Arrays = _NumpyArrays()  # type: ignore[assignment]
