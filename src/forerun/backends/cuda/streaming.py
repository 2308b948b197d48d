"""Streams the CPU's weights through the GPU, which is quicker for a step of many rows.

Two places take the products' weights in turn. One is filled while the kernels read the other.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from forerun.arithmetic import ceil_div
from forerun.backends.cuda.job import Job
from forerun.backends.cuda.memory import ALIGNMENT
from forerun.backends.cuda.records import Launch
from forerun.graph.lowering import LoweredGraph
from forerun.graph.op import Op
from forerun.graph.ops.linear import FusedLinear
from forerun.graph.weights import Weight
from forerun.quantization.formats import Format, matrix_bytes

Places = Mapping[Op, Mapping[Weight, int]]  # the addresses of each streamed product's matrices


def place_bytes(formats: Mapping[Weight, Format], on_cpu: Collection[Weight]) -> int:
    """Returns the size of a place, which holds the largest matrix and a gate."""
    sizes = (matrix_bytes(formats[w], *w.shape) * max(1, w.experts) for w in on_cpu)
    return 2 * ALIGNMENT * ceil_div(max(sizes, default=0), ALIGNMENT)


def places_of(lowered: LoweredGraph, on_cpu: Collection[Weight], start: int, size: int) -> Places:
    products = [op for op in lowered.places if isinstance(op, FusedLinear) and op.weight in on_cpu]
    places: dict[Op, dict[Weight, int]] = {}
    for index, op in enumerate(products):
        own = start + index % 2 * size
        places[op] = {op.weight: own} | ({op.gate: own + size // 2} if op.gate else {})
    return places


@dataclass
class StreamingJob(Job):
    """A StreamingJob runs every product on the GPU."""

    places: Places

    def pause(self, op: Op, common: Launch, rows: int) -> None:
        """Brings a product's weights, while the GPU works on the product before it."""
        device = self.memory.device
        for weight, address in self.places[op].items() if rows else ():
            device.upload_aside(address, self.memory.config.weights[weight])
        device.wait()  # That one's place is then free for the next.
