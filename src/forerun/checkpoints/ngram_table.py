"""Reads the rows of an n-gram table where they lie, in the checkpoint's own files.

Such a table takes tens of gigabytes, and a token reads a few of its rows. So it is neither packed
into the weight cache nor copied to a GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.file_array import FileArray
from forerun.checkpoints.folder import STORED_FORMATS, Folder
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint, decoded, floats_in
from forerun.checkpoints.source import Checkpoint
from forerun.errors import ModelError
from forerun.graph.ops.rows import NgramRows
from forerun.graph.weights import Weight
from forerun.quantization.blocks import floats_of

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
# These name the constants of the hashes, in a folder and in GGUF.
CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
    "ngram_heads_offsets": "head_offsets",
}
GGUF_TABLE = "per_layer_token_embd"
RANDOM_ROWS = 1009  # of a model that has random weights


@dataclass(frozen=True)
class NgramTable:
    """An NgramTable holds the hashes of one NgramRows, and reads the rows that they name."""

    op: NgramRows
    multipliers: Ids  # of the newest token, of the one before it, and so on
    sizes: Ids  # of each head's part of the table
    offsets: Ids
    read: Callable[[Ids], Floats]
    tensors: Sequence[Weight] = ()  # of the checkpoint, that it has a use for

    def ids_of(self, history: Sequence[int], tokens: Sequence[int], start: int) -> Ids:
        """Returns the rows that some tokens name: [token, head]. The first is at `start`."""
        op, needed = self.op, self.op.longest - 1
        if len(history) < min(start, needed):
            raise ValueError("a span of this model needs the tokens before it")
        known = np.array([*[op.filler] * needed, *history, *tokens], np.int64)
        hashed, is_cut, hashes = known[-len(tokens) :] * self.multipliers[0], np.False_, []
        for back in range(1, op.longest):
            earlier = known[-len(tokens) - back : -back]
            is_cut = is_cut | (earlier == op.filler)
            hashed = hashed ^ np.where(is_cut, op.filler, earlier) * self.multipliers[back]
            hashes += [hashed] * op.heads
        ids: Ids = np.stack(hashes, axis=1) % self.sizes + self.offsets
        return ids

    def rows(self, ids: Ids) -> Floats:
        """Returns each token's rows, side by side."""
        distinct, places = np.unique(ids.ravel(), return_inverse=True)
        return self.read(distinct)[places].reshape(len(ids), -1)


def open_table(op: NgramRows, checkpoint: Checkpoint) -> NgramTable:
    """Checks and returns a checkpoint's table. One without weights gets a random table."""
    if isinstance(checkpoint, GgufCheckpoint):
        return _in_gguf(op, checkpoint)
    if isinstance(checkpoint, Folder):
        return _in_folder(op, checkpoint)
    if checkpoint.files:
        raise ModelError(f"{checkpoint.path}: a pre-sharded folder cannot hold an n-gram table")
    heads, generator = _heads(op), np.random.default_rng(0)
    values = generator.standard_normal((RANDOM_ROWS, op.width // heads), np.float32)
    sizes, multipliers = (
        RANDOM_ROWS - np.arange(heads),
        generator.integers(1 << 40, size=op.longest),
    )
    return NgramTable(op, multipliers, sizes, 0 * sizes, values.__getitem__)


def _heads(op: NgramRows) -> int:
    return op.heads * (op.longest - 1)


def _in_gguf(op: NgramRows, file: GgufCheckpoint) -> NgramTable:
    name, scale = f"{GGUF_TABLE}.weight", f"{GGUF_TABLE}.scale"
    used = Weight("model.ngram_embedding.weight", (file.rows_of(name), op.width // _heads(op)))
    file.stored_format(used)
    tensor, own = file.tensor(name), file.metadata.prefixed("qwen4exp.ple.")
    factor = floats_in(scale, file.tensor(scale)).flat[0] if file.rows_of(scale) == 1 else 1

    def read(ids: Ids) -> Floats:
        return floats_of(decoded(name, tensor, tensor.stored_bytes.scattered(ids))) * factor

    constants = {own.prefix + key: own.get(key) for key in CONSTANTS.values()}
    return NgramTable(op, *_checked(op, file, constants, used.shape[0]), read, [used])


def _in_folder(op: NgramRows, folder: Folder) -> NgramTable:
    table, width = f"{op.name}.ngram_embedding", op.width // _heads(op)
    shards = (f"{table}.shard_{index}.weight" for index in count())
    names = list(takewhile(folder.names.__contains__, shards)) or [f"{table}.weight"]
    scales = [name for name in [f"{table}.weight_scale"] if name in folder.names]
    factor = np.prod([folder.whole(name) for name in scales], axis=0, dtype=np.float32)
    parts: list[FileArray] = []
    for tensor in map(folder.tensor, names):
        is_scaled = tensor.dtype == "F8_E4M3" and scales and factor.size == 1
        if not (is_scaled or (tensor.dtype in STORED_FORMATS and not scales)) or tensor.strides:
            raise tensor.unsupported()
        if tensor.shape[1:] != (width,):
            raise ModelError(
                f"{tensor.file}: {tensor.name} has the shape {list(tensor.shape)}, "
                f"but the config implies rows of {width}"
            )
        parts.append(tensor.values)
    starts = np.cumsum([0, *map(len, parts)])

    def read(ids: Ids) -> Floats:
        """It takes rising ids."""
        by_part = zip(
            parts, starts, np.split(ids, np.searchsorted(ids, starts[1:-1])), strict=False
        )
        rows = [part.scattered(own - start) for part, start, own in by_part if len(own)]
        values: Floats = np.concatenate([each.astype(np.float32) for each in rows]) * factor.flat[0]
        return values

    keys = [f"{op.name}.{key}" for key in CONSTANTS]
    constants = {key: folder.tensor(key).values.read().tolist() for key in keys}
    used = [Weight(name, folder.tensor(name).shape or (1,)) for name in (*names, *scales, *keys)]
    return NgramTable(op, *_checked(op, folder, constants, int(starts[-1])), read, used)


def _checked(
    op: NgramRows, checkpoint: Checkpoint, constants: dict[str, object], rows: int
) -> tuple[Ids, Ids, Ids]:
    """Returns the multipliers, the sizes and the offsets, which must name only the table's rows."""
    arrays = []
    wanted = zip(constants.items(), (op.longest, _heads(op), _heads(op)), (1, 1, 0), strict=True)
    for (name, values), size, least in wanted:
        items = values if isinstance(values, list) else []
        if len(items) != size or not all(type(n) is int and least <= n < 1 << 63 for n in items):
            raise ModelError(f"{checkpoint.path}: {name} must be {size} integers from {least} on")
        arrays.append(np.array(values, np.int64))
    multipliers, sizes, offsets = arrays
    if (sizes > rows - offsets).any():
        raise ModelError(
            f"{checkpoint.path}: the n-gram table has {rows:,} rows, which are fewer than its "
            "hashes name. Is a shard missing?"
        )
    return multipliers, sizes, offsets
