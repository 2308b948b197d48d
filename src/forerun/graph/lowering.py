"""Turns a fused graph into instructions over buffers in scratch memory."""

from collections import defaultdict
from typing import Any, NamedTuple

from forerun import layout
from forerun.arithmetic import ceil_div
from forerun.graph.caches import KvCache
from forerun.graph.graph import LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.linear import FusedLinear, PackActivations
from forerun.graph.ops.recurrent import Recurrent
from forerun.graph.weights import Operand
from forerun.layout import Buffer, Encoding, Instruction, Opcode

CACHE_LINE = 64


class LoweredGraph(NamedTuple):
    """Holds a model's instructions in order, for any number of rows, and the tables they index."""

    buffers: list[Buffer]  # Offsets are in bytes a row: a plan multiplies them by its rows.
    instructions: list[Instruction]
    operands: list[Operand]
    caches: list[KvCache]
    row_bytes: int
    inputs: dict[str, int]  # the buffers that are filled before a step
    outputs: dict[str, int]
    places: dict[Op, tuple[int, int]]  # of each op: the instructions before it, and its buffer


def lower(graph: Graph, reuses_late: bool = False) -> LoweredGraph:
    """With `reuses_late`, no op waits for another only because it takes over that one's buffer."""
    buffers, row_bytes = _place_buffers(graph, reuses_late)
    buffer_of = {op: index for index, op in enumerate(buffers)}
    cache_of = {cache: index for index, cache in enumerate(graph.caches)}
    operands: dict[Operand, int] = {}

    def resolved(value: Any) -> Any:
        if isinstance(value, Op):
            return buffer_of[value]
        if isinstance(value, KvCache):
            return cache_of[value]
        return operands.setdefault(value, len(operands)) if isinstance(value, tuple) else value

    instructions, places, state_end = list[Instruction](), {}, 0
    for op in graph.ops:
        places[op] = len(instructions), buffer_of.get(op, layout.ABSENT)
        if call := op.lower():
            fields = {
                name: resolved(each) for name, each in call.fields.items() if each is not None
            }
            if isinstance(op, Recurrent):
                fields["state"], state_end = state_end, state_end + op.state_floats
            instructions.append(
                Instruction(call.opcode, buffer_of.get(op, layout.ABSENT), **fields)
            )
    inputs = {name: buffer_of[op] for name, op in graph.inputs.items()}
    outputs = {name: buffer_of[op] for name, op in graph.outputs.items() if op.width}
    if LOGITS in outputs:
        instructions.append(Instruction(Opcode.ARGMAX, input=outputs[LOGITS]))
    tables = list(buffers.values()), instructions, list(operands), graph.caches
    return LoweredGraph(*tables, row_bytes, inputs, outputs, places)


def row_stride(width: int, encoding: Encoding = Encoding.ROWS) -> int:
    block_bytes = (
        layout.PACKED_INT8_BYTES if encoding >= Encoding.PACKED_INT8 else 4 * layout.BLOCK_VALUES
    )
    blocks = ceil_div(width, layout.BLOCK_VALUES)
    blocks += -blocks % layout.UNIT_BLOCKS if encoding == Encoding.PACKED_UNITS else 0
    lines = ceil_div(blocks * block_bytes, CACHE_LINE)
    return (lines | 1) * CACHE_LINE  # An odd count spreads a column over the cache's sets.


def _place_buffers(graph: Graph, reuses_late: bool) -> tuple[dict[Op, Buffer], int]:
    """Gives each result a buffer. After its last reader, one of the same stride takes its place."""
    last_reader = {source: op for op in graph.ops for source in op.inputs().values()}
    vacant: defaultdict[int, list[Op]] = defaultdict(list)  # their last owners, by stride
    placed: dict[Op, Buffer] = {}
    readers: defaultdict[Op, int] = defaultdict(int)  # These two have a bit for each op.
    ancestors: defaultdict[Op, int] = defaultdict(int)
    end = 0
    for index, op in enumerate(graph.ops):
        for source in op.inputs().values() if reuses_late else ():
            readers[source] |= 1 << index
            ancestors[op] |= ancestors[source] | 1 << index
        if op.width:
            stride, form = _form(op)
            free = [each for each in vacant[stride] if not readers[each] & ~ancestors[op]]
            if free and op not in graph.inputs.values():  # An input is there at the start.
                vacant[stride].remove(free[-1])
                offset = placed[free[-1]].offset
            else:
                offset, end = end, end + stride
            placed[op] = Buffer(offset, stride, op.width, *form, int(op.selected))
        for source in dict.fromkeys(op.inputs().values()):
            if source.width and last_reader[source] is op and source not in graph.outputs.values():
                vacant[placed[source].stride].append(source)
    return placed, end


def _form(op: Op) -> tuple[int, tuple[Encoding, int]]:
    """Returns the stride of an op's result, and its packing."""
    packing = op.packing if isinstance(op, PackActivations | FusedLinear) else (Encoding.ROWS, 0)
    width = op.width
    if isinstance(op, FusedLinear) and op.splits > 1:
        width = (width + -width % layout.BLOCK_VALUES) * (1 + op.splits)
    return row_stride(width, packing[0]), packing
