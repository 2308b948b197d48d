"""Chooses the platform that runs a model, from the user's settings and what each one lacks."""

import os
from importlib.util import find_spec

from forerun.backends.cpu import CpuPlatform
from forerun.backends.eager.platform import EagerPlatform
from forerun.backends.eager.plugin import load_plugin
from forerun.backends.platform import Platform, pytorch
from forerun.backends.triton.platform import TritonPlatform
from forerun.checkpoints.packed import PackedLayout
from forerun.config.arguments import EngineArgs
from forerun.config.devices import ALL_OPS, installed_plugins
from forerun.errors import check_choice, logger
from forerun.graph.graph import Graph
from forerun.graph.op import UnsupportedOpError
from forerun.graph.variants import Variant

PERSISTENT: dict[str, type[Platform]] = {"cpu": CpuPlatform, "triton": TritonPlatform}
BACKENDS = tuple(sorted([*PERSISTENT, "eager"]))
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and either under WSL


def _automatic_device(config: EngineArgs) -> str:
    """Returns "cuda" if a GPU can run the model, or else "cpu".

    PyTorch takes seconds to import, so it is asked only where a GPU's driver is loaded.
    """
    if config.backend == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "cpu"
    if not any(map(os.path.exists, GPU_DRIVERS)):
        logger.debug("there is no GPU, so the model runs on the CPU")
        return "cpu"
    obstacle = "that needs `pip install 'forerun[devices]'`"
    if find_spec("torch") and find_spec("triton"):
        obstacle = pytorch().triton_obstacle("cuda")
    if obstacle:
        logger.info("the model runs on the CPU, and not on a GPU: %s", obstacle)
        return "cpu"
    logger.info("the model runs on the GPU; device='cpu' keeps it off")
    return "cuda"


def chosen_platform(config: EngineArgs, local_rank: int | None = None) -> Platform:
    """Resolves the settings. Each rank of a machine takes the GPU of its `local_rank`."""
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
        device = _automatic_device(config) if backend in (None, "triton") else "cpu"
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


def able_platform(
    chosen: Platform, graph: Graph, layout: PackedLayout, config: EngineArgs
) -> Platform:
    """Returns a platform that can run a model. Another stands in for the `chosen` one, with a
    warning, only where the settings have left the choice.
    """
    saves_prefixes = config.prefix_cache_dir is not None
    if missing := chosen.lacks(graph, Variant(bool(config.enable_lora)), saves_prefixes):
        cause = f"the {chosen.name} backend cannot run {missing}"
    elif fault := chosen.fault(graph, layout, chosen.page_size(config.block_size)):
        cause = f"the {chosen.name} backend failed its self-test ({fault})"
    else:
        return chosen
    if config.backend or chosen.is_op_by_op:
        raise UnsupportedOpError(f"{cause}; choose another backend, or device='cpu'")
    # The CPU's kernels keep the exactness promise. PyTorch's do not.
    other: Platform = CpuPlatform()
    if config.device != "auto":
        try:
            other = EagerPlatform("eager", pytorch().checked_device(chosen.device), chosen.dtype)
        except ValueError:
            raise ValueError(
                f"{cause}. This process can no longer use the GPU; run it again"
            ) from None
    logger.warning("%s, so the model runs on: %s", cause, other.label)
    return able_platform(other, graph, layout, config)
