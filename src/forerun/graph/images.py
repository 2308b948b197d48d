"""Defines the pass that lets a decoder take an image's rows in place of some tokens' embeddings."""

from dataclasses import replace
from typing import NamedTuple

from forerun.graph.graph import POSITIONS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend
from forerun.graph.ops.elementwise import Add, ScaleRows
from forerun.graph.ops.rope import RopeCosSin
from forerun.graph.ops.rows import Input

IMAGE_ROWS = "image_rows"  # These inputs have zeros for text. Each ends in its layer's number.
IS_TEXT = "is_text"  # This one has a column of ones, with zeros for an image's rows.
NUM_AXES = 3  # time, height and width


class ImageRules(NamedTuple):
    """Says how a decoder treats an image's rows, beyond taking them in."""

    sections: tuple[int, ...] = ()  # M-RoPE: the rotary pairs of each axis, which take turns
    is_bidirectional: bool = False  # In layers with a window, an image's rows all see each other.
    num_deep_features: int = 0  # So many of the first layers each have one added to their result.

    @property
    def row_inputs(self) -> list[str]:
        """Returns the inputs that an image's rows are cut into, by the layer that each enters."""
        return [f"{IMAGE_ROWS}.{layer}" for layer in range(1 + self.num_deep_features)]


def of_text(name: str) -> int:
    """Returns the value that one of these inputs has in a row of text."""
    return {IMAGE_ROWS: 0, IS_TEXT: 1}[name.partition(".")[0]]


def with_images(graph: Graph, rules: ImageRules) -> Graph:
    """Returns the graph that reads the inputs above. Text keeps the values that it has without."""
    positions = Input(POSITIONS, NUM_AXES)
    entering = dict(zip(graph.layer_inputs, rules.row_inputs, strict=False))

    def axis_of(pair: int) -> int:
        turn, axis = divmod(pair, NUM_AXES)
        return axis if turn < rules.sections[axis] else 0

    def rule(original: Op, op: Op) -> Op:
        if original is graph.layer_inputs[0]:
            op = ScaleRows(op, Input(IS_TEXT, 1))
        if original in entering:
            return Add(op, Input(entering[original], op.width))
        if isinstance(op, RopeCosSin) and rules.sections:
            axes = tuple(map(axis_of, range(len(op.frequencies))))
            return replace(op, positions=positions, axes=axes)
        if isinstance(op, Attend) and op.cache.window and rules.is_bidirectional:
            return replace(op, is_causal=False)
        return op

    return graph.rewritten(rule)
