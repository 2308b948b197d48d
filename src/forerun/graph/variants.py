"""Defines the variants of a decoder's graph. A step that needs none of them pays for none."""

from typing import NamedTuple

from forerun.graph.graph import Graph
from forerun.graph.images import ImageRules, with_images


class Variant(NamedTuple):
    """A Variant says what a step needs beside the plain graph."""

    is_adapted: bool = False  # Each backend adds the adapters' products in its own way.
    layers: tuple[int, ...] = ()  # whose inputs are outputs too
    image_rules: ImageRules | None = None

    def of(self, graph: Graph) -> Graph:
        graph = with_images(graph, self.image_rules) if self.image_rules else graph
        return graph.with_layer_outputs(self.layers)


PLAIN = Variant()
