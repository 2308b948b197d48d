"""Predicts the cuda backend's speed with no GPU: gpu_prediction.py [SHAPE [FORMAT ...]]

It adds up a step's own phases and commands. A product takes the longer of reading its weights and
of issuing its compiled loops. All other times are those that an H100 showed for a plainer kernel of
the same design, and are taken to hold for a 3090 too. So these are no measurements.
"""

import sys
from collections.abc import Mapping
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import sass
from random_shapes import MTP, random_deployment

from forerun.arithmetic import ceil_div
from forerun.backends.cuda import records
from forerun.backends.cuda.nvrtc import cubin_of
from forerun.backends.cuda.phases import lowered_for, phases_of
from forerun.backends.cuda.platform import STEP_TOKENS
from forerun.backends.cuda.sizes import Pieces
from forerun.backends.cuda.source import PRODUCTS, KernelSet
from forerun.engine.deployment import Deployment
from forerun.evaluation.limits import Demand
from forerun.graph.graph import Graph
from forerun.graph.lowering import LoweredGraph
from forerun.graph.weights import Weight
from forerun.layout import (
    ABSENT,
    BLOCK_VALUES,
    CHUNK_POSITIONS,
    PANEL_CHANNELS,
    Encoding,
    Instruction,
    Opcode,
)
from forerun.quantization.formats import Format, matrix_bytes, panel_bytes

# These were measured on the H100, in seconds.
WAIT, PACKING, ATTENTION = 2.2e-6, 1.35e-6, 3.8e-6
# That kernel's products of many rows reached 315 T operations a second, with 965 instructions for
# 64 multiplications of matrices. So a scheduler issues so many instructions a cycle.
ISSUED = 0.555
# These loops have so many instructions: attention's for 64 FMAs, and the recurrence's for a token.
FEW_QUERIES_RUN, SCAN_TOKEN = 134, 435
HOST, HOST_OF_ROUND = 100e-6, 450e-6  # as host_share.py measures them, with some for the driver
# These are guesses. Any other small op is taken to last as long as packing, and a pick some times.
LAUNCH, PICKING = 3e-6, 8


class Card(NamedTuple):
    architecture: int
    multiprocessors: int
    hertz: float
    bandwidth: float
    matrix_cycles: int  # that a scheduler's matrix unit takes for 16 x 8 x 32 bytes

    def seconds(self, instructions: float, matrices: float = 0) -> float:
        """Returns how long one multiprocessor takes over the instructions of its warps."""
        return max(instructions / ISSUED, matrices * self.matrix_cycles) / 4 / self.hertz


# The H100's bandwidth was measured. The 3090's is 92% of its data sheet's, as the H100's is.
CARDS = {"H100": Card(90, 132, 1.98e9, 3.09e12, 4), "3090": Card(86, 82, 1.7e9, 0.86e12, 16)}


@cache
def _nests(name: str, card: Card) -> dict[str, list[int]]:
    """Returns each kernel's busiest loop for a format, and those around it, as their instructions.
    Under "ring" it has the loop that asks for a piece.
    """
    ops, none = frozenset([Opcode.LINEAR]), frozenset[str]()
    wanted = KernelSet(frozenset([name]), ops, frozenset([False]), none, 16)
    loops = sass.loops_in(cubin_of(wanted, card.architecture))
    ring = [each for each in loops if each.kernel == "step" and each.own["LDGSTS"]][-1]
    nests = {"ring": [ring.own.total()]}
    for kernel in ("step", f"multiply_{name}", "attend"):
        own = [each for each in loops if each.kernel == kernel and each.multiplies]
        if kernel == "step":  # The product's loops come just before the ring's.
            own = [each for each in own if 0 <= ring.first - each.end < 400] or own
        inner = max(own, key=lambda each: (each.own["IMMA"], each.own["FFMA"] / each.own.total()))
        around = [
            e for e in loops if e.kernel == kernel and e.first <= inner.first < inner.end <= e.end
        ]
        nests[kernel] = [each.own.total() for each in reversed(around)]
    return nests


class Prediction(NamedTuple):
    graph: Graph
    formats: Mapping[Weight, Format]
    card: Card

    def _matrix(self, lowered: LoweredGraph, op: Instruction) -> tuple[Format, int, int]:
        weight = lowered.operands[op.weight]
        assert isinstance(weight, Weight)
        channels, columns = weight.shape
        return self.formats[weight], channels * (1 + (op.gate != ABSENT)), columns

    def _issued(self, format: Format, rows: int) -> float:
        """Returns the instructions that a byte of weights takes in a step of few rows."""
        nests, pieces = _nests(format.name, self.card), Pieces.of(format)
        inner, *outer = nests["step"]
        if format.packing[0] == Encoding.PACKED_FLOAT:
            own = pieces.blocks * (rows * inner + outer[0]) + outer[1]
        else:
            own = ceil_div(rows, records.MATRIX_ROWS) * inner + outer[0] + outer[1]
        return (own + nests["ring"][0]) / pieces.bytes

    def _streamed(self, lowered: LoweredGraph, products: list[Instruction], rows: int) -> float:
        """Returns the longer of reading a phase's weights, and of its busiest block's loops."""
        sizes, issued, blocks = list[int](), list[float](), self.card.multiprocessors
        for op in products:
            format, channels, columns = self._matrix(lowered, op)
            strips, is_routed = 1 + (op.gate != ABSENT), op.routes != ABSENT
            panels = ceil_div(channels // strips, PANEL_CHANNELS)
            panels *= rows * lowered.buffers[op.routes].width // 2 if is_routed else 1
            sizes += [size := strips * panel_bytes(format, columns)] * panels
            issued += [size * self._issued(format, 1 if is_routed else rows)] * panels
        owners = (np.cumsum(sizes) * blocks - 1) // sum(sizes)
        busiest = np.bincount(owners, issued).max()
        return max(sum(sizes) / self.card.bandwidth, self.card.seconds(busiest))

    def _attention(self, lowered: LoweredGraph, op: Instruction, rows: int, context: int) -> float:
        reading = context * lowered.caches[op.cache].position_bytes / self.card.bandwidth
        runs = 2 * rows * lowered.buffers[op.output].width * context / (64 * 32)
        issuing = self.card.seconds(runs * FEW_QUERIES_RUN / self.card.multiprocessors)
        return ATTENTION + max(reading, issuing) + (context > CHUNK_POSITIONS) * (WAIT + PACKING)

    def _scan(self, rows: int) -> float:
        """Returns the seconds of a head, whose block takes the tokens in turn."""
        return rows * self.card.seconds(records.WARPS * SCAN_TOKEN) + ceil_div(rows, 8) * PACKING

    def decode(self, rows: int, context: int) -> float:
        """Returns the seconds of a step of one sequence, without the host's share."""
        lowered, total = lowered_for(self.graph, self.formats, rows), 0.0
        for phase in phases_of(lowered.instructions, lowered):
            total += WAIT
            if products := [op for op in phase if op.opcode in PRODUCTS]:
                total += self._streamed(lowered, products, rows)
            if any(lowered.buffers[op.input].encoding == Encoding.ROWS for op in products):
                total += PACKING * (1 + rows) / 2
            # The blocks cannot fetch experts ahead, and a phase's convolutions run side by side.
            total += PACKING * len({op.opcode for op in phase} & {Opcode.EXPERTS, Opcode.CONVOLVE})
            for op in phase:
                if op.opcode == Opcode.ATTEND:
                    total += self._attention(lowered, op, rows, context)
                elif op.opcode == Opcode.SCAN:
                    total += ATTENTION + self._scan(rows)
                elif op.opcode not in (*PRODUCTS, Opcode.CONVOLVE):
                    total += PACKING * (PICKING if op.opcode == Opcode.ARGMAX else 1)
        return total

    def _tiled(self, lowered: LoweredGraph, op: Instruction, rows: int) -> float:
        (format, channels, columns), card = self._matrix(lowered, op), self.card
        pieces, weight = Pieces.of(format), lowered.operands[op.weight]
        assert isinstance(weight, Weight)
        inner, *outer = _nests(format.name, card)[f"multiply_{format.name}"]
        tiles, share = ceil_div(rows, pieces.tile_rows), 1.0
        if (
            weight.experts
        ):  # Each has one smaller tile, of which the first half mostly has all rows.
            tiles, share = weight.experts, records.EXPERT_ROWS / pieces.tile_rows
        blocks = ceil_div(channels, 32 * records.TILE_STRIPS) * tiles
        stages = ceil_div(blocks, card.multiprocessors) * columns / (pieces.blocks * BLOCK_VALUES)
        matrices = pieces.blocks * pieces.tile_rows // records.MATRIX_ROWS
        if format.packing[0] == Encoding.PACKED_FLOAT:
            inner, matrices = inner * pieces.blocks * 4, 0
        work = share * inner + outer[0], share * matrices
        reading = matrix_bytes(format, channels, columns) * (weight.experts or 1) / card.bandwidth
        return max(reading, card.seconds(*(stages * records.WARPS * each for each in work)))

    def prefill(self, length: int) -> float:
        card, rows = self.card, min(length, STEP_TOKENS)
        lowered, step, pairs = lowered_for(self.graph, self.formats, rows), HOST, 0
        for op in lowered.instructions:
            step += LAUNCH
            if op.input == ABSENT or lowered.buffers[op.input].selected:
                continue
            if op.opcode in PRODUCTS:
                step += self._tiled(lowered, op, rows)
            elif op.opcode == Opcode.ATTEND:
                pairs += lowered.buffers[op.output].width * length * (length + 1) // 2
            elif op.opcode == Opcode.SCAN:  # with its convolutions, which read four rows at a time
                step += self._scan(rows) + rows / 4 * WAIT / 4
            else:
                step += 2 * rows * lowered.buffers[op.input].stride / card.bandwidth
        # Scores and values each take an FMA for a feature of a pair, and a run has 256 a lane.
        run = _nests(next(iter(self.formats.values())).name, card)["attend"][0]
        attention = card.seconds(2 * pairs / (256 * 32) * run / card.multiprocessors)
        return step * length / rows + attention


def drafting_seconds(deployment: Deployment, card: Card) -> float:
    """Returns the seconds of three MTP drafts, the first of which reads two accepted tokens."""
    drafter, target = deployment.proposers and deployment.proposers.drafter, deployment.model
    assert drafter
    graphs, formats = drafter.runnable(target)
    predicted = Prediction(graphs[drafter.graphs.drafting], formats, card)
    return sum(predicted.decode(rows, 256) for rows in (3, 1, 1)) + 6 * WAIT


def main(shape: str = "qwen3-8b", *mixtures: str) -> None:
    for (name, card), mixture in product(CARDS.items(), mixtures or ["q4_k_m"]):
        config = MTP if shape.startswith("qwen3.5") else None
        deployment = random_deployment(shape, mixture, speculative_config=config)
        model = deployment.model
        predicted = Prediction(model.graph, model.layout.formats, card)
        print(f"predicted for the {name}, {mixture}:")
        for context in (256, 4096, 32000):
            seconds = HOST + predicted.decode(1, context)
            share = Demand.of(model, 1, 1, context).bytes / card.bandwidth / seconds
            print(f"  a step after {context}: {1e3 * seconds:.2f} ms, {share:.0%} of the bandwidth")
        one, four = (HOST + predicted.decode(rows, 256) for rows in (1, 4))
        print(f"  4 rows: {four / one:.2f} steps")
        if config:
            whole = four + drafting_seconds(deployment, card) + HOST_OF_ROUND - HOST
            print(f"  three MTP drafts and their verification: {whole / one:.2f} steps")
        for length in (512, 4096):
            print(
                f"  a prompt of {length}: {length / predicted.prefill(length):.0f} tokens a second"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
