"""Says what the GPU's kernel can run and what it takes. Triton is imported only when needed."""

from dataclasses import dataclass

from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.platform import Platform
from forerun.checkpoints.packed import PackedLayout
from forerun.graph.graph import Graph
from forerun.graph.variants import PLAIN, Variant
from forerun.quantization.formats import matrix_bytes

GPU_ROWS, LARGE_GPU = 1024, 16 << 30  # With fewer rows, a prompt leaves much of such a GPU idle.


@dataclass(frozen=True)
class TritonPlatform(Platform):
    name: str = "triton"

    def lacks(self, graph: Graph, variant: Variant = PLAIN, saves_prefixes: bool = False) -> str:
        from forerun.backends.triton.program import lacking

        return lacking(graph, variant)

    def fault(self, graph: Graph, layout: PackedLayout, page_size: int) -> str:
        from forerun.backends.triton.self_test import SelfTest

        return "" if self.is_on_host else SelfTest(self, graph, layout, page_size).verdict()

    def weight_bytes(self, layout: PackedLayout) -> int:
        from forerun.backends.triton.weights import size_of

        return layout.size + sum(
            (size_of(f, *w.shape) - matrix_bytes(f, *w.shape)) * len(w.parts())
            for w, f in layout.formats.items()
        )

    def step_tokens(self) -> int:
        is_large = not self.is_on_host and self.available_memory() > LARGE_GPU
        return GPU_ROWS if is_large else super().step_tokens()

    def build(self, config: BackendConfig) -> Backend:
        from forerun.backends.triton.backend import TritonBackend

        return TritonBackend(config, str(self.device))
