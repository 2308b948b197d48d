"""Finds where a weight lies among the tensors of a Hugging Face checkpoint.

A graph names the gate, up and down matrices of all of a layer's experts. A checkpoint has a tensor
for each expert, or one for all of them, in which gate and up are fused.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from forerun.arithmetic import ceil_div
from forerun.checkpoints.saved_tensors import SavedTensor
from forerun.graph.weights import Weight
from forerun.models.family import Naming

PROJECTION = re.compile(r"(.*\.(?:experts|shared_expert|mlp))\.(gate|up|down)_proj\.(weight|bias)")
BLOCKS, SCALES = "_blocks", "_scales"  # These end the names of an MXFP4 matrix's two tensors.


class Place(NamedTuple):
    """A Place is the rows of one tensor that hold a matrix or a vector."""

    name: str
    shape: tuple[int, ...]  # that the whole tensor must have
    first_row: int = 0
    step: int = 1
    expert: tuple[int, ...] = ()  # its index, if the tensor has all experts
    is_transposed: bool = False

    def rows(self, tensor: Any, begin: int, end: int) -> Any:
        """Returns a view of some of those rows, in anything that can be sliced as arrays are."""
        first = self.first_row + begin * self.step
        span = slice(first, first + (end - begin - 1) * self.step + 1)
        if self.is_transposed:
            return tensor[*self.expert, :, span].T[:: self.step]
        return tensor[*self.expert, span][:: self.step]


def place_of(weight: Weight, names: Collection[str], naming: Naming) -> Place:
    """Returns the place of a weight, or of one expert's part of it, given the tensors' names."""
    found = PROJECTION.fullmatch(weight.name)
    if not found or weight.name in names:
        expert = () if weight.expert is None else (weight.expert,)
        return Place(weight.name, weight.stored_shape, weight.first_row, expert=expert)
    module, part, kind = found.groups()
    if f"{module}.shared_expert.down_proj.weight" in names and f"{module}.gate.weight" not in names:
        module += ".shared_expert"  # In a dense Granite 4, that is the whole MLP.
    rows, *columns = weight.shape
    fused_name, fused_rows = (f"{module}.gate_up_proj", 2 * rows)
    if part == "down":
        fused_name, fused_rows = f"{module}.down_proj", rows
    if weight.expert is None:
        if f"{fused_name}.{kind}" not in names:
            return Place(weight.name, weight.shape)
        return Place(f"{fused_name}.{kind}", (fused_rows, *columns), rows if part == "up" else 0)

    name = fused_name if columns else f"{fused_name}_bias"
    shape, expert = (weight.experts, fused_rows, *columns), (weight.expert,)
    if naming.interleaves_experts:
        place = Place(name, shape, int(part == "up"), fused_rows // rows, expert)
        if name + BLOCKS in names:
            blocks = *shape[:2], ceil_div(shape[2], 32), 16
            return place._replace(name=name + BLOCKS, shape=blocks)
        return place._replace(shape=(shape[0], *shape[:0:-1]), is_transposed=bool(columns))
    if name in names:
        return Place(name, shape, rows if part == "up" else 0, expert=expert)
    if f"{module}.{part}_proj" in names:
        return Place(f"{module}.{part}_proj", weight.stored_shape, expert=expert)
    return Place(f"{module}.{weight.expert}.{part}_proj.{kind}", weight.shape)


def as_saved(place: Place, tensors: Mapping[str, SavedTensor]) -> Place:
    """Returns the place transposed if its fused experts are stored by input, as Qwen3-VL's are in
    the published files. One of the two tensors may be square, so it takes both to tell.
    """
    module, _, part = place.name.rpartition(".")
    if part not in ("gate_up_proj", "down_proj") or place.is_transposed:
        return place
    first, second = (tensors.get(f"{module}.{each}_proj") for each in ("gate_up", "down"))
    if first and second and first.shape[2:] == tuple(2 * size for size in second.shape[1:2]):
        return place._replace(shape=(place.shape[0], *place.shape[:0:-1]), is_transposed=True)
    return place
