"""Measures what a GPU can do at best, with the kernels of csrc/gpu/probes.h."""

import time

import numpy as np

from forerun.backends.cuda.device import Device, Grid, Kernels
from forerun.backends.cuda.records import MATRIX_ROWS, PROBE_CHAINS, WARP_LANES, WARPS, Launch
from forerun.layout import BLOCK_VALUES

MOST_BYTES = 2 << 30  # far more than any GPU's second cache holds
ENOUGH_SECONDS = 0.02


def rates(device: Device, kernels: Kernels) -> tuple[float, float, float]:
    """Returns the bytes that it reads in a second, and its multiply-adds in int8 and in float32."""
    most = min(MOST_BYTES, device.memory()[0] // 2)
    address, blocks = device.allocate(most), 8 * device.multiprocessors

    def rate(kernel: str, most_rounds: int, work: int) -> float:
        """Doubles the rounds until a launch takes long enough, and returns its best of three."""

        def seconds(rounds: int) -> float:
            began = time.perf_counter()
            device.launch(kernels, Grid(kernel, blocks), Launch(address, rounds, scratch=address))
            device.download(address, np.empty(1, np.uint8))
            return time.perf_counter() - began

        rounds = 1
        while 2 * rounds <= most_rounds and seconds(rounds) < ENOUGH_SECONDS:
            rounds *= 2
        return rounds * work / min(seconds(rounds) for _ in range(3))

    chains = blocks * WARPS * PROBE_CHAINS
    try:
        return (
            rate("read_memory", most // 16, 16),
            rate("multiply_matrices", 1 << 20, chains * 16 * MATRIX_ROWS * BLOCK_VALUES),
            rate("multiply_floats", 1 << 20, chains * WARP_LANES),
        )
    finally:
        device.free(address)
