"""Chooses the sizes of pieces and tiles, so that each kernel fits a gaming card's shared memory."""

from typing import NamedTuple

from forerun import layout
from forerun.arithmetic import ceil_div
from forerun.backends.cuda import records as r
from forerun.graph.caches import KvCache
from forerun.layout import BLOCK_VALUES, PANEL_CHANNELS, Encoding
from forerun.quantization.formats import Format

LINE_BYTES = 128
MOST_ROW_TILES = 4  # of a warp. The sums of more would not fit its registers.
MOST_QUERIES = {r.FEW_QUERIES: 8, r.MANY_QUERIES: 32}  # of a block, by those of a thread


def block_bytes(format: Format) -> int:
    """Returns the size of a block of the activations that a format multiplies."""
    is_float = format.packing[0] == Encoding.PACKED_FLOAT
    return 4 * BLOCK_VALUES if is_float else layout.PACKED_INT8_BYTES


class Pieces(NamedTuple):
    """Says how a format's panels pass through shared memory."""

    blocks: int  # of a piece
    bytes: int
    row_bytes: (
        int  # of the inputs that a piece meets, with padding that spreads rows over the banks
    )

    @classmethod
    def of(cls, format: Format) -> "Pieces":
        units = layout.SEGMENT_VALUES // format.unit_values
        while units > 1 and units * format.unit_bytes > r.LARGEST_SMALL_PIECE:
            units //= 2
        blocks = units * format.unit_values // BLOCK_VALUES
        padding = 16 if format.packing[0] == Encoding.PACKED_FLOAT else 32
        return cls(blocks, units * format.unit_bytes, blocks * block_bytes(format) + padding)

    def shared_bytes(self, tile_rows: int) -> int:
        """Returns what a block of a large product takes, with its two stages."""
        strips = r.TILE_STRIPS * ceil_div(self.bytes, LINE_BYTES) * LINE_BYTES
        return r.CONTEXT_BYTES + 2 * (strips + tile_rows * self.row_bytes)

    @property
    def expert_bytes(self) -> int:
        """Returns what a block of experts takes, with its list of rows."""
        return self.shared_bytes(r.EXPERT_ROWS) + 4 * (r.ROUTED_ROWS + r.WARPS)

    @property
    def tile_rows(self) -> int:
        sizes = (2 * tiles * r.MATRIX_ROWS for tiles in range(1, MOST_ROW_TILES + 1))
        return max(rows for rows in sizes if self.shared_bytes(rows) <= r.MOST_SHARED_BYTES)


def local_stride(format: Format, columns: int, rows: int) -> int:
    """Returns the bytes of a packed row, if a block has room to pack `rows` of them for itself
    beside the sums of a round, or else 0.
    """
    blocks = ceil_div(columns, format.unit_values) * format.unit_values // BLOCK_VALUES
    stride = ceil_div(blocks * block_bytes(format), LINE_BYTES) * LINE_BYTES + 32
    return stride if rows * (stride + (2 + r.WARPS) * 4 * PANEL_CHANNELS) <= r.WORK_BYTES else 0


def attention_bytes(cache: KvCache, queries: int) -> int:
    floats = layout.CHUNK_POSITIONS + cache.padded_dim
    return r.SLAB_LIST_BYTES + queries * (r.QUERY_BYTES + 4 * floats)


def tile_queries(cache: KvCache, is_few: bool) -> int:
    own = r.FEW_QUERIES if is_few else r.MANY_QUERIES
    room = r.WORK_BYTES if is_few else r.MOST_SHARED_BYTES - r.CONTEXT_BYTES
    sizes = range(own, MOST_QUERIES[own] + 1, own)
    return max(size for size in sizes if attention_bytes(cache, size) <= room)
