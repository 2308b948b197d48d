"""The definitions of the ops that work row by row, for NumPy or PyTorch as `xp`.

Each computes in float32, and gives its result in the type of its input.
"""

from collections.abc import Callable
from typing import Any

from forerun.backends.eager.kernels import Tensor
from forerun.layout import Activation

Function = Callable[..., Tensor]


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x.astype(dtype, copy=False) if hasattr(x, "astype") else x.to(dtype)


def rms_norm(xp: Any, x: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    """Each run of len(gains) columns by itself."""
    groups = cast(x, xp.float32).reshape(-1, gains.shape[0])
    groups = groups / xp.sqrt((groups * groups).mean(axis=1, keepdims=True) + epsilon) * gains
    return cast(groups.reshape(x.shape), x.dtype)


def rotate(xp: Any, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
    half = angles.shape[1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    heads = cast(x, xp.float32).reshape(x.shape[0], -1, head_dim)
    first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    turned = xp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)
    return cast(turned.reshape(x.shape), x.dtype)


def activate(xp: Any, x: Tensor, activation: Activation, erf: Any = None) -> Tensor:
    wide = cast(x, xp.float32)
    if activation == Activation.GELU:
        result = wide / 2 * (1 + erf(wide * 0.7071067812))
    elif activation == Activation.GELU_TANH:
        result = wide / 2 * (1 + xp.tanh(0.7978845608 * (wide + 0.044715 * wide**3)))
    else:
        result = (wide if activation == Activation.SILU else 1) / (1 + xp.exp(-wide.clip(min=-88)))
    return cast(result, x.dtype)


def gated(xp: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return activate(xp, gate, activation) * up
