"""Defines the records of a plan and the block formats, once for both Python and C++.

The build turns this file into a C++ header, so it may import only the standard library.
An `int` field is an int64 there and a `float` field a double.
"""

from enum import IntEnum
from typing import Any, NamedTuple

ABSENT = -1  # An operand that an instruction does not use, or a page that has been freed.
PANEL_CHANNELS = 32  # Output channels that are stored side by side.
BLOCK_VALUES = 32  # Inputs that share one activation scale.
UNIT_BLOCKS = 8  # Blocks that share one scale in the K formats, and in their activations.
SEGMENT_VALUES = UNIT_BLOCKS * BLOCK_VALUES  # Inputs that are summed apart, from zero.
STREAMS = 8  # The most panels that a product reads side by side.
TILE_ROWS = 64  # The most rows that a product takes in one pass over its weights.
SLAB_POSITIONS = 16  # Positions whose keys are transposed together. A page holds whole slabs.
CHUNK_POSITIONS = 256  # Positions that have a softmax of their own.
PARTIAL_HEADER = 16  # The floats before a chunk's sum of values.
PACKED_INT8_BYTES = 48  # One packed block: its codes, scale, sum and zero-point offsets.
MAX_HEAD_DIM = 512
MAX_CACHED_DIM = 576  # A latent key is longer than a head.
MAX_CHOSEN = 2048  # The most blocks of positions that a row of sparse attention chooses.
MAX_PARTS = 64  # The most tasks that share the positions of one tile of attention.
MAX_STATE_DIM = 256  # of a recurrent head's keys, and of its values
MAX_TAPS = 8  # of a convolution
MAX_CONVOLVED_ROWS = 10  # that its taps may span, if they have gaps between them
CONVOLVED_CHANNELS = 128  # A convolution's channels are taken in heads of this size.
MAX_LOGGED = 16  # The most rows that a recurrent layer runs without committing its state to them.
MAX_NGRAM = 8  # The most tokens whose hash names a row of a table.
MAX_EXPERTS = 1024
MAX_LORA_RANK = 512


class Header(IntEnum):
    """Says what stands before a unit's codes, and gives each group of them its scale."""

    HALVES = 0  # a float16 scale, and any minimum
    EXPONENT = 1  # a byte, for the scale 2 ** (byte - 127)
    ZERO = 2  # a float16 scale and a byte, for the minimum -scale * byte
    FP8 = 3  # the whole tensor's float32 scale, four times, and an E4M3 factor for each group
    # With these, a unit has UNIT_BLOCKS blocks. It has HALVES, and each group a factor for each.
    BYTE_FACTORS = 4  # signed
    NIBBLE_FACTORS = 5
    ODD_FACTORS = 6  # 2 * nibble + 1
    FLAGGED_FACTORS = 7  # the same of three bits, below the top bit of the group's indices


# The integers that 4-bit codes stand for, in formats that look them up.
CODEBOOKS = [
    (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # FP4, doubled
    (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),  # IQ4
    (1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15),  # IQ3_S
    (4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62),  # IQ3_XXS
    (8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0),  # IQ2
]
# The block formats that have kernels. The numbers are the fields of `Scheme`, in their order:
# bits, zero point, groups, header, codebook, shift, index bits, step and span.
BLOCK_FORMATS = {
    "q8_0": (8, 128),
    "q4_0": (4, 8),
    "q4_1": (4, 0),
    "q5_0": (5, 16),
    "q5_1": (5, 0),
    "uint4": (4, 0, 1, Header.ZERO),
    "q2_k": (2, 0, 2, Header.NIBBLE_FACTORS),
    "q3_k": (3, 4, 2, Header.BYTE_FACTORS),
    "q4_k": (4, 0, 1, Header.BYTE_FACTORS),
    "q5_k": (5, 0, 1, Header.BYTE_FACTORS),
    "q6_k": (6, 32, 2, Header.BYTE_FACTORS),
    "mxfp4": (4, 16, 1, Header.EXPONENT, 0, 1),
    "nvfp4": (4, 16, 2, Header.FP8, 0, 1),
    "iq4_nl": (4, 128, 1, Header.HALVES, 1),
    "iq4_xs": (4, 128, 1, Header.BYTE_FACTORS, 1),
    "iq3_s": (4, 16, 1, Header.ODD_FACTORS, 2),
    "iq3_s_grid": (4, 16, 1, Header.ODD_FACTORS, 2, 0, 9),  # in its file's bytes, but slower
    "iq3_xxs": (4, 64, 1, Header.ODD_FACTORS, 3, 2, 8),
    "iq2_xxs": (2, 64, 1, Header.ODD_FACTORS, 4, 3, 8),
    "iq2_xs": (2, 64, 2, Header.ODD_FACTORS, 4, 3, 9),
    "iq2_s": (2, 64, 2, Header.ODD_FACTORS, 4, 3, 10),
    "iq1_s": (4, 9, 1, Header.FLAGGED_FACTORS, ABSENT, 3, 11, 2),
    "iq1_m": (4, 9, 2, Header.ODD_FACTORS, ABSENT, 3, 12, 2),
    "q1_0": (1, 1, 1, Header.HALVES, ABSENT, 0, 0, 2, 4),
    "q2_0": (2, 1, 1, Header.HALVES, ABSENT, 0, 0, 1, 2),
}


class Columns(IntEnum):
    """Says what the columns of an instruction's tasks count."""

    NONE = 0  # A task has whole rows.
    CHANNELS = 1  # of its output
    KV_HEADS = 2  # of its cache
    TOKENS = 3  # of its input, where a backend cuts a row at all
    # The channels of the lowest expert that any row has chosen, then of the next, and so on. Such a
    # task takes all of the step's rows, and has nothing to do if fewer experts were chosen.
    EXPERT_CHANNELS = 4
    STATE_HEADS = 5  # of `size` columns each. A task takes all of the step's rows, in order.


class Access(NamedTuple):
    """Says what an opcode's tasks touch, beyond their own rows of the buffers that they name.

    The planner orders tasks by it, and the verifier checks that order.
    """

    columns: int = Columns.NONE
    reads_all_rows: bool = False  # of its inputs
    reads_cache: bool = False  # where any row of the step may have written
    writes_cache: bool = False  # at its own rows
    is_collective: bool = False  # All ranks must come to these in one order.

    @property
    def takes_all_rows(self) -> bool:
        return self.columns in (Columns.EXPERT_CHANNELS, Columns.STATE_HEADS)


class Opcode(IntEnum):
    """Lists the kinds of instruction. NAME has its kernel in csrc/ops/name.h."""

    access: Access

    def __new__(cls, *access: Any) -> "Opcode":
        member = int.__new__(cls, len(cls.__members__))
        member._value_, member.access = int(member), Access(*access)
        return member

    # output = weight[token]
    EMBED = Access()
    # output = scalar * (cos | sin)(position * weight[short | long]). With an input, a pair's
    # position is in the column of that which table lists.
    ROPE_COS_SIN = Access()
    # output = weight * input / sqrt(mean(input^2) + scalar) + bias, for each len(weight) columns,
    # or for each `size` if the weight has a value for every column
    NORM = Access()
    # output = input, normed if there is a weight, in the form that LINEAR reads
    PACK = Access()
    # output = scalar * activation(gate @ input) * (weight @ input + bias) + second. Without a gate,
    # any activation is of the bracket. An adapter adds B @ shrunk to each of the two products.
    LINEAR = Access(Columns.CHANNELS)
    # output = scale * A @ input, where a row's adapter has the factors A and B for this weight
    SHRINK = Access()
    # output = input, with each head of `size` features rotated by angles
    ROPE = Access()
    # cache = keys from input (rotated by angles), values from second
    STORE_KV = Access(Columns.KV_HEADS, writes_cache=True)
    # output = softmax(scalar * input . keys) . values, with input rotated by angles. A head's value
    # in any weight is one more score, which has no value. `depth` is any window on both sides.
    # With routes, a row sees only the blocks of `first` positions that they list.
    ATTEND = Access(Columns.KV_HEADS, reads_cache=True)
    # output = activation(input)
    ACTIVATE = Access()
    # output = input + second
    ADD = Access()
    # output = input * second
    MULTIPLY = Access()
    # output = the rows of input that the step wants results for
    SELECT = Access(reads_all_rows=True)
    # the step's argmax ids = argmax(input)
    ARGMAX = Access(Columns.TOKENS)
    # output = scalar * input
    SCALE = Access()
    # output = zeros, with input in it from column `size` on
    PAD = Access()
    # output = the sum of every rank's input, in rank order
    ALL_REDUCE = Access(is_collective=True)
    # output = the ids of input's top scores, rising | their weights. ops/route.h has the kinds.
    ROUTE = Access()
    # output = LINEAR for each id in routes, side by side. The weights begin at expert `first`.
    EXPERTS = Access(Columns.EXPERT_CHANNELS)
    # output = scalar * (the sum of input's parts, weighted by routes) + second
    COMBINE = Access()
    # output = swish(min(input, scalar)) * (second, kept within +-scalar, + 1)
    CLAMPED_SWIGLU = Access()
    # output = input * second, which has one column
    SCALE_ROWS = Access()
    # output = input * weight, which has one value
    SCALE_BY_WEIGHT = Access()
    # output = runs of `size` columns of input, from column `first` on, which lie `depth` apart
    SLICE = Access()
    # output = the columns of input that weight lists
    GATHER = Access()
    # output = activation(bias + the last `depth` rows of input, weighted column by column)
    CONVOLVE = Access(Columns.STATE_HEADS)
    # output = a recurrence over input's heads: the gated delta rule, or Mamba-2 without strengths
    SCAN = Access(Columns.STATE_HEADS)
    # output = weight * (input - mean(input)) / sqrt(variance(input) + scalar) + bias
    LAYER_NORM = Access()
    # output = weight[first + column `size` of input]
    LOOKUP = Access()
    # output = input, kept from weight up to bias, which have one value each
    CLAMP = Access()
    # output = weight, in every row
    CONSTANT = Access()
    # output = for each of `size` heads, input's part of it and then second's
    JOIN = Access()
    # cache = input, for each block of positions that a row ends
    STORE_POOLED = Access(Columns.KV_HEADS, writes_cache=True)
    # output = the ids of the blocks whose keys in the cache score best with input's heads, rising
    CHOOSE_BLOCKS = Access(Columns.KV_HEADS, reads_cache=True)
    # output = the mean over the streams of input * sigmoid(second)
    MIX_STREAMS = Access()
    # output = second + scalar * sigmoid(a stream's value in strengths) * input, for each stream
    SPREAD = Access()
    # output = the signed root of scalar * (input . second), for each stream
    AGREEMENT = Access()


ACCESS_OF = tuple(opcode.access for opcode in Opcode)  # by an instruction's opcode


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    SIGMOID = 3
    TANH = 4
    RELU_SQUARED = 5
    RELU = 6


class Encoding(IntEnum):
    """Says how a buffer's values are laid out."""

    ROWS = 0  # float32 [row][column]
    PACKED_FLOAT = 1  # [row][block] of BLOCK_VALUES float32, padded with zeros
    PACKED_INT8 = 2  # the same order, of int8 blocks
    PACKED_UNITS = 3  # the same, in whole units of UNIT_BLOCKS blocks with one scale


class Buffer(NamedTuple):
    """A Buffer is an intermediate value's place in scratch memory."""

    offset: int  # bytes
    stride: int  # bytes a row
    width: int
    encoding: int
    zero_point: int  # of the weights that a PACKED_INT8 buffer meets
    selected: int  # 1 if it has only the rows that SELECT kept


class Cache(NamedTuple):
    """A Cache is one layer's place in the memory that holds keys and values."""

    offset: int  # in words of 16 bits
    group: int  # which of a span's page tables it uses
    pages: int
    heads: int
    head_dim: int
    window: int  # positions that a query sees, itself included; 0 for all
    is_int8: int = 0  # and not float16
    latent_dim: int = 0  # If not 0, it has no values: so many first features of a key serve.
    pooling: int = 0  # If not 0, it has only a float32 key for each block of so many positions.


class Instruction(NamedTuple):
    """An Instruction is one op as a kernel reads it.

    `output` to `shrunk_gate` index buffers, and `weight` to `table` index weights.
    """

    opcode: int
    output: int = ABSENT
    input: int = ABSENT
    second: int = ABSENT
    angles: int = ABSENT
    routes: int = ABSENT
    queries: int = ABSENT
    keys: int = ABSENT
    strengths: int = ABSENT
    shrunk: int = ABSENT
    shrunk_gate: int = ABSENT
    weight: int = ABSENT
    gate: int = ABSENT
    bias: int = ABSENT
    table: int = ABSENT
    activation: int = ABSENT
    cache: int = ABSENT
    state: int = ABSENT  # where its part of a slot of recurrent state begins, in floats
    # These are whatever counts or offsets its opcode says.
    size: int = 0
    depth: int = 0
    first: int = 0
    scalar: float = 0.0
    # On a GPU, LINEAR reads plain rows, and norms them itself if it has these.
    norm_weight: int = ABSENT
    epsilon: float = 0.0


class Task(NamedTuple):
    """A Task is a tile of one instruction. Rows past the end of a step are skipped when it runs."""

    instruction: int
    row_begin: int
    row_end: int
    column_begin: int  # The opcode's `Access` says what columns count.
    column_end: int
    signal: int  # the event that counts this task
    wait_begin: int  # a range of the plan's `waits`: the events that must be complete first
    wait_end: int
    part: int = 0  # In attention, `parts` tasks may have one tile, and share its positions.
    parts: int = 1


class Timing(NamedTuple):
    """Holds the times of one task in a profiled step, in nanoseconds."""

    worker: int
    claimed: int
    began: int  # once its events were complete
    ended: int


class ActionKind(IntEnum):
    LAUNCH = 0  # the kernel at `device`, whose argument begins at the word `number`
    DOWNLOAD = 1
    UPLOAD = 2
    COMPUTE = 3  # the CPU's part `number`
    ROUTE = 4  # Share out the routes at `host` by the cache `number`, and upload the slots.


class Action(NamedTuple):
    """An Action is one thing that the host does in a step of a split model."""

    kind: int
    number: int = 0
    device: int = 0  # an address
    host: int = 0  # an offset in the CPU's scratch memory
    rows: int = 0
    stride: int = 0
    threads: int = 0
    blocks: int = 0
    shared_bytes: int = 0
    is_cooperative: int = 0
