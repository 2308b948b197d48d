"""Chooses the backend, the device and the kernels that run a model, from the user's settings."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from forerun import machine
from forerun.backends.cpu import CpuBackend
from forerun.backends.eager.backend import EagerBackend
from forerun.backends.eager.kernels import Kernels
from forerun.backends.eager.one_op import OneOpPlans
from forerun.backends.eager.plugin import Device, PluginKernels, load_plugin
from forerun.backends.eager.reducing import Reducing
from forerun.backends.eager.reference import Reference
from forerun.backends.eager.spaces import HOST, Arrays
from forerun.backends.step import Backend, BackendConfig
from forerun.config.devices import ALL_OPS, OP_NAMES, installed_plugins
from forerun.config.engine import EngineConfig
from forerun.errors import check_choice, import_extra
from forerun.graph.graph import Graph
from forerun.graph.op import UnsupportedOpError
from forerun.graph.weights import Weight
from forerun.layout import SLAB_POSITIONS
from forerun.quantization.formats import Format, matrix_bytes

logger = logging.getLogger("forerun")

BACKENDS = ("cpu", "eager", "triton")
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and either under WSL


def _pytorch() -> Any:
    import_extra("torch", "devices")
    from forerun.backends import pytorch

    return pytorch


def _triton_backend() -> Any:
    from forerun.backends.triton.backend import TritonBackend

    return TritonBackend


def _automatic_device(config: EngineConfig) -> str:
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
        obstacle = _pytorch().triton_obstacle("cuda")
    if obstacle:
        logger.info("the model runs on the CPU, and not on a GPU: %s", obstacle)
        return "cpu"
    logger.info("the model runs on the GPU; device='cpu' keeps it off")
    return "cuda"


@dataclass(frozen=True)
class Platform:
    """A Platform says where and how a model runs, and builds its backend.

    `backend` has the tuned kernels. With `is_op_by_op`, the eager backend calls them.
    """

    backend: str = "cpu"
    is_op_by_op: bool = False
    device: str | None = None  # PyTorch's; without one, arrays are NumPy's
    dtype: str = "auto"
    tuned_ops: frozenset[str] = ALL_OPS
    attention: str | None = None
    plugins: dict[str, Device] = field(default_factory=dict)

    @classmethod
    def of(cls, config: EngineConfig, local_rank: int | None = None) -> "Platform":
        """Resolves the settings. Each rank of a machine takes the GPU of its `local_rank`."""
        backend, device, attention = config.backend, config.device, config.attention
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
                device = _pytorch().device_of_rank(device, local_rank)
            try:
                device = _pytorch().checked_device(device)
            except ValueError as error:
                plugins = ", ".join(installed_plugins())
                raise ValueError(f"{error}{plugins and '. The plug-ins are '}{plugins}") from None
            obstacle = _pytorch().triton_obstacle(device)
            if obstacle and "triton" in (backend, attention):
                raise ValueError(f"Triton cannot run on the device {device}: {obstacle}")
            if backend is None and device != "cpu":
                backend = "eager" if obstacle else "triton"
        backend = backend or "cpu"
        named = [name for name in (backend, attention) if name and name not in BACKENDS]
        is_op_by_op = config.enforce_eager or backend not in ("cpu", "triton")
        is_op_by_op |= config.tuned_ops != ALL_OPS or attention not in (None, backend)
        if is_op_by_op and config.dump_plan:
            raise ValueError("dump_plan needs the persistent kernel; op by op, there is no plan")
        return cls(
            backend,
            is_op_by_op,
            device if uses_pytorch else None,
            config.dtype,
            config.tuned_ops,
            attention,
            {name: load_plugin(name) for name in named},
        )

    def for_graph(self, graph: Graph, config: EngineConfig) -> "Platform":
        """Returns a platform that can run the graph, where the settings have left the choice."""
        if config.enable_lora and (self.backend != "cpu" or self.is_op_by_op):
            if (config.backend, config.device, self.is_op_by_op) != (None, "auto", False):
                raise UnsupportedOpError(
                    f"LoRA adapters need the cpu backend's persistent kernel, and not: {self.label}"
                )
            logger.warning("LoRA adapters need the cpu backend, so the model runs on the CPU")
            return replace(self, backend="cpu", device=None)
        if self.backend != "triton" or self.is_op_by_op:
            return self
        from forerun.backends.triton.program import lacking

        if missing := lacking(graph):
            return self.without_kernel(f"the triton backend cannot run {missing}", config)
        return self

    def without_kernel(self, cause: str, config: EngineConfig) -> "Platform":
        """Returns what stands in for the GPU's kernel, with a warning, unless that was named."""
        if config.backend == "triton":
            raise UnsupportedOpError(f"{cause}; choose backend='eager' or device='cpu'")
        other = replace(self, backend="eager", is_op_by_op=True)
        if (
            config.device == "auto"
        ):  # The CPU's kernels keep the exactness promise. PyTorch's do not.
            other = replace(self, backend="cpu", device=None)
        logger.warning("%s, so the model runs on: %s", cause, other.label)
        return other

    @property
    def is_on_host(self) -> bool:
        return self.device in (None, "cpu")

    @property
    def label(self) -> str:
        if self.backend == "eager":
            return f"op by op on {self.device or 'NumPy'}"
        place = f" on {self.device}" if self.backend == "triton" else ""
        return f"{self.backend}{place}{', op by op' * self.is_op_by_op}"

    def page_size(self, wanted: int) -> int:
        """Returns the page size. The default yields to a plug-in's unit; others must fit it."""
        unit = math.lcm(SLAB_POSITIONS, *(each.block_size for each in self.plugins.values()))
        if wanted != SLAB_POSITIONS and wanted % unit:
            names = " and ".join(self.plugins)
            raise ValueError(f"block_size must be a multiple of {unit} on {names}, got {wanted}")
        return max(wanted, unit)

    def available_memory(self, share: float = 1) -> int:
        """Returns the free bytes. `share` is the most of a GPU's memory that may be taken."""
        of_device = None if self.is_on_host else _pytorch().free_memory(self.device, share)
        return machine.available_memory() if of_device is None else int(of_device)

    def extra_bytes(self, formats: Mapping[Weight, Format]) -> int:
        """Returns the bytes that these matrices take here beyond their size on the host."""
        if self.backend != "triton" or self.is_op_by_op:
            return 0
        from forerun.backends.triton.weights import size_of

        return sum(
            (size_of(f, *w.shape) - matrix_bytes(f, *w.shape)) * len(w.parts())
            for w, f in formats.items()
        )

    def build(self, config: BackendConfig) -> Backend:
        if self.is_op_by_op:
            return self._eager(config)
        if self.backend == "triton":
            backend: Backend = _triton_backend()(config, self.device)
            return backend
        return CpuBackend(config)

    def _eager(self, config: BackendConfig) -> EagerBackend:
        arrays: Arrays = HOST
        tuned: list[Kernels] = []
        sets: dict[str, Kernels] = {"cpu": OneOpPlans("native", HOST, config, CpuBackend)}
        sets |= {n: PluginKernels(n, each, config, self.dtype) for n, each in self.plugins.items()}
        if self.device:
            own = _pytorch().TorchArrays(self.device, config, self.dtype)
            sets["triton"] = OneOpPlans(
                "Triton", own, config, lambda part: _triton_backend()(part, self.device, own.dtype)
            )
            if self.backend in ("eager", "triton"):
                arrays, tuned = own, [_pytorch().TorchKernels(own, config)]
        sets["eager"] = reference = Reference(arrays, config)
        if self.backend not in ("eager", "triton"):
            tuned = [sets[self.backend], sets["cpu"]]
        choices = {name: [*tuned * (name in self.tuned_ops), reference] for name in OP_NAMES}
        if config.ranks:
            choices["AllReduce"] = [Reducing(arrays, config.ranks)]
        if self.attention:
            choices["Attention"] = [sets[self.attention]]
        return EagerBackend(config.graph, arrays, choices)
