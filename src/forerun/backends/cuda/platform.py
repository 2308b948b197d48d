"""Says what the cuda backend can run on a device, and what it takes there."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from forerun.backends.backend import Backend, BackendConfig, Encoder
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.card import card
from forerun.backends.cuda.device import Device, DeviceError
from forerun.backends.cuda.emulated import emulated_device
from forerun.backends.cuda.encoder import CudaEncoder
from forerun.backends.cuda.memory import Budget
from forerun.backends.cuda.records import COMMAND_BYTES, FEW_ROWS
from forerun.backends.cuda.scratch import Scratch
from forerun.backends.cuda.self_test import test_once
from forerun.backends.cuda.split import SplitBackend
from forerun.backends.cuda.streaming import place_bytes
from forerun.backends.platform import Platform
from forerun.checkpoints.packed import PackedLayout
from forerun.graph.graph import Graph
from forerun.graph.splitting import WHOLE, Split, split_graph
from forerun.graph.weights import Weight
from forerun.quantization.formats import Format

EMULATED = "emulated"
STEP_TOKENS = 512  # With fewer rows, a prompt's narrow products leave a large GPU idle.
USUAL_PROGRAMS = 16  # for the sizes of steps, in a few variants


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
    budget: Budget = field(default_factory=Budget, compare=False)
    is_native = is_compact = splits = True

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

    def working_bytes(
        self, graph: Graph, formats: Mapping[Weight, Format], rows: int, split: Split = WHOLE
    ) -> int:
        graphs = [graph, split_graph(graph, split)] if split.on_cpu else [graph]
        scratches = [Scratch.of(each, split.with_slots(formats), rows) for each in graphs]
        commands = USUAL_PROGRAMS * COMMAND_BYTES * len(scratches[-1].lowered.instructions)
        streamed = 2 * place_bytes(formats, split.on_cpu) * (rows > FEW_ROWS)
        return (
            max(each.size for each in scratches) + self.budget.partial_bytes + commands + streamed
        )

    def step_tokens(self) -> int:
        return STEP_TOKENS

    def available_memory(self, share: float = 1) -> int:
        free, total = self.gpu.memory()
        return min(free, int(share * total), self.budget.limit)

    def bandwidth(self) -> float | None:
        return self.gpu.bandwidth

    def build(self, config: BackendConfig) -> Backend:
        if config.split.on_cpu:
            return SplitBackend(config, self.gpu, self.is_eager, self.budget)
        return CudaBackend(config, self.gpu, self.is_eager, budget=self.budget)

    def build_encoder(self, config: BackendConfig) -> Encoder:
        return CudaEncoder(config, self.gpu, self.budget)


@dataclass(frozen=True)
class PlannedPlatform(CudaPlatform):
    """A PlannedPlatform stands for a card that need not be there, and has all of its budget."""

    def fault(self, graph: Graph, layout: PackedLayout, page_size: int) -> str:
        return ""

    def available_memory(self, share: float = 1) -> int:
        return self.budget.limit

    def bandwidth(self) -> None:
        return None
