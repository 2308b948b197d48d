"""Defines a platform, which is all that can be known of a backend before it is built."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from forerun import machine
from forerun.backends.backend import Backend, BackendConfig, Encoder
from forerun.checkpoints.packed import PackedLayout
from forerun.config.arguments import USUAL_STEP_TOKENS
from forerun.errors import import_extra
from forerun.graph.graph import Graph
from forerun.graph.splitting import WHOLE, Split
from forerun.graph.variants import PLAIN, Variant
from forerun.graph.weights import Weight
from forerun.quantization.formats import Format


def pytorch() -> Any:
    """Returns the module that uses PyTorch, which takes seconds to import."""
    import_extra("torch", "devices")
    from forerun.backends import pytorch as module

    return module


@dataclass(frozen=True)
class Platform:
    """A Platform is one kind of backend on one device. It says what that can run, and builds it."""

    is_op_by_op: ClassVar[bool] = False
    # It computes on the mapped weight file itself, so experts can stay on disk.
    maps_weights: ClassVar[bool] = False
    # It runs the kernels in csrc on the packed weights, and so has the CPU's bits. Drafters and
    # image encoders run on no other.
    is_native: ClassVar[bool] = False
    is_compact: ClassVar[bool] = False  # Its memory is too scarce for the fastest layouts.
    splits: ClassVar[bool] = False  # It can leave some weights to the CPU.

    name: str  # as `backend` gives it
    device: str | None = None  # by PyTorch's name for it; without one, arrays are NumPy's
    dtype: str = "auto"

    @property
    def is_on_host(self) -> bool:
        return self.device in (None, "cpu")

    @property
    def label(self) -> str:
        return f"{self.name} on {self.device}" if self.device else self.name

    def lacks(self, graph: Graph, variant: Variant = PLAIN, saves_prefixes: bool = False) -> str:
        """Returns the part of a model that it cannot run, or "" if there is none."""
        return ""

    def fault(self, graph: Graph, layout: PackedLayout, page_size: int) -> str:
        """Returns how a test of its kernel for a model has failed, or "" if none has."""
        return ""

    def weight_bytes(self, layout: PackedLayout) -> int:
        return layout.size

    def working_bytes(
        self, graph: Graph, formats: Mapping[Weight, Format], rows: int, split: Split = WHOLE
    ) -> int:
        """Returns what steps of so many rows take from the start, beside weights and caches."""
        return 0

    def page_size(self, wanted: int) -> int:
        return wanted

    def step_tokens(self) -> int:
        """Returns the default for max_num_batched_tokens."""
        return USUAL_STEP_TOKENS

    def available_memory(self, share: float = 1) -> int:
        """Returns the free bytes. `share` is the most of a GPU's memory that may be taken."""
        of_device = None if self.is_on_host else pytorch().free_memory(self.device, share)
        return machine.available_memory() if of_device is None else int(of_device)

    def bandwidth(self) -> float | None:
        """Returns the bytes that its GPU reads in a second, if it knows."""
        return None

    def build(self, config: BackendConfig) -> Backend:
        raise NotImplementedError

    def build_encoder(self, config: BackendConfig) -> Encoder:
        """Returns a backend for an image encoder's graph. Only one that `is_native` has this."""
        raise NotImplementedError
