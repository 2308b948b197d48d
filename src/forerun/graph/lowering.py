"""From a staged graph to instructions over buffers in scratch memory."""

from collections import defaultdict
from typing import NamedTuple

from forerun.graph import ops
from forerun.graph.fusion import Product, RotaryAttention, Stage
from forerun.graph.ops import Graph, Op, Weight
from forerun.layout import (
    ABSENT,
    BLOCK_VALUES,
    STAGED_INT8_BYTES,
    Buffer,
    Encoding,
    Instruction,
    Opcode,
)

CACHE_LINE = 64

# A tensor of the checkpoint, or a vector of constants that the graph carries.
Operand = Weight | tuple[float, ...]


class Listing(NamedTuple):
    """A model's instructions in order, for any number of rows."""

    buffers: list[Buffer]  # offsets are in bytes a row: a plan multiplies them by its rows
    instructions: list[Instruction]
    operands: list[Operand]
    row_bytes: int
    logits: int  # its buffer
    states: list[int]
    inputs: list[int]


def lower(graph: Graph) -> Listing:
    buffers, row_bytes = _place_buffers(graph)
    buffer_of: dict[Op | None, int] = {op: index for index, op in enumerate(graph.ops)}
    buffer_of[None] = ABSENT
    operands: dict[Operand, int] = {}

    def operand(value: Operand | None) -> int:
        return ABSENT if value is None else operands.setdefault(value, len(operands))

    def instructions_of(op: Op) -> list[Instruction]:
        sources = [buffer_of[source] for source in op.inputs().values()]

        def one(opcode: Opcode, **fields: float) -> list[Instruction]:
            return [Instruction(opcode, buffer_of[op], *sources, **fields)]  # type: ignore[arg-type]

        match op:
            case ops.Embed():
                return one(Opcode.EMBED, weight=operand(op.table))
            case ops.Angles():
                both = op.frequencies + (op.long_frequencies or op.frequencies)
                return one(Opcode.ANGLES, weight=operand(both), scalar=op.amplitude)
            case ops.RmsNorm():
                gains, bias = operand(op.gains), operand(op.bias)
                return one(Opcode.NORM, weight=gains, bias=bias, scalar=op.epsilon)
            case ops.Normalize():
                return one(Opcode.NORM, weight=operand((op.gain,) * op.width), scalar=op.epsilon)
            case ops.Input():
                return []
            case Stage():
                return one(Opcode.STAGE, weight=operand(op.gains), scalar=op.epsilon)
            case Product():
                return one(
                    Opcode.LINEAR,
                    weight=operand(op.weight),
                    gate=operand(op.gate),
                    bias=operand(op.bias),
                    activation=ABSENT if op.activation is None else op.activation,
                    scalar=op.factor,
                    gains=operand(op.gains),
                    epsilon=op.epsilon,
                )
            case ops.Rope():
                return [Instruction(Opcode.ROPE, buffer_of[op], sources[0], angles=sources[1])]
            case ops.Attention():
                queries, keys, values = sources[:3]
                angles = buffer_of[op.angles if isinstance(op, RotaryAttention) else None]
                store = Instruction(Opcode.STORE_KV, ABSENT, keys, values, angles, layer=op.layer)
                attend = Instruction(Opcode.ATTEND, buffer_of[op], queries, ABSENT, angles)
                return [store, attend._replace(layer=op.layer, window=op.window, scalar=op.scale)]
            case ops.Activate():
                return one(Opcode.ACTIVATE, activation=op.activation)
            case ops.Add():
                return one(Opcode.ADD)
            case ops.Multiply():
                return one(Opcode.MULTIPLY)
            case ops.Scale():
                return one(Opcode.SCALE, scalar=op.factor)
            case ops.Select():
                return one(Opcode.SELECT)
            case ops.Pad():
                return one(Opcode.PAD, window=op.before)
            case ops.AllReduce():
                return one(Opcode.ALL_REDUCE)
        raise TypeError(f"no instruction runs {type(op).__name__}")

    instructions = [instruction for op in graph.ops for instruction in instructions_of(op)]
    logits = buffer_of[graph.logits]
    if graph.picks_tokens:
        instructions.append(Instruction(Opcode.ARGMAX, input=logits))
    states, inputs = ([buffer_of[op] for op in each] for each in (graph.states, graph.inputs))
    return Listing(buffers, instructions, list(operands), row_bytes, logits, states, inputs)


def _stride(width: int, encoding: Encoding) -> int:
    block_bytes = STAGED_INT8_BYTES if encoding >= Encoding.STAGED_INT8 else 4 * BLOCK_VALUES
    lines = -(-(-(-width // BLOCK_VALUES) * block_bytes) // CACHE_LINE)
    return (lines | 1) * CACHE_LINE  # An odd count spreads a column over the cache's sets.


def _place_buffers(graph: Graph) -> tuple[list[Buffer], int]:
    """A buffer for each op. After its last reader, one of the same stride takes its place."""
    last_reader = {source: op for op in graph.ops for source in op.inputs().values()}
    vacant: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by stride
    placed: dict[Op, Buffer] = {}
    end = 0
    for op in graph.ops:
        form = (op.encoding, op.zero_point) if isinstance(op, Stage) else (Encoding.ROWS, 0)
        stride = _stride(op.width, form[0])
        if not vacant[stride] or op in graph.inputs:  # An input is there from the start.
            vacant[stride].append(end)
            end += stride
        placed[op] = Buffer(vacant[stride].pop(), stride, op.width, *form, int(op.selected))
        for source in dict.fromkeys(op.inputs().values()):
            if last_reader[source] is op and source not in graph.states:
                vacant[placed[source].stride].append(placed[source].offset)
    return list(placed.values()), end
