"""Says what can run op by op, and chooses each op's kernels."""

import math
from dataclasses import dataclass, field
from functools import partial

from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.cpu import CpuBackend
from forerun.backends.eager.backend import EagerBackend
from forerun.backends.eager.kernels import Kernels
from forerun.backends.eager.one_op import OneOpPlans
from forerun.backends.eager.plugin import Device, PluginKernels
from forerun.backends.eager.reducing import Reducing
from forerun.backends.eager.reference import Reference
from forerun.backends.eager.spaces import HOST, Arrays
from forerun.backends.platform import Platform, pytorch
from forerun.config.devices import OP_NAMES, KernelChoice
from forerun.graph.graph import Graph
from forerun.graph.variants import PLAIN, Variant
from forerun.layout import SLAB_POSITIONS


@dataclass(frozen=True)
class EagerPlatform(Platform):
    """Runs op by op. Its `name` is that of the backend whose tuned kernels it calls."""

    kernels: KernelChoice = field(default_factory=KernelChoice)
    plugins: dict[str, Device] = field(default_factory=dict)
    is_op_by_op = True

    @property
    def label(self) -> str:
        if self.name == "eager":
            return f"op by op on {self.device or 'NumPy'}"
        return f"{super().label if self.name == 'triton' else self.name}, op by op"

    def lacks(self, graph: Graph, variant: Variant = PLAIN, saves_prefixes: bool = False) -> str:
        """The reference has every op, so only attention can be lacking."""
        tuned_ops, named = self.kernels
        attention = named or (self.name if "Attention" in tuned_ops else "eager")
        is_native = attention == "cpu" or (attention in self.plugins and not named)
        if not is_native and any(cache.is_int8 for cache in graph.caches):
            return "a KV cache in int8"
        if saves_prefixes and attention in self.plugins:
            return "with prefix_cache_dir, since a plug-in's cache cannot be read"
        if named not in (None, "cpu", "eager") and variant.of(graph).is_encoder:
            return f"attention that sees later rows, on {named}"
        return ""

    def page_size(self, wanted: int) -> int:
        """Returns the page size. The default yields to a plug-in's unit; others must fit it."""
        unit = math.lcm(SLAB_POSITIONS, *(each.block_size for each in self.plugins.values()))
        if wanted != SLAB_POSITIONS and wanted % unit:
            names = " and ".join(self.plugins)
            raise ValueError(f"block_size must be a multiple of {unit} on {names}, got {wanted}")
        return max(wanted, unit)

    def build(self, config: BackendConfig) -> Backend:
        arrays: Arrays = HOST
        tuned: list[Kernels] = []
        sets: dict[str, Kernels] = {"cpu": OneOpPlans("native", HOST, config, CpuBackend)}
        sets |= {n: PluginKernels(n, each, config, self.dtype) for n, each in self.plugins.items()}
        if self.device:
            own = pytorch().TorchArrays(self.device, config, self.dtype)
            sets["triton"] = OneOpPlans("Triton", own, config, partial(self._triton, own.dtype))
        if self.name not in ("eager", "triton"):
            tuned = [sets[self.name], sets["cpu"]]
        elif self.device:
            arrays, tuned = own, [pytorch().TorchKernels(own, config)]
        sets["eager"] = reference = Reference(arrays, config)
        choices: dict[str, list[Kernels]] = {name: [reference] for name in (*OP_NAMES, "LoRA")}
        choices |= {name: [*tuned, reference] for name in self.kernels.tuned_ops}
        if config.ranks:
            choices["AllReduce"] = [Reducing(arrays, config.ranks)]
        if self.kernels.attention:
            choices["Attention"] = [sets[self.kernels.attention]]
        return EagerBackend(config, arrays, choices)

    def _triton(self, dtype: object, config: BackendConfig) -> Backend:
        from forerun.backends.triton.backend import TritonBackend

        return TritonBackend(config, str(self.device), dtype)
