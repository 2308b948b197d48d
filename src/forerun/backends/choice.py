"""Chooses the platform that runs a model, from the user's settings and what each one lacks."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

from forerun.backends.cpu import ON_CPU, CpuPlatform
from forerun.backends.cuda import nccl
from forerun.backends.cuda.device import DeviceError
from forerun.backends.cuda.memory import Budget
from forerun.backends.cuda.platform import EMULATED, CudaPlatform, PlannedPlatform, device_named
from forerun.backends.cuda.streaming import place_bytes
from forerun.backends.eager.platform import EagerPlatform
from forerun.backends.eager.plugin import load_plugin
from forerun.backends.platform import Platform, pytorch
from forerun.backends.triton.platform import TritonPlatform
from forerun.checkpoints.packed import PackedLayout
from forerun.config.arguments import EngineArgs
from forerun.config.devices import ALL_OPS, KernelChoice, installed_plugins
from forerun.errors import check_choice, logger
from forerun.graph.graph import Graph
from forerun.graph.op import UnsupportedOpError
from forerun.graph.splitting import movable_weights
from forerun.graph.variants import Variant
from forerun.machine import format_bytes
from forerun.system import system

PERSISTENT: dict[str, type[Platform]] = {
    "cpu": CpuPlatform,
    "cuda": CudaPlatform,
    "triton": TritonPlatform,
}
BACKENDS = tuple(sorted([*PERSISTENT, "eager"]))
NVIDIA_DRIVERS = system.NVIDIA_DRIVERS
GPU_DRIVERS = (*NVIDIA_DRIVERS, "/dev/kfd", "/dev/dxg")  # also AMD's, and any under WSL
LEAST_CONTEXT = 2048  # A GPU that leaves a model fewer tokens is not chosen for it.


def _has_gpu(drivers: Iterable[str]) -> bool:
    """Says whether a GPU's driver is loaded. Asking a library takes up to seconds."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(map(os.path.exists, drivers))


def _triton_can_run() -> bool:
    if not _has_gpu(GPU_DRIVERS) or not all(map(find_spec, ("torch", "triton"))):
        return False
    if obstacle := pytorch().triton_obstacle("cuda"):
        logger.info("Triton cannot run on the GPU: %s", obstacle)
    return not obstacle


def _cuda_platform(config: EngineArgs, local_rank: int | None) -> Platform:
    """Returns the cuda backend on the settings' device, or raises why it cannot run there."""
    if config.kernels != KernelChoice():
        raise DeviceError("it has no choice of kernels for single ops")
    device = "cuda" if config.device == "auto" else config.device
    if device == "cuda" and local_rank and device_named(device).num_devices > 1:
        device = f"cuda:{local_rank}"  # A launcher may show each rank only its own GPU.
    gpu, ranks = device_named(device), config.tensor_parallel_size
    if ranks > 1 and device != EMULATED:
        if ":" in config.device or (local_rank is None and gpu.num_devices < ranks):
            raise DeviceError(f"each of {ranks} ranks needs a card of its own")
        nccl.bindings()
    budget = Budget(config.gpu_memory_bytes or sys.maxsize)
    return CudaPlatform("cuda", device, config.dtype, bool(config.enforce_eager), budget)


def planned_platform(config: EngineArgs) -> Platform | None:
    """Returns a card of gpu_memory_bytes to plan for, unless the machine's own is as large."""
    is_card = config.backend in (None, "cuda") and config.device.partition(":")[0] in (
        "auto",
        "cuda",
    )
    if not (config.gpu_memory_bytes and is_card):
        return None
    with suppress(DeviceError):
        if (
            device_named(config.device.replace("auto", "cuda")).memory()[1]
            >= config.gpu_memory_bytes
        ):
            return None
    return PlannedPlatform("cuda", "cuda", config.dtype, budget=Budget(config.gpu_memory_bytes))


def chosen_platform(config: EngineArgs, local_rank: int | None = None) -> Platform:
    """Resolves the settings. Each rank of a machine takes the GPU of its `local_rank`."""
    backend, device = config.backend, config.device
    is_named = backend == "cuda" or (backend is None and device == EMULATED)
    is_likely = _has_gpu(NVIDIA_DRIVERS) if device == "auto" else device.partition(":")[0] == "cuda"
    if not is_named and (backend or not is_likely):
        return _other_platform(config, local_rank)
    try:
        return _cuda_platform(config, local_rank)
    except DeviceError as error:
        cause = f"the cuda backend cannot run on the device {device}: {error}"
    if is_named:
        raise ValueError(cause)
    return _instead(cause.replace(" on the device auto", ""), config, local_rank)


def _instead(cause: str, config: EngineArgs, local_rank: int | None = None) -> Platform:
    """Returns the next backend after cuda, and says why."""
    try:
        other = _other_platform(config, local_rank)
    except (ValueError, ImportError):
        if config.device != "auto":
            raise ValueError(f"{cause}. device='cpu' needs no GPU") from None
        # A crash has broken the card's context for PyTorch too.
        other = _other_platform(replace(config, device="cpu"), local_rank)
    logger.warning("%s, so the model runs on: %s", cause, other.label)
    return other


def _other_platform(config: EngineArgs, local_rank: int | None) -> Platform:
    backend, device, attention = config.backend, config.device, config.kernels.attention
    if backend not in (None, *BACKENDS):
        check_choice("backend", backend, [*BACKENDS, *installed_plugins()])
    if device not in ("auto", "cpu") and device in installed_plugins():
        if backend not in (None, "eager", device):
            raise ValueError(f"the backend {backend} cannot run on the device {device}")
        backend, device = device, "cpu"
    elif backend not in (None, *BACKENDS) and device not in ("auto", "cpu"):
        raise ValueError(f"the backend {backend} cannot run on the device {device}")
    if device == "auto":
        device = "cuda" if backend in (None, "triton") and _triton_can_run() else "cpu"
    if backend == "cpu" and device != "cpu":
        raise ValueError(f"the backend cpu cannot run on the device {device}")

    uses_pytorch = device != "cpu" or "triton" in (backend, attention)
    uses_pytorch |= backend == "eager" and config.device == "cpu"
    if uses_pytorch:
        if local_rank is not None and device != "cpu" and ":" not in device:
            device = pytorch().device_of_rank(device, local_rank)
        try:
            device = pytorch().checked_device(device)
        except ValueError as error:
            plugins = ", ".join(installed_plugins())
            raise ValueError(f"{error}{plugins and '. The plug-ins are '}{plugins}") from None
        obstacle = pytorch().triton_obstacle(device)
        if obstacle and "triton" in (backend, attention):
            raise ValueError(f"Triton cannot run on the device {device}: {obstacle}")
        if backend is None and device != "cpu":
            backend = "eager" if obstacle else "triton"
    backend = backend or "cpu"
    named = [name for name in (backend, attention) if name and name not in BACKENDS]
    is_op_by_op = config.enforce_eager or backend not in PERSISTENT
    is_op_by_op |= config.kernels.tuned_ops != ALL_OPS or attention not in (None, backend)
    settings = backend, device if uses_pytorch else None, config.dtype
    if not is_op_by_op:
        return PERSISTENT[backend](*settings)
    if config.dump_plan:
        raise ValueError("dump_plan needs the persistent kernel; op by op, there is no plan")
    return EagerPlatform(*settings, config.kernels, {name: load_plugin(name) for name in named})


def _shortage(platform: Platform, graph: Graph, layout: PackedLayout, config: EngineArgs) -> str:
    """Says how a GPU that nobody has asked for is too small for a model, or else returns ""."""
    if config.device != "auto" or config.backend or platform.is_on_host:
        return ""
    rows, weights = (
        config.max_num_batched_tokens or platform.step_tokens(),
        platform.weight_bytes(layout),
    )
    if platform.splits and config.tensor_parallel_size == 1:
        movable = {weight for layer in movable_weights(graph) for weight in layer}
        saved = sum(map(layout.bytes_of, movable)) - 2 * place_bytes(layout.formats, movable)
        weights -= max(0, saved)
    cache = sum(group.position_bytes for group in graph.cache_groups) * LEAST_CONTEXT
    needed = (weights + cache) // config.tensor_parallel_size
    needed += platform.working_bytes(graph, layout.formats, rows)
    if needed <= (free := platform.available_memory(config.gpu_memory_utilization)):
        return ""
    return f"{format_bytes(needed)} is needed, and {format_bytes(free)} is free"


def able_platform(
    chosen: Platform, graph: Graph, layout: PackedLayout, config: EngineArgs
) -> Platform:
    """Returns a platform that can run a model. Another stands in for the `chosen` one, with a
    warning, only where the settings have left the choice.
    """
    saves_prefixes = config.prefix_cache_dir is not None
    if missing := chosen.lacks(graph, Variant(bool(config.enable_lora)), saves_prefixes):
        cause = f"the {chosen.name} backend cannot run {missing}"
    elif shortage := _shortage(chosen, graph, layout, config):
        cause = f"the GPU is too full for the {chosen.name} backend ({shortage})"
    elif fault := chosen.fault(graph, layout, chosen.page_size(config.block_size)):
        cause = f"the {chosen.name} backend failed its self-test ({fault})"
    else:
        if config.device == "auto" and not (
            chosen.is_on_host or isinstance(chosen, PlannedPlatform)
        ):
            logger.info("the model runs on the GPU; device='cpu' keeps it off")
        return chosen
    if config.backend or chosen.is_op_by_op or config.device == EMULATED:
        raise UnsupportedOpError(f"{cause}; choose another backend, or device='cpu'")
    if isinstance(chosen, CudaPlatform):
        named = config if config.device == "auto" else replace(config, device=chosen.device)
        return able_platform(_instead(cause, named), graph, layout, config)
    # The CPU's kernels keep the exactness promise. PyTorch's do not.
    other = ON_CPU
    if config.device != "auto":
        try:
            other = EagerPlatform("eager", pytorch().checked_device(chosen.device), chosen.dtype)
        except ValueError:
            raise ValueError(
                f"{cause}. This process can no longer use the GPU; run it again"
            ) from None
    logger.warning("%s, so the model runs on: %s", cause, other.label)
    return able_platform(other, graph, layout, config)
