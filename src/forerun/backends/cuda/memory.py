"""Holds a backend's memory on its device: the weights, the KV cache, and all else that it takes."""

import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forerun.backends.backend import BackendConfig
from forerun.backends.caches import place_caches
from forerun.backends.cuda.device import Device, DeviceError, DeviceFullError
from forerun.graph.weights import Operand, Weight
from forerun.machine import format_bytes

ALIGNMENT = 256
SLOT_RUN_BYTES = 256 << 10
UPLOAD_BYTES = 64 << 20  # at a time, between which progress shows and Ctrl-C is heard


@dataclass
class Budget:
    """A Budget bounds what all backends of one engine take on a device."""

    limit: int = sys.maxsize
    taken: int = 0

    @property
    def partial_bytes(self) -> int:
        """Returns the room for attention's partials. A step that would leave more runs op by op."""
        return min(64 << 20, self.limit // 128)


class DeviceMemory:
    """Owns allocations, and frees them when it is closed or forgotten."""

    def __init__(
        self,
        device: Device,
        config: BackendConfig,
        budget: Budget,
        lender: "DeviceMemory | None" = None,
    ) -> None:
        self.device, self.config, self._budget = device, config, budget
        self._sizes: dict[int, int] = {}  # by address
        self.close = weakref.finalize(self, _free_all, device, self._sizes, budget)
        self.close.atexit = False
        self._areas: dict[str, int] = {}
        self._constants: dict[bytes, int] = {}
        self.caches = place_caches(config)
        self._copies: dict[tuple[int, int], int] = dict(lender._copies) if lender else {}
        self.cache: int = (
            lender.cache if lender and config.shares_cache else self.allocate(2 * self.caches.size)
        )
        self.states = self.allocate(4 * config.graph.state_floats * config.num_states)
        own = (weight for weight in config.graph.weights if weight not in config.split.on_cpu)
        arrays = {weight: config.weights[weight] for weight in own}
        tokens = [] if config.head_tokens is None else [config.head_tokens]
        self._upload([*arrays.values(), *tokens])
        self._weights = {weight: self._copies[_key(array)] for weight, array in arrays.items()}
        self.head_tokens = self._copies[_key(tokens[0])] if tokens else 0
        self.weight_numbers = {weight: number for number, weight in enumerate(config.graph.weights)}
        self._weights |= self._slots()

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def allocate(self, size: int, is_constant: bool = False) -> int:
        size = max(ALIGNMENT, size + -size % ALIGNMENT)
        if size > (left := self._budget.limit - self._budget.taken):
            sizes = f"{format_bytes(size)} is needed, and {format_bytes(left)} is free"
            raise DeviceFullError(f"gpu_memory_bytes is used up: {sizes}")
        address = self.device.allocate(size, is_constant)
        self._sizes[address] = size
        self._budget.taken += size
        return address

    def free(self, address: int) -> None:
        self._budget.taken -= self._sizes.pop(address)
        self.device.free(address)

    def area(self, name: str, size: int = 0) -> int:
        """Returns the address of some working memory. If that must grow, it loses its contents."""
        if name in self._areas and size > self._sizes[self._areas[name]]:
            self.free(self._areas.pop(name))
        if name not in self._areas:
            self._areas[name] = self.allocate(size)
        return self._areas[name]

    def constant(self, data: bytes) -> int:
        """Returns the address of a copy of some bytes, which it makes once."""
        if data and data not in self._constants:
            address = self.allocate(len(data), is_constant=True)
            self.device.upload(address, np.frombuffer(data, np.uint8))
            self._constants[data] = address
        return self._constants.get(data, 0)

    def address_of(self, operand: Operand) -> int:
        if isinstance(operand, Weight):
            return 0 if operand in self.config.split.on_cpu else self._weights[operand]
        return self.constant(np.array(operand, np.float32).tobytes())

    def page_runs(self, group: int | None, page: int) -> NDArray[np.int64]:
        """Returns the address and the size of each head's part of a page. For the group None, they
        are those of a slot of recurrent state, in runs that many blocks can copy.
        """
        if group is None:
            size = 4 * self.config.graph.state_floats
            starts = np.arange(0, size, SLOT_RUN_BYTES)
            return np.stack(
                [self.states + page * size + starts, np.minimum(size - starts, SLOT_RUN_BYTES)],
                axis=1,
            )
        runs = []
        for cache, record in self.caches.in_group(group).items():
            size = self.config.page_size * cache.position_bytes // cache.heads
            first = self.cache + 2 * record.offset + page * size
            runs += [(first + head * record.pages * size, size) for head in range(cache.heads)]
        return np.array(runs, np.int64)

    def refresh(self, array: NDArray[Any], begin: int, end: int | None) -> None:
        """Copies some bytes of an array again, if it has a copy."""
        if address := self._copies.get(_key(array)):
            self.device.upload(address + begin, array.view(np.uint8)[begin:end])

    def _slots(self) -> dict[Weight, int]:
        """Makes room for the cached experts, and returns where each matrix's and bias's begin."""
        config, split = self.config, self.config.split
        sizes = {
            split.in_slots(weight): config.weights[weight].size // weight.experts * split.slots
            for weight in split.cached_weights(config.graph)
        }
        return dict(zip(sizes, self._allocate_together(sizes.values()), strict=True))

    def _allocate_together(self, sizes: Iterable[int]) -> list[int]:
        """Returns places in one allocation, since a driver rounds each up to megabytes."""
        ends = list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
        start = self.allocate(ends[-1], is_constant=True) if ends[-1] else 0
        return [start + each for each in ends[:-1]]

    def _upload(self, wanted: Iterable[NDArray[Any]]) -> None:
        """Copies the arrays that are not there yet, as they are."""
        arrays = {key: each for each in wanted if (key := _key(each)) not in self._copies}
        sizes = [each.nbytes for each in arrays.values()]
        starts = self._allocate_together(sizes)
        doing = "Copying weights to the GPU"
        with tqdm(total=sum(sizes), desc=doing, unit="B", unit_scale=True, delay=2) as progress:
            for start, array in zip(starts, arrays.values(), strict=True):
                for offset, part in _parts(array.view(np.uint8)):
                    self.device.upload(start + offset, part)
                    progress.update(part.size)
        self._copies.update(zip(arrays, starts, strict=True))


def _key(array: NDArray[Any]) -> tuple[int, int]:
    """Returns an array's place in the host's memory. Views of one weight have the same."""
    return array.ctypes.data, array.nbytes


def _parts(array: NDArray[Any]) -> Iterable[tuple[int, NDArray[Any]]]:
    return ((first, array[first:][:UPLOAD_BYTES]) for first in range(0, array.size, UPLOAD_BYTES))


def _free_all(device: Device, sizes: dict[int, int], budget: Budget) -> None:
    budget.taken -= sum(sizes.values())
    while sizes:
        with suppress(DeviceError):  # A lost device has nothing left to free.
            device.free(sizes.popitem()[0])
