"""Keeps LoRA adapters on a GPU."""

import struct
from collections.abc import Mapping

import numpy as np

from forerun.backends.cuda.memory import DeviceMemory
from forerun.backends.lora import entries
from forerun.graph.lora import Adapter

FACTORS = struct.Struct("5q?f")  # the LoraFactors of csrc/kernels/api.h


class Adapters:
    """Holds each adapter in one allocation: a table by weight number, and then its factors."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self.addresses: dict[bytes, int] = {}  # by digest

    def hold(self, wanted: Mapping[bytes, Adapter | None]) -> None:
        """Keeps these and no others. None stands for one that it has."""
        for digest in self.addresses.keys() - wanted.keys():
            self._memory.free(self.addresses.pop(digest))
        for digest, adapter in wanted.items():
            if adapter and digest not in self.addresses:
                self.addresses[digest] = self._upload(adapter)

    def _upload(self, adapter: Adapter) -> int:
        memory, table, arrays = self._memory, bytearray(), []
        own = entries(adapter, memory.config.graph, memory.weight_numbers)
        end = FACTORS.size * len(own)
        start = memory.allocate(end + sum(a.size + b.size for a, b, *_ in own), is_constant=True)
        for a, b, *rest in own:
            table += FACTORS.pack(start + end, start + end + a.size, a.size, b.size, *rest)
            arrays += [a, b]
            end += a.size + b.size
        memory.device.upload(start, np.concatenate([np.frombuffer(table, np.uint8), *arrays]))
        return start
