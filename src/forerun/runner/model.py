"""A model as its files describe it, before any weight is read."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.checkpoints.locate import locate
from forerun.checkpoints.packed import PackedLayout, WeightFile
from forerun.checkpoints.tensors import Tensors
from forerun.errors import ModelError
from forerun.files import read_json_object
from forerun.graph.ops import Graph, Weight
from forerun.models import family_of
from forerun.models.settings import Settings
from forerun.quantization.formats import FLOAT_FORMATS, FORMATS, Format


@dataclass(frozen=True)
class Outline:
    """What the config tells, without a download of the weights."""

    config: Settings
    graph: Graph

    @staticmethod
    def open(name: str, revision: str | None) -> "Outline":
        return Outline.read(locate(name, revision, weights=False))

    @staticmethod
    def read(folder: Path) -> "Outline":
        config = read_config(folder)
        return Outline(config, family_of(config).build(config, ()))

    @property
    def vocabulary(self) -> int:
        return self.graph.logits.width

    @property
    def context_length(self) -> int:
        return self.config.size("max_position_embeddings", 2048)

    @property
    def stored_format(self) -> str:
        """The config's claim, which the tensors need not bear out."""
        named = self.config.get("dtype", self.config.get("torch_dtype"))
        return named if named in ("float16", "bfloat16") else "float32"


@dataclass(frozen=True)
class Model(Outline):
    name: str
    folder: Path
    generation_config: dict[str, Any]
    tensors: Tensors
    layout: PackedLayout

    @classmethod
    def load(cls, name: str, revision: str | None, dtype: str, quantization: str | None) -> "Model":
        folder = locate(name, revision, weights=True, vet=Outline.read)
        config = read_config(folder)
        family = family_of(config)
        tensors = Tensors(folder)
        graph = family.build(config, set(tensors.names))
        stored = {weight: tensors.stored_format(weight) for weight in graph.weights}
        _warn_of_unused(set(tensors.names) - {weight.name for weight in graph.weights}, folder)
        formats = choose_formats(graph, stored, dtype, quantization)
        generation = read_json_object(folder / "generation_config.json", optional=True)
        layout = PackedLayout.of(graph.weights, formats)
        return cls(config, graph, name, folder, generation, tensors, layout)

    @property
    def format_name(self) -> str:
        """That of most matrices."""
        return Counter(format.name for format in self.layout.formats.values()).most_common(1)[0][0]

    @property
    def is_quantized(self) -> bool:
        return any(format.name not in FLOAT_FORMATS for format in self.layout.formats.values())

    def weight_file(self) -> WeightFile:
        label = f"{Path(self.name).resolve().name}-{self.format_name}"
        return WeightFile(label, self.tensors, self.layout)


def _warn_of_unused(names: set[str], folder: Path) -> None:
    if unused := [name for name in names if "model.layers." in name and "inv_freq" not in name]:
        logging.getLogger("forerun").warning(
            "%s: the config has no use for %d tensors, such as %s, so answers may be wrong",
            *(folder, len(unused), min(unused)),
        )


def read_config(folder: Path) -> Settings:
    path = folder / "config.json"
    if not path.is_file():
        raise ModelError(f"{folder} has no config.json")
    return Settings(read_json_object(path), str(path))


def choose_formats(
    graph: Graph, stored: dict[Weight, str], dtype: str, quantization: str | None
) -> dict[Weight, Format]:
    """A format for each matrix. Vectors stay float32."""
    formats = {}
    for weight in graph.weights:
        if len(weight.shape) == 2:
            name = quantization or (stored[weight] if dtype == "auto" else dtype)
            # The head's errors go straight into the logits, so it keeps 8 bits.
            is_head = weight == graph.weights[-1]
            formats[weight] = FORMATS["q8_0" if quantization and is_head else name]
    return formats
