"""Gathers all the small tables of a step, so that they cross the bus in one copy."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from forerun.backends.cuda.memory import DeviceMemory

Result = TypeVar("Result")


class Upload:
    def __init__(self, start: int) -> None:
        self.start, self.data = start, bytearray()

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def put(self, data: bytes) -> int:
        """Returns the address that some bytes will have."""
        address = self.end
        self.data += data
        self.data += bytes(-len(data) % 16)
        return address


def uploaded(memory: DeviceMemory, fill: Callable[[Upload], Result]) -> Result:
    """Uploads what `fill` puts there. If the area must grow and moves, it calls `fill` again."""
    while True:
        upload = Upload(memory.area("step"))
        result = fill(upload)
        if memory.area("step", 1 << len(upload.data).bit_length()) == upload.start:
            memory.device.upload(upload.start, np.frombuffer(upload.data, np.uint8))
            return result
