"""Wraps PyTorch's devices, arrays and tuned ops. It is imported only if a setting asks for it."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from forerun.backends.backend import BackendConfig
from forerun.backends.eager.attention import PagedAttention
from forerun.backends.eager.paired import Attention, Gated
from forerun.backends.eager.reference import Reference
from forerun.errors import logger
from forerun.graph.op import Kernel, Op, Tensor
from forerun.graph.ops.norm import RmsNorm
from forerun.graph.ops.rope import Rope
from forerun.quantization.formats import FLOAT_FORMATS

OLDEST_TRITON = 3, 6
OLDEST_NVIDIA = 8, 0  # The first whose matrix units take bfloat16.


def checked_device(name: str) -> str:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"PyTorch cannot use the device {name!r}: {reason}") from None
    return "cpu" if device.type == "cpu" else str(device)


def device_of_rank(kind: str, local_rank: int) -> str:
    """Returns a local rank's device. A launcher may show each rank only its own GPU."""
    count = getattr(getattr(torch, kind, None), "device_count", lambda: 0)()
    return f"{kind}:{0 if count == 1 else local_rank}"


def triton_obstacle(name: str) -> str:
    """Returns why the triton backend cannot run on a device, or "" if it can."""
    device = torch.device(name)
    if not find_spec("triton"):
        return "it needs `pip install 'forerun[devices]'`, on Linux"
    if device.type == "cpu":
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        return "" if is_interpreted else "it needs a GPU, or TRITON_INTERPRET=1 for its interpreter"
    if device.type != "cuda":
        return "the kernel is for NVIDIA's and AMD's GPUs"
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} finds no GPU"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < OLDEST_NVIDIA:
        return f"{torch.cuda.get_device_name(device)} is older than Ampere"
    return _fault_of_triton()


def _fault_of_triton() -> str:
    try:
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
            return f"Triton {triton.__version__} is too old; 3.6 is needed"
        triton.runtime.driver.active.get_current_target()  # This builds a stub in C.
    except Exception as error:
        return f"Triton does not start: {error!s:.200}"
    return ""


def free_memory(name: str, share: float) -> float | None:
    """Returns the free bytes, or None if the device does not tell, as with shared host memory."""
    device = torch.device(name)
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "mem_get_info"):
        return None
    free, total = module.mem_get_info(device.index)
    held = 0  # by this process, as for the model that another drafts for
    if hasattr(module, "memory_reserved"):  # What PyTorch has freed, it keeps for itself.
        held = module.memory_allocated(device)
        free += module.memory_reserved(device) - held
    return float(min(free, share * total - held))


def to_device(array: NDArray[Any], device: Any) -> Tensor:
    with warnings.catch_warnings():  # of mapped weights being read-only; nothing writes them
        warnings.simplefilter("ignore", UserWarning)
        return torch.from_numpy(array).to(device)


class TorchArrays:
    """Holds tensors on one PyTorch device, as a space of the eager backend."""

    xp, keeps_blocks, erf = torch, True, staticmethod(torch.erf)

    def __init__(self, device: str, config: BackendConfig, dtype: str) -> None:
        """Chooses the activations' type, which follows the matrices' unless `dtype` names one."""
        self.name, self.held_bytes = device, 0
        commonest = Counter(each.name for each in config.formats.values()).most_common(1)[0][0]
        if dtype == "auto" and commonest in FLOAT_FORMATS:
            dtype = commonest
        elif dtype == "auto":
            dtype = {"cpu": "float32", "mps": "float16"}.get(torch.device(device).type, "bfloat16")
        self.dtype = getattr(torch, dtype)

    def put(self, array: NDArray[Any]) -> Tensor:
        return to_device(array, self.name)

    def upload(self, rows: NDArray[np.float32]) -> Tensor:
        return self.put(rows).to(self.dtype)

    def download(self, tensor: Tensor) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = tensor.float().cpu().numpy()
        return rows

    def empty_cache(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.float16, device=self.name)


@cache
def _fused(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns the function, compiled at its first call, or unfused if the compiler is missing."""
    compiled = torch.compile(function, dynamic=True)

    def call(*arguments: Any) -> Tensor:
        nonlocal compiled
        try:
            return compiled(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            logger.warning(
                "torch.compile failed, so %s runs unfused: %.200s", function.__name__, error
            )
            compiled = function
            return function(*arguments)

    return call


class _FusedAttention(PagedAttention):
    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Attends with a group's heads as more rows: given a mask, CUDA fuses no grouped query."""
        heads, group, rows, size = queries.shape
        mixed = functional.scaled_dot_product_attention(
            queries.reshape(1, heads, group * rows, size),
            keys[None].to(queries.dtype),
            values[None].to(queries.dtype),
            visible.repeat(group, 1),
            scale=self.scale,
        )
        return mixed.reshape(queries.shape)


class TorchKernels(Reference):
    """Provides fused attention, and the reference's definitions compiled into one kernel each."""

    label = "PyTorch's tuned kernels"
    attention = _FusedAttention

    def bind(self, op: Op) -> Kernel | None:
        match op:
            case Attention(is_plain=True) | RmsNorm() | Rope() | Gated():
                return super().bind(op)
        return None

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return _fused(function)
