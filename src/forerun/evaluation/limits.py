"""Finds what the hardware can do at best, and the least that a step asks of it."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from forerun import native
from forerun.graph.fusion import select_early
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend
from forerun.graph.ops.experts import ExpertLinear
from forerun.graph.ops.linear import HeadLinear, Linear
from forerun.graph.ops.recurrent import Scan
from forerun.quantization.blocks import SCHEMES
from forerun.runner.model import Model
from forerun.runner.runner import Runner

READ_PATTERNS = [(streams, prefetch) for streams in (2, 4, 8) for prefetch in (False, True)]
BYTES_PER_PROBE = 1 << 30
PIECES_PER_THREAD = 200  # of arithmetic: about 40 ms


class Limits(NamedTuple):
    """Holds the hardware's best read bandwidth and rate of arithmetic."""

    bytes_per_second: float
    multiply_adds_per_second: float  # in the arithmetic that the model's weights use
    attention_multiply_adds_per_second: float  # in that of attention

    @classmethod
    def measure(cls, runner: Runner) -> "Limits":
        """Measures the limits with the model's threads. It reads the model's weights in several
        ways, and keeps the best.
        """
        scheme = SCHEMES.get(runner.model.format_name)
        if own := runner.backend.rates():
            reads, integers, floats = own
            return cls(reads, integers if scheme else floats, floats)
        if runner.platform.device:
            return cls.of_device(runner.platform.device)
        kernels, pool = native.kernels(), native.thread_pool(runner.num_threads)
        data = runner.packed[:BYTES_PER_PROBE]
        passes = min(BYTES_PER_PROBE // data.size, 100)

        def reading(streams: int, prefetch: bool) -> float:
            began = time.perf_counter()
            for _ in range(passes):
                kernels.read_memory(pool, data, streams, prefetch)
            return passes * data.size / (time.perf_counter() - began)

        def multiplying(bits: int) -> float:
            began, pieces = time.perf_counter(), PIECES_PER_THREAD * runner.num_threads
            return kernels.multiply_adds(pool, bits, pieces) / (time.perf_counter() - began)

        bits = scheme.value_bits if scheme else 32
        rates = {each: max(multiplying(each) for _ in range(3)) for each in {bits, 32}}
        return cls(max(reading(*pattern) for pattern in READ_PATTERNS), rates[bits], rates[32])

    @classmethod
    def of_device(cls, device: str) -> "Limits":
        """Measures a device by the better of PyTorch's sum and copy, and by its matrix product."""
        import torch

        is_gpu = device != "cpu"
        size, side = BYTES_PER_PROBE * (1 if is_gpu else 0.125), 8192 if is_gpu else 512
        source, copy = torch.ones(2, int(size) // 4, device=device)
        square = torch.ones(side, side, dtype=torch.half if is_gpu else None, device=device)

        def seconds(work: Callable[[], Any], repeats: int = 8) -> float:
            work().flatten()[0].item()  # which waits for the device
            began = time.perf_counter()
            for _ in range(repeats):
                result = work()
            result.flatten()[0].item()
            return (time.perf_counter() - began) / repeats

        bandwidth = max(size / seconds(source.sum), 2 * size / seconds(lambda: copy.copy_(source)))
        rate = side**3 / seconds(lambda: square @ square)
        return cls(bandwidth, rate, rate)


class Demand(NamedTuple):
    """Holds the least bytes and multiply-adds that a step needs."""

    bytes: float
    multiply_adds: float  # of the matrices
    attention_multiply_adds: float

    @classmethod
    def of(cls, model: Model, sequences: int, new_tokens: int, cached: int = 0) -> "Demand":
        """Returns the demand of one pass over some sequences, which each have `cached` positions,
        get `new_tokens` more, and want the logits of the last.
        """
        rows, outputs = sequences * new_tokens, sequences
        graph = select_early(model.graph, knows_places=True)
        sizes: dict[Op, int] = {
            op: op.weight.num_values for op in graph.ops if isinstance(op, Linear | HeadLinear)
        }
        for op in graph.ops:
            if isinstance(op, ExpertLinear):
                sizes[op] = op.choices * math.prod(op.weight.shape)
        cache_bytes = attention = 0
        for op in graph.ops:
            if isinstance(op, Attend):
                window = op.cache.window or cached + new_tokens
                window = (op.blocks.width + 1) * op.block_size if op.blocks else window
                queries = range(new_tokens)[-1 if op.selected else 0 :]
                seen = sum(min(cached + row + 1, window) for row in queries)
                attention += sequences * seen * (op.queries.width + op.width)
                cache_bytes += sequences * min(cached, window) * op.cache.position_bytes
        scans = [op for op in graph.ops if isinstance(op, Scan)]
        cache_bytes += outputs * sum(4 * op.width * op.key_dim for op in scans)
        products = sum(size * (outputs if op.selected else rows) for op, size in sizes.items())
        return cls(cache_bytes + model.bytes_read(rows), products, attention)

    def shares(self, limits: Limits, seconds: float) -> tuple[float, float]:
        """Returns the shares of the read bandwidth and of the arithmetic limit that were used."""
        computing = self.multiply_adds / limits.multiply_adds_per_second
        computing += self.attention_multiply_adds / limits.attention_multiply_adds_per_second
        return self.bytes / limits.bytes_per_second / seconds, computing / seconds
