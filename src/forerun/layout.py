"""The records of a plan and the block formats, defined once for Python and C++.

The build turns this file into a C++ header, so it may import only the standard library.
An `int` field is an int64 there and a `float` field a double.
"""

from enum import IntEnum
from typing import NamedTuple

ABSENT = -1  # An operand that an instruction does not use.
PANEL_CHANNELS = 32  # Output channels that are stored side by side.
BLOCK_VALUES = 32  # Inputs that share one activation scale.
STREAMS = 8  # The most panels that a product reads side by side.
TILE_ROWS = 32  # Rows that are interleaved in a staged buffer.
SLAB_POSITIONS = 16  # Positions whose keys are transposed together. A page holds whole slabs.
STAGED_INT8_BYTES = 48  # One staged block: its codes, scale, sum and zero-point offsets.
MAX_HEAD_DIM = 256
# The block formats that have kernels: bits, zero point and blocks in a unit, as in `Scheme`.
BLOCK_FORMATS = {
    "q8_0": (8, 128, 1),
    "q4_0": (4, 8, 1),
    "q4_1": (4, 0, 1),
    "q5_0": (5, 16, 1),
    "q5_1": (5, 0, 1),
    "q4_k": (4, 0, 8),
    "q5_k": (5, 0, 8),
    "q6_k": (6, 32, 8),
}


class Opcode(IntEnum):
    EMBED = 0  # output = weight[token]
    ANGLES = 1  # output = scalar * (cos | sin)(position * weight[short | long])
    NORM = 2  # output = weight * input / sqrt(mean(input^2) + scalar) + bias, by len(weight)
    STAGE = 3  # output = input, normed if there is a weight, in the form that LINEAR reads
    LINEAR = 4  # output = scalar * activation(gate @ input) * (weight @ input + bias) + second
    ROPE = 5  # output = input, each head rotated by angles
    STORE_KV = 6  # cache[layer] = keys from input (rotated by angles), values from second
    ATTEND = 7  # output = softmax(scalar * input . keys) . values, input rotated by angles
    ACTIVATE = 8  # output = activation(input)
    ADD = 9  # output = input + second
    MULTIPLY = 10  # output = input * second
    SELECT = 11  # output = the rows of input that the step wants results for
    ARGMAX = 12  # the step's picks = argmax(input)
    SCALE = 13  # output = scalar * input
    PAD = 14  # output = zeros, with input in it from column `window` on
    ALL_REDUCE = 15  # output = the sum of every rank's input, in rank order


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    SIGMOID = 3


class Encoding(IntEnum):
    ROWS = 0  # float32 [row][column]
    STAGED_FLOAT = 1  # [tile][block][row of the tile] of BLOCK_VALUES float32
    STAGED_INT8 = 2  # the same order, of int8 blocks
    STAGED_HALVES = 3  # the same, for weights with a scale for each half of a block


class Buffer(NamedTuple):
    """An intermediate value's place in scratch memory."""

    offset: int  # bytes
    stride: int  # bytes a row
    width: int
    encoding: int
    zero_point: int  # of the weights that a STAGED_INT8 buffer meets
    selected: int  # 1 if it has only the rows that SELECT kept


class Instruction(NamedTuple):
    """One op. `output` to `angles` index buffers; `weight`, `gate` and `bias` index weights."""

    opcode: int
    output: int = ABSENT
    input: int = ABSENT
    second: int = ABSENT
    angles: int = ABSENT
    weight: int = ABSENT
    gate: int = ABSENT
    bias: int = ABSENT
    activation: int = ABSENT
    layer: int = ABSENT
    window: int = 0  # positions that a query sees, itself included; 0 for all
    scalar: float = 0.0
    # On a GPU, LINEAR reads plain rows, and norms them itself if it has these.
    gains: int = ABSENT
    epsilon: float = 0.0


class Task(NamedTuple):
    """A tile of one instruction. Rows past the end of a step are skipped when it runs."""

    instruction: int
    row_begin: int
    row_end: int
    column_begin: (
        int  # channels for LINEAR, KV heads for STORE_KV and ATTEND, tokens for a GPU's ARGMAX
    )
    column_end: int
    signal: int  # the event that counts this task
    wait_begin: int  # a range of the plan's `waits`: the events that must be complete first
    wait_end: int


class Timing(NamedTuple):
    """Of one task in a profiled step, in nanoseconds."""

    worker: int
    claimed: int
    began: int  # once its events were complete
    ended: int
