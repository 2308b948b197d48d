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


# The kernel calls these by name. Every other opcode has a function in elementwise.py or rowwise.py.
EMBED, LINEAR, EXPERTS, STORE_KV, ATTEND, CONVOLVE, SCAN, ARGMAX = _constants(
    layout.Opcode[name]
    for name in ("EMBED", "LINEAR", "EXPERTS", "STORE_KV", "ATTEND", "CONVOLVE", "SCAN", "ARGMAX")
)
SILU, GELU_TANH, GELU, SIGMOID, TANH, RELU_SQUARED, RELU = _constants(layout.Activation)

# A task, in int32, as layout.Task
INSTRUCTION, ROW_BEGIN, ROW_END, COLUMN_BEGIN, COLUMN_END, SIGNAL = _constants(range(6))
WAIT_BEGIN, WAIT_END, PART, PARTS, TASK = _constants(range(6, 11))

# An instruction, in int64. A buffer is three fields, and an absent one has no width.
OFFSET, STRIDE, WIDTH, BUFFER = _fields(3)
OUTPUT, INPUT, SECOND, TURNS, ROUTES, QUERIES, KEYS, STRENGTHS = _constants(range(0, 24, 3))
# Weights are offsets in bytes, or negative.
WEIGHT, GATE, BIAS, NORM_WEIGHT, TABLE = _constants(range(24, 29))
# KIND indexes the table that the opcode is compiled for. A staged output is bfloat16.
OPCODE, KIND, IS_SELECTED, IS_STAGED, ACTIVATION = _constants(range(29, 34))
SIZE, DEPTH, FIRST, STATE = _constants(range(34, 38))  # `Program._record` says what these hold.
SCALAR, EPSILON = _constants(range(38, 40))  # the bits of a float32 each
CACHE, CACHE_GROUP, CACHE_SLOTS = _constants(range(40, 43))  # its offset, group and positions
# Of a matrix, whose inputs are summed in SPLITS runs of SPLIT_COLUMNS.
CHANNELS, COLUMNS, PANEL_BYTES, SPLITS, SPLIT_COLUMNS, RECORD = _constants(range(43, 49))

# The step, in int32: a header, then a record for each row. Other tables lie where these say.
NUM_ROWS, NUM_SELECTED, NUM_SEQUENCES, SEQUENCES, SHORTEST, LONGEST, DRAFT = _constants(range(7))
# SEGMENTS is the most that any row's attention has.
STALLED, SEGMENTS, NUM_SPANS, SPANS, SLOT_FLOATS, HEADER = _constants(range(7, 13))
# PAGES is the place of a list of page tables' places, one for each cache group.
# Entry i of the last two is for the i-th selected row.
TOKEN, POSITION, PAGES, SELECTED, ARGMAX_ID, ROW = _fields(5)
# These lie before that list: the two halves of a draw's key, its sharpness or 0, and a flag.
DRAW_KEY, SHARPNESS, USES_LONG_ROPE = _constants((-4, -2, -1))
# HISTORY has LENGTH tokens, the first at position ORIGIN, and room for LIMIT. LOG gets two
# numbers an iteration: the tokens drafted, and those emitted.
HISTORY, LENGTH, LIMIT, ORIGIN, OWN_PAGES, STOPS = _constants(range(6))
NUM_STOPS, FIRST_ROW, COUNT, LOG, SEQUENCE = _constants(range(6, 11))
# A span of a model with recurrent layers: its first row, its positions, and then its StateUse.
SPAN_ROW, START, END, SOURCE, TARGET, SOURCE_POSITION, TARGET_POSITION = _constants(range(7))
SNAPSHOTS, NUM_SNAPSHOTS, SPAN = _constants(range(7, 10))

# Counters, each on a cache line of its own: the next claim, closed iterations, then the events.
LINE = constant(32)
CURSOR, CLOSED, EVENTS = _constants(range(0, 96, 32))
ENDED = constant(1 << 30)  # added to CLOSED after the last iteration

FLOAT32, FLOAT16, BFLOAT16, BYTES, NIBBLES = _constants(range(5))  # how a matrix is stored
PANEL = constant(64)  # channels: the rows of one matrix instruction
FLOAT_STEP = constant(64)  # the inputs that a product of floats takes at a time
MOST_SPLITS = constant(8)
CHUNK = constant(64)  # the positions that attention takes at a time
STRIP = constant(32)  # the value features of one task of a scan
PEAKS = constant(64)  # the most tasks of one row's argmax
MAX_LOGGED, MAX_TAPS, CONVOLVED = _constants(
    (layout.MAX_LOGGED, layout.MAX_TAPS, layout.CONVOLVED_CHANNELS)
)


@dataclass(frozen=True)
class Kind:
    """A Kind is a matrix's storage and use. The kernel has a loop for each."""

    storage: int
    group: int = 0  # of inputs that share a scale
    zero_point: int = 0  # With none, a group has a minimum too.
    has_wide_scales: bool = False  # float32, and not float16
    step: int = int(FLOAT_STEP)  # inputs
    step_bytes: int = 0  # of a panel
    is_table: bool = False  # It is embedded from, and not multiplied.
    is_normed: bool = False
    is_gated: bool = False
    is_routed: bool = False
    is_ragged: bool = False  # Its inputs do not fill its last step.
    channels: int = int(PANEL)  # of a task
    stages: int = 1  # of the pipeline that loads it


@dataclass(frozen=True)
class RowOp:
    """A RowOp is one of the functions of rowwise.py or elementwise.py."""

    run: Any  # the function, or its name until `for_kernel` looks that up
    is_elementwise: bool = False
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
    """A Tile is one of the two shapes that the kernel is compiled in. No sum's order depends on it.

    The small one reads plain rows, and shares one row's attention among tasks by position. The
    large one reads staged rows, and gives a task of attention several rows.
    """

    rows: int  # of a product's task
    warps: int
    is_large: bool
    is_amd: bool


@dataclass(frozen=True)
class Heads:
    """Holds the shape of a layer's attention heads, which the kernel is compiled for."""

    number: int
    size: int
    group: int  # query heads for each
    page_size: int
    padded_size: int  # to a power of two, of at least 16
    queries: int  # that a task takes at a time
    segment: int  # positions that have a softmax of their own
    stages: int
    grain: int = 1  # It divides the number of turned pairs, so that they load in runs of it.


@dataclass(frozen=True)
class Recurrence:
    """Says which recurrent op the kernel is compiled for."""

    padded_depth: int  # of a scan's keys, to a power of two, or 0 for a convolution
