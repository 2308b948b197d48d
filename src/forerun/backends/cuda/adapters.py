"""Keeps LoRA adapters on a GPU."""

import struct
from collections.abc import Iterable

import numpy as np

from forerun.backends.cuda.device import DeviceFullError
from forerun.backends.cuda.memory import DeviceMemory
from forerun.backends.lora import entries
from forerun.backends.step import Step
from forerun.graph.lora import Adapter

FACTORS = struct.Struct("5q?f")  # the LoraFactors of csrc/kernels/api.h


class Adapters:
    """Holds each adapter in one allocation: a table by weight number, and then its factors."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._held: dict[bytes, Adapter] = {}  # by digest
        self._addresses: dict[bytes, int] = {}  # of those that are there

    def of(self, step: Step) -> list[int]:
        """Returns the address of each span's adapter, or 0. Idle ones make way on a full GPU."""
        if not step.adapters:
            return [0] * len(step.spans)
        self._held = {digest: new or self._held[digest] for digest, new in step.adapters.items()}
        used = {span.adapter for span in step.spans if span.adapter}
        self._keep(self._held)
        for digest in used - self._addresses.keys():
            try:
                self._addresses[digest] = self._upload(self._held[digest])
            except DeviceFullError:
                self._keep(used)
                self._addresses[digest] = self._upload(self._held[digest])
        return [self._addresses[span.adapter] if span.adapter else 0 for span in step.spans]

    def _keep(self, digests: Iterable[bytes]) -> None:
        for digest in self._addresses.keys() - set(digests):
            self._memory.free(self._addresses.pop(digest))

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
