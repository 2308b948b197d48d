"""Reads a weight that is a part of a tensor: a rank's slice, or one head's matrix."""

from collections.abc import Iterator
from contextlib import contextmanager

from forerun.checkpoints.presharded import Presharded
from forerun.checkpoints.source import Checkpoint, RowReader
from forerun.graph.weights import Cut, Weight
from forerun.quantization.blocks import Blocks, Rows, floats_of
from forerun.quantization.choice import FP8
from forerun.quantization.formats import FLOAT_FORMATS


def stored_format(checkpoint: Checkpoint, weight: Weight) -> str:
    """Returns a weight's format. Blocks cannot be transposed, so those become float16."""
    format = checkpoint.stored_format(weight.source)
    is_widened = weight.cut and weight.cut.is_transposed and format not in (*FLOAT_FORMATS, FP8)
    return "float16" if is_widened else format


def _of_head(read: RowReader, cut: Cut, weight: Weight) -> RowReader:
    first = (weight.expert or 0) * cut.shape[0] // weight.experts + cut.first_row
    if not cut.is_transposed:
        return lambda begin, end: read(first + begin, first + end)
    matrix = floats_of(read(first, first + weight.shape[1])).T.copy()
    return lambda begin, end: matrix[begin:end]


@contextmanager
def reading(checkpoint: Checkpoint, weight: Weight) -> Iterator[RowReader]:
    """Yields a reader as `checkpoint.reading` does, also for a weight with a `shard` or a `cut`."""
    if weight.cut:  # A rank has whole heads.
        with checkpoint.reading(weight.source) as read_source:
            yield _of_head(read_source, weight.cut, weight.whole)
        return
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
