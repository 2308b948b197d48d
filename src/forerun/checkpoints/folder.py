"""Reads a folder in Hugging Face's layout: a config, and weight files, sharded or not."""

import copy
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from decimal import Context, Decimal
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.capabilities import Dense
from forerun.checkpoints.adapter import refuse_lone_adapter
from forerun.checkpoints.file_array import FileArray
from forerun.checkpoints.model_file import ModelFile
from forerun.checkpoints.places import BLOCKS, SCALES, Place, as_saved, place_of
from forerun.checkpoints.quantization_config import claimed_format, with_side_files
from forerun.checkpoints.quantized import (
    PACKED_ENDINGS,
    Module,
    Quantized,
    paired_fp4,
    quantized,
)
from forerun.checkpoints.saved_tensors import SavedTensor
from forerun.checkpoints.source import RowReader, expert_count_fault, has_shape
from forerun.checkpoints.tensor_names import saved_names
from forerun.checkpoints.unread import IGNORED_KEY, is_ignored, telling
from forerun.checkpoints.weight_files import INDEX_FILES, tensors_in, weight_files
from forerun.errors import ModelError
from forerun.files import read_json_object
from forerun.graph.weights import Weight
from forerun.model_config import ModelConfig
from forerun.models.family import Naming
from forerun.quantization.blocks import Rows

CONFIG_FILE = "config.json"
STORED_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float32"}
MOST_COMPARED = 4000  # names, in the search for one that is like a missing one


def _exp(value: float) -> float:
    """Returns the same on every machine, which the C library's exp() does not."""
    return float(Context(prec=24, traps=[]).exp(Decimal(value)))


def _rows_at(place: Place, saved: SavedTensor) -> Callable[[int, int], NDArray[Any]]:
    """Returns a reader of a place's rows. A matrix is read whole only if they are scattered."""
    tensor = saved.values
    if len(tensor.shape) != len(place.shape):
        return partial(place.rows, tensor.read().reshape(place.shape))
    if place.is_transposed or tensor.strides:
        return partial(place._replace(expert=()).rows, tensor.at(*place.expert).read())
    return partial(place.rows, tensor)


class ConfigOnly:
    """Reads only the config of a folder, whose weights need not be there."""

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG_FILE).is_file():
            refuse_lone_adapter(folder)
            raise ModelError(f"{folder} has no {CONFIG_FILE}")
        self.path = folder
        values = with_side_files(read_json_object(folder / CONFIG_FILE), folder)
        self.config = ModelConfig(values, str(folder / CONFIG_FILE))
        self.generation_config = read_json_object(folder / "generation_config.json", optional=True)
        self.files: list[ModelFile] = []
        self._entries: dict[str, SavedTensor] = {}
        self._naming, self._has_whole_norms = Naming(), False

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def stored_format(self, weight: Weight) -> str:
        """Returns the format that the config claims, which the tensors need not bear out."""
        views = self.config, self.config.section("text_config")
        stated = (view.get(key) for view in views for key in ("dtype", "torch_dtype"))
        named = next(filter(None, stated), None)
        floats = named if named in ("float16", "bfloat16") else "float32"
        return claimed_format(self.config, weight) or floats

    def check_unused(self, used: Collection[Weight]) -> None:
        parts = (part for weight in used for part in weight.parts()) if self._entries else ()
        unread = telling(self.names, {self._place(part).name for part in parts}, self.config)
        if found := [self._entries[name].name for name in unread if self._matters(name)]:
            others = f" and {len(set(found)) - 1} more" if len(set(found)) > 1 else ""
            raise self.config.error(
                f"the model that it describes has no use for the tensor {found[0]:.200}{others}, "
                f"so its answers could be wrong. To run without some tensors, list their names "
                f"or patterns as {IGNORED_KEY} in hf_overrides."
            )

    def _matters(self, name: str) -> bool:
        entry = self._entries[name]
        if is_ignored(entry.name, self.config):
            return False
        # GPTQ and others write zeros for a bias that is not there.
        return not name.endswith(".bias") or bool(entry.values.read().any())

    @contextmanager
    def reading(self, weight: Weight) -> Iterator[RowReader]:
        place = self._place(weight)
        with self._entry(place.name).file.opened():
            yield self._reader(weight, place)

    def _reader(self, weight: Weight, place: Place) -> RowReader:
        if matrix := self._quantized(weight, place):
            first = place.first_row
            return lambda begin, end: matrix.read(slice(first + begin, first + end))
        stored = _rows_at(place, self._entry(place.name))
        if place.name.endswith(BLOCKS):
            name = place.name.removesuffix(BLOCKS) + SCALES
            own = place._replace(name=name, shape=place.shape[:-1])
            scales = _rows_at(own, self._entry(own.name))
            return lambda *span: paired_fp4("mxfp4", stored(*span), scales(*span))

        def read(begin: int, end: int) -> Rows:
            rows: NDArray[np.float32] = stored(begin, end).astype(np.float32, copy=False)
            if weight.is_rate:
                return np.array([-_exp(each) for each in rows.tolist()], np.float32)
            is_lowered = weight.zero_centered and not self._has_whole_norms
            return np.add(rows, np.float32(1)) if is_lowered else rows

        return read

    def _quantized(self, weight: Weight, place: Place) -> Quantized | None:
        """Returns the quantized matrix at a place, unless that has floats or gpt-oss's blocks."""
        entry = self._entry(place.name)
        if entry.dtype in STORED_FORMATS or len(weight.shape) < 2 or place.name.endswith(BLOCKS):
            return None

        def find(ending: str) -> FileArray | None:
            name = place.name + ending.removeprefix("weight")
            if not ending.startswith("weight"):
                name = place.name.removesuffix("weight") + ending
            if name not in self._entries:
                return None
            tensor = self._entries[name].values
            is_stacked = place.expert and tensor.shape[:1] == (weight.experts,)
            tensor = tensor.at(*place.expert) if is_stacked else tensor
            return tensor.transposed() if place.is_transposed and len(tensor.shape) == 2 else tensor

        label = f"{entry.file}: {place.name.removesuffix('.weight')}"
        if self._naming.interleaves_experts and place.expert:
            raise ModelError(f"{label} is {entry.dtype}, but gpt-oss's experts must be MXFP4")
        settings = self.config.section("quantization_config")
        rows, columns = place.shape[-2:]
        shape = (columns, rows) if place.is_transposed else (rows, columns)
        matrix = quantized(Module(label, shape, find, settings, self._has_scales))
        return matrix.sorted if matrix and weight.is_sorted else matrix

    @cached_property
    def _has_scales(self) -> bool:
        endings = "weight_scale", "_proj_scale", "_scale_inv"
        return any(name.endswith(endings) for name in self.names)

    def _place(self, weight: Weight) -> Place:
        return as_saved(place_of(weight, self._entries, self._naming), self._entries)

    def _entry(self, name: str) -> SavedTensor:
        if name not in self._entries:
            from difflib import get_close_matches

            saved = [entry.name for entry in self._entries.values()]
            near = get_close_matches(name, saved[:MOST_COMPARED], n=1, cutoff=0.5)
            hint = f"; the nearest name there is {near[0]}" if near else ""
            if expert := re.search(r"layers\.(\d+)\.mlp\.experts\.(\d+)\.", name):
                hint = f", so layer {expert[1]} lacks expert {expert[2]}"
            raise ModelError(f"the tensor {name} is missing from {self.path}{hint}")
        return self._entries[name]


class Folder(ConfigOnly):
    """Reads a checkpoint from a folder of safetensors or pickled PyTorch files."""

    def __init__(self, folder: Path, naming: Naming, paths: list[Path] | None = None) -> None:
        listings = [folder / name for name in (CONFIG_FILE, *INDEX_FILES)]
        described_by = [ModelFile(path) for path in listings if path.is_file()]
        super().__init__(folder)
        self.files = [ModelFile(path) for path in paths or weight_files(folder)]
        found: dict[str, SavedTensor] = {}
        for file in self.files:
            found |= tensors_in(file)
        for file in [*described_by, *self.files]:  # The folder may have been replaced meanwhile.
            file.require_current()
        self._entries = {plain: found[name] for plain, name in saved_names(found, naming).items()}
        self._naming = naming
        self._has_whole_norms = naming.has_whole_norms({n: t.shape for n, t in found.items()})
        for name, entry in list(self._entries.items()):
            module, _, ending = name.rpartition(".")
            if ending in PACKED_ENDINGS:
                self._entries[f"{module}.weight"] = entry

    def stored_format(self, weight: Weight) -> str:
        places = (self._place(part) for part in weight.parts())
        formats = set()
        for place in {place.name: place for place in places}.values():
            name, shape = place.name, place.shape
            if name.endswith(BLOCKS):
                self._check(weight, name.removesuffix(BLOCKS) + SCALES, shape[:-1], ["U8"])
                self._check(weight, name, shape, ["U8"])
                return "mxfp4"
            if matrix := self._quantized(weight, place):
                formats.add(matrix.format)
            else:
                formats.add(STORED_FORMATS[self._check(weight, name, shape, STORED_FORMATS).dtype])
        if len(formats) > 1:
            return "float32" if formats <= {*STORED_FORMATS.values()} else "mixed experts"
        return formats.pop()

    def column_order(self, weight: Weight) -> NDArray[Any] | None:
        """Returns the order that sorts an act-order matrix's columns into whole groups."""
        matrix = self._quantized(weight, self._place(weight))
        return matrix.order if matrix else None

    def _check(
        self, weight: Weight, name: str, shape: tuple[int, ...], dtypes: Collection[str]
    ) -> SavedTensor:
        entry = self._entry(name)
        if not has_shape(entry.shape, shape, weight.is_reshaped):
            raise ModelError(
                f"{entry.file}: {entry.name} has the shape {list(entry.shape)}, "
                f"but the config implies {list(shape)}{expert_count_fault(weight, entry.shape)}"
            )
        if entry.dtype not in dtypes:
            raise entry.unsupported()
        return entry

    def renamed(self, new_name: Callable[[str], str | None]) -> "Folder":
        """Returns a view of the tensors that get a new name, under that."""
        view, entries = copy.copy(self), self._entries
        view._entries = {new: entries[name] for name in entries if (new := new_name(name))}
        return view

    def with_dense(self, layers: Collection[Dense]) -> "Folder":
        """Returns a view that also has these layers' tensors, which lie in folders of their own."""
        view = copy.copy(self)
        view.files, view._entries = list(self.files), dict(self._entries)
        for layer in layers:
            wanted = ["linear.weight", "linear.bias"][: 1 + layer.has_bias]
            for file in map(ModelFile, weight_files(self.path / layer.folder)):
                view.files.append(file)
                for name, entry in tensors_in(file).items():
                    if name not in wanted:
                        raise ModelError(f"{file}: the tensor {name:.80} is not supported")
                    view._entries[layer.name + name.removeprefix("linear")] = entry
        return view

    def stored_shape(self, weight: Weight) -> tuple[int, ...]:
        return self._entry(weight.name).shape

    def tensor(self, name: str) -> SavedTensor:
        return self._entry(name)

    def whole(self, name: str) -> NDArray[Any]:
        """Returns all of a small tensor, in its own type."""
        return self._entries[name].values.read()
