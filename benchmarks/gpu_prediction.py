"""Predicts the cuda backend's speed with no GPU: gpu_prediction.py [SHAPE]

It adds up a step's own phases and commands. A product takes the longer of reading its weights and
of issuing its compiled loops. All other times are those that an H100 showed for a plainer kernel of
the same design, and are taken to hold for a 3090 too. So these are no measurements.
"""

import sys
from functools import cache
from typing import NamedTuple

import sass
from random_shapes import random_model

from forerun.arithmetic import ceil_div
from forerun.backends.cuda import records
from forerun.backends.cuda.nvrtc import cubin_of
from forerun.backends.cuda.phases import lowered_for, phases_of
from forerun.backends.cuda.platform import STEP_TOKENS
from forerun.backends.cuda.sizes import Pieces
from forerun.backends.cuda.source import KernelSet
from forerun.graph.lowering import LoweredGraph
from forerun.graph.weights import Weight
from forerun.layout import ABSENT, BLOCK_VALUES, CHUNK_POSITIONS, Encoding, Instruction, Opcode
from forerun.quantization.formats import Format, matrix_bytes
from forerun.runner.model import Model

# These were measured on the H100, in seconds.
WAIT, PACKING, ATTENTION = 2.2e-6, 1.35e-6, 3.8e-6
# That kernel's products of many rows reached 315 T operations a second, with 965 instructions for
# 64 multiplications of matrices. So a scheduler issues so many instructions a cycle.
ISSUED = 0.555
# These are guesses. Any other small op is taken to last as long as packing.
HOST, LAUNCH = 50e-6, 3e-6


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
    model: Model
    card: Card

    def _matrix(self, lowered: LoweredGraph, op: Instruction) -> tuple[Format, int, int]:
        weight = lowered.operands[op.weight]
        assert isinstance(weight, Weight)
        channels, columns = weight.shape
        return self.model.layout.formats[weight], channels * (1 + (op.gate != ABSENT)), columns

    def _streamed(self, format: Format, channels: int, columns: int, rows: int) -> float:
        nests, pieces = _nests(format.name, self.card), Pieces.of(format)
        inner, *outer = nests["step"]
        if format.packing[0] == Encoding.PACKED_FLOAT:
            own = pieces.blocks * (rows * inner + outer[0]) + outer[1]
        else:
            own = ceil_div(rows, records.MATRIX_ROWS) * inner + outer[0] + outer[1]
        size = matrix_bytes(format, channels, columns)
        issued = size / pieces.bytes * (own + nests["ring"][0]) / self.card.multiprocessors
        return max(size / self.card.bandwidth, self.card.seconds(issued))

    def decode(self, rows: int, context: int) -> float:
        """Returns the seconds of a step of one sequence."""
        lowered, total = lowered_for(self.model.graph, self.model.layout.formats, rows), HOST
        for phase in phases_of(lowered.instructions, lowered):
            products = [op for op in phase if op.opcode == Opcode.LINEAR]
            total += WAIT + sum(self._streamed(*self._matrix(lowered, op), rows) for op in products)
            if any(lowered.buffers[op.input].encoding == Encoding.ROWS for op in products):
                total += PACKING * (1 + rows) / 2
            for op in phase:
                if op.opcode == Opcode.ATTEND:
                    reading = (
                        context * lowered.caches[op.cache].position_bytes / self.card.bandwidth
                    )
                    total += ATTENTION + reading + (context > CHUNK_POSITIONS) * (WAIT + PACKING)
                elif op.opcode != Opcode.LINEAR:
                    total += PACKING
        return total

    def _tiled(self, format: Format, channels: int, columns: int, rows: int) -> float:
        pieces, card = Pieces.of(format), self.card
        inner, *outer = _nests(format.name, card)[f"multiply_{format.name}"]
        blocks = ceil_div(channels, 32 * records.TILE_STRIPS) * ceil_div(rows, pieces.tile_rows)
        stages = ceil_div(blocks, card.multiprocessors) * columns / (pieces.blocks * BLOCK_VALUES)
        matrices = pieces.blocks * pieces.tile_rows // records.MATRIX_ROWS
        if format.packing[0] == Encoding.PACKED_FLOAT:
            inner, matrices = inner * pieces.blocks * 4, 0
        return card.seconds(
            *(stages * records.WARPS * each for each in (inner + outer[0], matrices))
        )

    def prefill(self, length: int) -> float:
        card, rows = self.card, min(length, STEP_TOKENS)
        lowered, step, pairs = (
            lowered_for(self.model.graph, self.model.layout.formats, rows),
            HOST,
            0,
        )
        for op in lowered.instructions:
            step += LAUNCH
            if op.opcode == Opcode.LINEAR and not lowered.buffers[op.output].selected:
                step += self._tiled(*self._matrix(lowered, op), rows)
            elif op.opcode == Opcode.ATTEND and not lowered.buffers[op.output].selected:
                pairs += lowered.buffers[op.output].width * length * (length + 1) // 2
            elif op.input != ABSENT and not lowered.buffers[op.input].selected:
                step += 2 * rows * lowered.buffers[op.input].stride / card.bandwidth
        # Scores and values each take an FMA for a feature of a pair, and a run has 256 a lane.
        run = _nests(next(iter(self.model.layout.formats.values())).name, card)["attend"][0]
        attention = card.seconds(2 * pairs / (256 * 32) * run / card.multiprocessors)
        return step * length / rows + attention


def main(shape: str = "qwen3-8b") -> None:
    for name, card in CARDS.items():
        for mixture in ("q4_k_m", "q4_0", "bfloat16"):
            model = random_model(shape, mixture)
            predicted, least = Prediction(model, card), model.bytes_read(1) / card.bandwidth
            one, four, later = (predicted.decode(*e) for e in ((1, 256), (4, 256), (1, 4096)))
            rates = ", ".join(f"{n / predicted.prefill(n):.0f} at {n}" for n in (512, 4096))
            print(
                f"predicted for the {name}, {mixture}: a step {1e3 * one:.2f} ms, "
                f"{least / one:.0%} of the bandwidth; 4 rows {four / one:.2f} times that; "
                f"{1e3 * later:.2f} ms after 4096 tokens; prefill tokens a second {rates}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
