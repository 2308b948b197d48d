"""Fuses a graph for the GPU, and orders its instructions in phases.

All blocks wait for each other between two phases, which takes some microseconds. So a step has as
few as its instructions allow.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forerun.backends.cuda.records import FEW_ROWS
from forerun.backends.cuda.sizes import local_stride
from forerun.backends.cuda.source import SPREAD
from forerun.graph.fusion import fully_fused
from forerun.graph.graph import Graph
from forerun.graph.lora import with_adapters
from forerun.graph.lowering import LoweredGraph, lower
from forerun.graph.op import Op
from forerun.graph.ops.linear import FusedLinear, PackActivations
from forerun.graph.plan import sources_of
from forerun.graph.weights import Weight
from forerun.layout import ABSENT, ACCESS_OF, Instruction
from forerun.quantization.formats import Format

Phase = list[Instruction]


def lowered_for(
    graph: Graph, formats: Mapping[Weight, Format], rows: int, is_adapted: bool = False
) -> LoweredGraph:
    """Lowers a graph for steps of up to `rows` rows. If those are few, each block packs a product's
    input for itself where it has room, which saves a phase.
    """

    def packing_itself(_: Op, op: Op) -> Op:
        if not (isinstance(op, FusedLinear) and isinstance(pack := op.x, PackActivations)):
            return op
        if not local_stride(formats[op.weight], pack.width, rows):
            return op
        return replace(op, x=pack.x, norm_weight=pack.norm_weight, epsilon=pack.epsilon)

    graph = fully_fused(graph, formats)
    if rows > FEW_ROWS or is_adapted:  # An adapter reads the packed rows too.
        return lower(with_adapters(graph) if is_adapted else graph, reuses_late=rows <= FEW_ROWS)
    return lower(graph.rewritten(packing_itself), reuses_late=True)


def phases_of(instructions: Sequence[Instruction], lowered: LoweredGraph) -> list[Phase]:
    """Puts each instruction in the first phase that it can run in.

    A row always falls to one block, so ops that take each row by itself may follow each other
    within a phase. They come first in it.
    """
    phases: defaultdict[int, Phase] = defaultdict(list)
    # For each place in memory: the phase of each use, and whether that kept to its own rows.
    writer: dict[object, tuple[int, bool]] = {}
    readers: defaultdict[object, list[tuple[int, bool]]] = defaultdict(list)
    for op in instructions:
        access = ACCESS_OF[op.opcode]
        is_own = op.opcode not in SPREAD and not (access.reads_all_rows or access.reads_cache)
        reads: list[object] = [lowered.buffers[each].offset for each in sources_of(op)]
        writes: list[object] = [] if op.output == ABSENT else [lowered.buffers[op.output].offset]
        reads += [("cache", op.cache)] * access.reads_cache
        writes += [("cache", op.cache)] * access.writes_cache + ["partials"] * access.reads_cache
        earlier = [writer[place] for place in reads + writes if place in writer]
        earlier += [use for place in writes for use in readers.pop(place, ())]
        index = max((phase + (not (is_own and was_own)) for phase, was_own in earlier), default=0)
        phases[index].append(op)
        writer |= dict.fromkeys(writes, (index, op.opcode not in SPREAD))
        for place in reads:
            readers[place].append((index, is_own))
    return [sorted(phases[index], key=lambda op: op.opcode in SPREAD) for index in sorted(phases)]
