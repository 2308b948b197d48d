"""Places a step's buffers in the GPU's scratch memory."""

from collections.abc import Mapping
from typing import NamedTuple

from forerun.backends.cuda.phases import lowered_for
from forerun.graph.graph import Graph
from forerun.graph.lowering import LoweredGraph
from forerun.graph.op import Op
from forerun.graph.plan import sources_of
from forerun.graph.weights import Weight
from forerun.layout import Buffer, Opcode
from forerun.quantization.formats import Format

HEAD_ROWS = 64  # A row of logits may take a megabyte, so the head runs on so many at a time.


class Scratch(NamedTuple):
    """Holds the instructions and buffers for steps of up to `rows` rows."""

    lowered: LoweredGraph
    rows: int
    head: int  # The instructions from this one on run in passes of HEAD_ROWS selected rows.
    buffers: list[Buffer]
    short: frozenset[int]  # the buffers that hold only one pass
    size: int

    @classmethod
    def of(
        cls, graph: Graph, formats: Mapping[Weight, Format], rows: int, is_adapted: bool = False
    ) -> "Scratch":
        lowered = lowered_for(graph, formats, rows, is_adapted)
        instructions, buffers = lowered.instructions, lowered.buffers
        head = _head_of(lowered, graph) if rows > HEAD_ROWS else len(instructions)
        in_body = [*lowered.inputs.values()]
        in_body += [buffer for position, buffer in lowered.places.values() if position < head]
        whole = {buffers[index].offset for index in in_body if index >= 0}
        offsets, size = {}, 0
        for offset, stride in {buffer.offset: buffer.stride for buffer in buffers}.items():
            offsets[offset], size = size, size + stride * (rows if offset in whole else HEAD_ROWS)
        short = frozenset(i for i, buffer in enumerate(buffers) if buffer.offset not in whole)
        placed = [buffer._replace(offset=offsets[buffer.offset]) for buffer in buffers]
        return cls(lowered, rows, head, placed, short, size)

    def is_of_head(self, index: int) -> bool:
        return any(op.output == index for op in self.lowered.instructions[self.head :])

    def buffer_of(self, op: Op) -> Buffer:
        return self.buffers[self.lowered.places[op][1]]

    def buffer(self, index: int, first_row: int = 0) -> Buffer:
        """Returns a buffer as the pass that begins at a selected row sees it."""
        buffer = self.buffers[index]
        skipped = 0 if index in self.short else first_row * buffer.stride
        return buffer._replace(offset=buffer.offset + skipped)


def _head_of(lowered: LoweredGraph, graph: Graph) -> int:
    """Returns the index of the head's product, if it and all that follows have selected rows."""
    for index, op in reversed(list(enumerate(lowered.instructions))):
        if not all(lowered.buffers[each].selected for each in sources_of(op)):
            break
        if op.opcode == Opcode.LINEAR and lowered.operands[op.weight] == graph.head:
            return index
    return len(lowered.instructions)
