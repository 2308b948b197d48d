"""Defines the constants and records that the GPU's kernels share with Python.

It becomes a C++ header, as layout.py does. An address is an `int`, and 0 stands for none.
"""

from typing import NamedTuple

from forerun.backends import picks

WARP_LANES = 32
WARPS = 8  # of a block, in every kernel
THREADS = WARPS * WARP_LANES
FEW_ROWS = 16  # A step of up to so many rows is one persistent kernel.
MOST_SHARED_BYTES = 99 << 10  # Gaming cards give a block no more, so no card is asked for more.

COMMAND_BUFFERS, COMMAND_WEIGHTS = 6, 4
COMMAND_BYTES = 952
TABLES_BYTES, ROW_BYTES = 48, 40  # A step's tables have their rows next, each with its token first.
COPY_BYTES, RULE_BYTES, PICKED_BYTES = 24, 104, 16
CONTEXT_BYTES = 1408  # for a block's command, frame and launch
LARGEST_SMALL_PIECE = 4736  # a unit of q4_k
LARGEST_PIECE = 6720  # a unit of q6_k
RING_BYTES = 2 * LARGEST_SMALL_PIECE  # of each warp
WORK_BYTES = MOST_SHARED_BYTES - CONTEXT_BYTES - WARPS * RING_BYTES

TILE_STRIPS = 4  # the panels that a block of a large product takes
EXPERT_ROWS = 32  # of an expert's tile, since few rows choose each
ROUTED_ROWS = 2 * THREADS  # A block lists an expert's rows among so many at a time.
MATRIX_ROWS = 8  # that one matrix instruction takes
FEW_QUERIES, MANY_QUERIES = 2, 8  # that a thread of attention takes, in a small step and a large
QUERY_BYTES, SLAB_LIST_BYTES = 32, 128
PROBE_CHAINS = 8
COMBINED_BYTES = 16 * WARPS  # of the work area, through which the warps share a result
MOST_LOGITS = (WORK_BYTES - COMBINED_BYTES) // 8 * 1024  # Each 1,024 have two floats there.
NOT_FINITE, RULED_OUT = picks.NO_TOKEN, picks.RULED_OUT


class Launch(NamedTuple):
    """A Launch is the argument of every kernel."""

    commands: int
    num_commands: int
    streams: int = 0  # of those commands that are products, in the persistent kernel
    num_streams: int = 0
    tables: int = 0  # the step's
    rows: int = 0
    first_selected: int = 0  # It takes `selected` of the step's selected rows, from this one on.
    selected: int = 0
    scratch: int = 0
    partials: int = 0
    states: int = 0
    slot_floats: int = 0
    rules: int = 0  # a PickRule for each selected row, if any row has one
    head_tokens: int = 0  # the token of each logit, where that is not its place
    picked: int = 0
    gathered: int = 0  # every rank's rows, for an all-reduce that begins the launch
    ranks: int = 0
    feeds: int = 0  # The persistent kernel first makes `num_feeds` copies, twice.
    num_feeds: int = 0
    next: int = 0  # the Launch that the persistent kernel goes on with
    counter: int = 0  # of the barrier between blocks
    patience: int = 0  # how often a block polls that before it gives up
    stamps: int = 0  # when each command began and ended, in a step that is profiled


class Stream(NamedTuple):
    """A Stream says where a product's weights lie, and how the blocks share them."""

    weight: int = 0
    gate: int = 0
    panel_bytes: int = 0
    segment_bytes: int = 0
    piece_bytes: int = 0
    segments: int = 0  # of a panel
    panels: int = 0
    # The blocks get equal shares of a phase's weights. These count in KiB.
    panel_cost: int = 0
    first_cost: int = 0  # of the products before it
    phase_cost: int = 0
    selected: int = 0  # It has only the step's selected rows.
    choices: int = 0  # of each row, for experts. `panels` are then those of one expert.
    routes: int = 0  # where they begin in scratch memory
    route_stride: int = 0
    first_expert: int = 0  # It has `experts` from this one on, and gives zeros for all others.
    experts: int = 0
    awaits_routes: int = 0  # No earlier product has shown that they are there.


class Schedule(NamedTuple):
    """A Schedule holds what a block must know of an instruction, beside its operands."""

    ends_phase: int = 0  # All blocks wait for each other after it.
    format: int = 0  # of its matrix, by its place in KERNEL_FORMATS
    first_block: int = 0  # of a convolution, so that those of a phase run side by side
    tile_queries: int = 0  # the most that a block of attention has room for
    # A product whose input is plain rows packs those into the work area, in this form.
    local_stride: int = 0
    encoding: int = 0
    zero_point: int = 0
    keeps_packed: int = 0  # The command before has the same packed rows.
    choice_bytes: int = 0  # of a packed row, if each of its experts has an input of its own
    weight_number: int = 0  # in an adapter's table
    gate_number: int = 0


class PickRule(NamedTuple):
    """A PickRule is a Pick on the device. With all zeros, it is the argmax."""

    seed: int = 0
    sample: int = 0
    position: int = 0
    temperature: float = 0
    min_p: float = 0
    top_k: int = 0
    top_p: float = 0
    wants_chance: int = 0
    mask: int = 0  # with a bit for each logit
    edits: int = 0
    num_edits: int = 0
    stops: int = 0  # These tokens end the chain.
    num_stops: int = 0


class LogitEdit(NamedTuple):
    """A LogitEdit adds a value to each of some logits, or penalizes them. No place comes twice."""

    places: int
    values: int
    size: int
    is_penalty: int


class Copy(NamedTuple):
    """A Copy is one block's job. All three are multiples of 16, or else the bytes are of 4."""

    target: int
    source: int
    bytes: int
