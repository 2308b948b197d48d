"""Says what the cuda backend can run on a device, and what it takes there."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from forerun.backends.backend import Backend, BackendConfig, Encoder
from forerun.backends.cuda.backend import MOST_PARTIAL_BYTES, CudaBackend
from forerun.backends.cuda.card import card
from forerun.backends.cuda.device import Device, DeviceError
from forerun.backends.cuda.emulated import emulated_device
from forerun.backends.cuda.encoder import CudaEncoder
from forerun.backends.cuda.scratch import Scratch
from forerun.backends.cuda.self_test import test_once
from forerun.backends.platform import Platform
from forerun.checkpoints.packed import PackedLayout
from forerun.graph.graph import Graph
from forerun.graph.weights import Weight
from forerun.quantization.formats import Format

EMULATED = "emulated"
STEP_TOKENS = 512  # With fewer rows, a prompt's narrow products leave a large GPU idle.


def device_named(name: str) -> Device:
    """Returns the device "emulated", "cuda" or "cuda:N", or raises why it cannot be used."""
    if name == EMULATED:
        return emulated_device()
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise DeviceError("its devices are cuda, cuda:N and emulated")
    return card(int(match[1] or 0))


@dataclass(frozen=True)
class CudaPlatform(Platform):
    name: str = "cuda"
    is_eager: bool = False  # It launches each op by itself.
    is_native = is_compact = True

    @property
    def gpu(self) -> Device:
        return device_named(str(self.device))

    def fault(self, graph: Graph, layout: PackedLayout, page_size: int) -> str:
        try:
            if self.device != EMULATED:
                test_once(graph, layout.formats, self.gpu)
        except DeviceError as error:
            return str(error)
        return ""

    def working_bytes(self, graph: Graph, formats: Mapping[Weight, Format], rows: int) -> int:
        return Scratch.of(graph, formats, rows).size + MOST_PARTIAL_BYTES

    def step_tokens(self) -> int:
        return STEP_TOKENS

    def available_memory(self, share: float = 1) -> int:
        free, total = self.gpu.memory()
        return min(free, int(share * total))

    def build(self, config: BackendConfig) -> Backend:
        return CudaBackend(config, self.gpu, self.is_eager)

    def build_encoder(self, config: BackendConfig) -> Encoder:
        return CudaEncoder(config, self.gpu, is_eager=True)
