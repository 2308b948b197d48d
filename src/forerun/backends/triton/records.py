"""Defines the kernel's tables and what it is compiled for. Each name is a field's index."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from forerun import layout

# The compiler reads only constexpr globals. The interpreter takes `constexpr + tensor` for one.
constant: Any = (lambda value: value) if triton.knobs.runtime.interpret else tl.constexpr


def _constants(values: Any) -> Iterator[Any]:
    return (constant(int(value)) for value in values)


def _fields(count: int) -> Iterator[Any]:
    """Yields the indices, and then the record's size."""
    return _constants(range(count + 1))


# The kernel calls these by name. Every other opcode has a function in rowwise.py, or is refused.
EMBED, LINEAR, STORE_KV, ATTEND, ARGMAX = _constants(
    layout.Opcode[name] for name in ("EMBED", "LINEAR", "STORE_KV", "ATTEND", "ARGMAX")
)
SILU, GELU_TANH, GELU, SIGMOID, *_ = _constants(layout.Activation)

# int32, as layout.Task begins
INSTRUCTION, ROW_BEGIN, ROW_END, COLUMN_BEGIN, COLUMN_END, SIGNAL, WAIT_BEGIN, WAIT_END, TASK = (
    _fields(8)
)
# int64. A buffer is three fields, and an absent one has no width. Weights are offsets in bytes,
# or negative. SIZE is a norm's group, attention's window, PAD's offset, or ARGMAX's part.
OFFSET, STRIDE, WIDTH, BUFFER = _fields(3)
OUTPUT, INPUT, SECOND, TURNS = _constants(range(0, 12, 3))
# KIND indexes the table that the opcode is compiled for: of matrices, of heads or of row ops.
OPCODE, KIND, IS_SELECTED, WEIGHT, GATE, BIAS, NORM_WEIGHT, ACTIVATION, SIZE = _constants(
    range(12, 21)
)
CACHE, CACHE_GROUP, CACHE_SLOTS = _constants(range(21, 24))  # its offset, group and positions
SCALAR, EPSILON, RECORD = _constants(range(24, 27))  # the bits of a float32 each

# The step, in int32: a header, then a record for each row. Other tables lie where these say.
NUM_ROWS, NUM_SELECTED, NUM_SEQUENCES, SEQUENCES, SHORTEST, LONGEST, DRAFT, STALLED, HEADER = (
    _fields(8)
)
# PAGES is the place of a list of page tables' places, one for each cache group. The word before
# that list is 1 for LongRoPE's long factors.
# Entry i of the last two is for the i-th selected row.
TOKEN, POSITION, PAGES, SELECTED, ARGMAX_ID, ROW = _fields(5)
# HISTORY has LENGTH tokens, the first at position ORIGIN, and room for LIMIT. LOG gets two
# numbers an iteration: the tokens drafted, and those emitted.
HISTORY, LENGTH, LIMIT, ORIGIN, TABLE, STOPS, NUM_STOPS, FIRST_ROW, COUNT, LOG, SEQUENCE = _fields(
    10
)

# Counters, each on a cache line of its own: the next claim, closed iterations, then the events.
LINE = constant(32)
CURSOR, CLOSED, EVENTS = _constants(range(0, 96, 32))
ENDED = constant(1 << 30)  # added to CLOSED after the last iteration

FLOAT32, FLOAT16, BFLOAT16, BYTES, NIBBLES = _constants(range(5))  # how a matrix is stored
PANEL = constant(layout.PANEL_CHANNELS)
DEPTH = constant(128)  # the inputs that a product takes at a time, whatever its tile
HALF = constant(64)
PARTS = constant(64)  # the most tasks of one row's argmax


@dataclass(frozen=True)
class Kind:
    """A Kind is a matrix's storage and use. The kernel has a loop of constant length for each."""

    storage: int
    columns: int
    group: int = 0  # of inputs that share a scale
    zero_point: int = 0  # With none, a group has a minimum too.
    has_wide_scales: bool = False  # float32, and not float16
    is_table: bool = False  # It is embedded from, and not multiplied.
    is_normed: bool = False
    is_gated: bool = False


@dataclass(frozen=True)
class RowOp:
    """A RowOp is one of rowwise.py's functions."""

    run: Any  # the function, or its name until `for_kernel` looks that up
    source: str = ""  # Triton keys its cache by the text of constants, which must show any change.


@dataclass(frozen=True)
class Table:
    """Holds constants that each get a branch in the kernel. The compiler would unpack a tuple."""

    items: tuple[Any, ...]
    size: int

    def __getitem__(self, index: int) -> Any:
        return self.items[index]


@dataclass(frozen=True)
class Tile:
    """A Tile is the shape of one task of a product."""

    rows: int
    channels: int
    stages: int  # of the pipeline that loads weights


@dataclass(frozen=True)
class Heads:
    """Holds the shape of a layer's attention heads, which the kernel is compiled for."""

    number: int
    size: int
    group: int  # query heads for each
    page_size: int
    padded_size: int  # to powers of two, of at least 16
    padded_group: int
    chunk: int  # positions at a time
