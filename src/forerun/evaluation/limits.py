"""What the hardware can do at best, and the least that a step asks of it."""

import time
from typing import NamedTuple

from forerun import native
from forerun.graph.fusion import select_early
from forerun.graph.ops import Attention, Linear
from forerun.quantization.blocks import SCHEMES
from forerun.runner.runner import Runner

READ_PATTERNS = [(streams, prefetch) for streams in (2, 4, 8) for prefetch in (False, True)]
BYTES_PER_PROBE = 1 << 30
PIECES_PER_THREAD = 200  # of arithmetic: about 40 ms


class Limits(NamedTuple):
    bytes_per_second: float
    multiply_adds_per_second: float  # in the arithmetic that the model's weights use

    @classmethod
    def measure(cls, runner: Runner) -> "Limits":
        """With the model's threads. Reads its own weights in several ways, and keeps the best."""
        kernels, pool = native.kernels(), native.thread_pool(runner.num_threads)
        data = runner.packed[:BYTES_PER_PROBE]
        passes = min(BYTES_PER_PROBE // data.size, 100)
        scheme = SCHEMES.get(runner.model.format_name)

        def reading(streams: int, prefetch: bool) -> float:
            began = time.perf_counter()
            for _ in range(passes):
                kernels.read_memory(pool, data, streams, prefetch)
            return passes * data.size / (time.perf_counter() - began)

        def multiplying() -> float:
            began, pieces = time.perf_counter(), PIECES_PER_THREAD * runner.num_threads
            count = kernels.multiply_adds(pool, scheme.bits if scheme else 32, pieces)
            return count / (time.perf_counter() - began)

        return cls(max(reading(*p) for p in READ_PATTERNS), max(multiplying() for _ in range(3)))


class Demand(NamedTuple):
    bytes: float
    multiply_adds: float

    @classmethod
    def of(cls, runner: Runner, rows: int, outputs: int, cached: float = 0) -> "Demand":
        """One pass over the matrices, and over `cached` positions for each output. Attention's
        arithmetic is left out, so a share of the arithmetic limit errs low.
        """
        graph, extents = select_early(runner.model.graph), runner.model.layout.extents
        products = [op for op in graph.ops if isinstance(op, Linear)]
        seen = sum(
            min(cached, op.window or cached) for op in graph.ops if isinstance(op, Attention)
        )
        cache_bytes = (
            outputs * seen * runner.backend.position_bytes(graph.cache) / graph.cache.layers
        )
        return cls(
            cache_bytes + sum(extents[op.weight][1] - extents[op.weight][0] for op in products),
            sum(op.width * op.x.width * (outputs if op.selected else rows) for op in products),
        )

    def shares(self, limits: Limits, seconds: float) -> tuple[float, float]:
        """Of the read bandwidth, and of the arithmetic limit."""
        return (
            self.bytes / seconds / limits.bytes_per_second,
            self.multiply_adds / seconds / limits.multiply_adds_per_second,
        )
