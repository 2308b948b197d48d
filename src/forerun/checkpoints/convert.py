"""Converts a weight a few rows at a time, so that no tensor is ever whole in float32."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.slices import reading
from forerun.checkpoints.source import Checkpoint
from forerun.errors import ModelError
from forerun.graph.weights import Weight
from forerun.layout import PANEL_CHANNELS
from forerun.quantization.blocks import Rows, floats_of, is_finite

VALUES_AT_ONCE = 1 << 18  # This is small enough that the temporaries stay in the CPU's cache.
PIECES_AT_ONCE = 64  # This bounds what piles up if the disk is slower than the threads.


def converted(
    checkpoint: Checkpoint,
    weight: Weight,
    format_name: str,
    encode: Callable[[Rows], NDArray[np.uint8]],
    executor: Executor,
) -> Iterator[NDArray[np.uint8]]:
    """Yields a weight's encoded pieces in order. `encode` gets whole panels of a matrix, or all of
    a vector.
    """
    if weight.experts and weight.expert is None:
        for part in weight.parts():
            yield from converted(checkpoint, part, format_name, encode, executor)
        return
    rows = step = weight.shape[0]
    if len(weight.shape) == 2:
        step = max(1, VALUES_AT_ONCE // (weight.shape[1] * PANEL_CHANNELS)) * PANEL_CHANNELS
    with reading(checkpoint, weight) as read_rows:

        def piece(first: int) -> NDArray[np.uint8]:
            problem = "holds NaN or infinite values"
            try:
                values = read_rows(first, min(first + step, rows))
                if weight.is_bound:
                    values = np.nan_to_num(floats_of(values), nan=np.nan)
                if is_finite(values):
                    return encode(values)
            except OverflowError:
                problem = f"has values too large for {format_name}"
            problem += f" in expert {weight.whole.expert}" if weight.experts else ""
            raise ModelError(f"{checkpoint.path}: the tensor {weight.name} {problem}")

        firsts = range(0, rows, step)
        for begin in range(0, len(firsts), PIECES_AT_ONCE):
            yield from executor.map(piece, firsts[begin : begin + PIECES_AT_ONCE])
