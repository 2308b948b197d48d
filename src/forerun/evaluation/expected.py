"""Estimates how fast a placed model decodes, before it is loaded."""

import time

import numpy as np

from forerun import native
from forerun.graph.ops.experts import ExpertLinear
from forerun.graph.ops.linear import HeadLinear, Linear
from forerun.runner.placement import Placement

PROBE_BYTES = 256 << 20
CPU_EFFICIENCY = 0.7  # the share of the bandwidth that decoding reaches
LAYER_SECONDS, CROSSING_SECONDS = 40e-6, 50e-6  # of a GPU's waits, and of a layer's part on the CPU


def hit_rate(share: float) -> float:
    """Returns how often a cache with this share of the experts hits. It fits Granite 3.1's."""
    return float(1 - (1 - share) ** 2.2)


def ram_bandwidth(threads: int) -> float:
    data, pool, times = np.ones(PROBE_BYTES, np.uint8), native.thread_pool(threads), []
    for _ in range(3):
        began = time.perf_counter()
        native.kernels().read_memory(pool, data, 4, True)
        times.append(time.perf_counter() - began)
    return PROBE_BYTES / min(times)


def tokens_per_second(placement: Placement, gpu_bandwidth: float) -> float:
    """Returns the rate of one sequence without drafts, if no weight comes from disk."""
    model, split, is_on_host = placement.model, placement.split, placement.platform.is_on_host
    on_cpu = 0.0
    for op in model.graph.ops:
        if not isinstance(op, Linear | ExpertLinear | HeadLinear):
            continue
        if is_on_host or op.weight in split.on_cpu:
            share = op.expected_share(1) if isinstance(op, ExpertLinear) else 1
            hits = hit_rate(split.slots / op.weight.experts) if op.weight in split.cached else 0
            on_cpu += model.layout.bytes_of(op.weight) * share * (1 - hits)
    seconds = on_cpu and on_cpu / CPU_EFFICIENCY / ram_bandwidth(placement.config.num_threads or 1)
    if not is_on_host:
        seconds += (model.bytes_read(1) - on_cpu) / gpu_bandwidth
        for layer in model.graph.layers:
            crosses = any(weight in split.on_cpu for op in layer for weight in op.weights())
            seconds += LAYER_SECONDS + crosses * CROSSING_SECONDS
    return 1 / seconds
