"""Reads a rank's part of a weight."""

from collections.abc import Iterator
from contextlib import contextmanager

from forerun.checkpoints.presharded import Presharded
from forerun.checkpoints.source import Checkpoint, RowReader
from forerun.graph.weights import Weight
from forerun.quantization.blocks import Blocks, Rows


@contextmanager
def reading(checkpoint: Checkpoint, weight: Weight) -> Iterator[RowReader]:
    """Yields a reader as `checkpoint.reading` does, for a weight that may have a `shard`."""
    # Only such a checkpoint gains by knowing the part: it need not open other ranks' files.
    asked = weight if isinstance(checkpoint, Presharded) else weight.whole
    with checkpoint.reading(asked) as read_whole:
        if weight.shard is None:
            yield read_whole
            return
        whole_shape, first_row, first, *_ = weight.shard

        def read(begin: int, end: int) -> Rows:
            rows = read_whole(first_row + begin, first_row + end)
            if weight.shape[1:] == whole_shape[1:]:
                return rows
            last = first + weight.shape[1]
            if not isinstance(rows, Blocks):
                return rows[:, first:last]
            scheme, *fields = rows
            if first % scheme.unit_values or last % scheme.unit_values:  # It is requantized.
                return rows.values()[:, first:last]
            units = slice(first // scheme.unit_values, last // scheme.unit_values)
            return Blocks(scheme, *(field[:, units] for field in fields))

        yield read
