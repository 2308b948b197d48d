"""Reads a folder in Hugging Face's layout: a config, and weight files, sharded or not."""

import copy
import json
import logging
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from decimal import Context, Decimal
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forerun.checkpoints.adapter import refuse_lone_adapter
from forerun.checkpoints.places import BLOCKS, SCALES, Place, place_of
from forerun.checkpoints.quantization_config import claimed_format, with_side_files
from forerun.checkpoints.quantized import (
    COMPANIONS,
    PACKED_ENDINGS,
    Module,
    Quantized,
    paired_fp4,
    quantized,
)
from forerun.checkpoints.source import RowReader, expert_count_fault, has_shape
from forerun.checkpoints.tensor_names import is_spare, saved_names
from forerun.errors import ModelError
from forerun.files import read_json_object, refuse_lfs_pointer
from forerun.graph.weights import Weight
from forerun.quantization.blocks import Rows
from forerun.quantization.rounding import float_type
from forerun.settings import ModelConfig

CONFIG_FILE = "config.json"
SINGLE_FILE, PICKLED_FILE = "model.safetensors", "pytorch_model.bin"
INDEX_FILES = (f"{SINGLE_FILE}.index.json", f"{PICKLED_FILE}.index.json")
WEIGHT_FILES = (SINGLE_FILE, INDEX_FILES[0], PICKLED_FILE, INDEX_FILES[1])  # in order of preference
PICKLED_SUFFIXES = (".bin", ".pt", ".pth")
STORED_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float32"}
# NumPy's name for each type that a quantized matrix is made of.
MAPPED_TYPES = {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64", "F8_E8M0": "uint8"}
MAPPED_TYPES |= STORED_FORMATS | {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
MAPPED_TYPES["F64"] = "float64"
MOST_COMPARED = 4000  # names, in the search for one that is like a missing one


class _Entry(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def _exp(value: float) -> float:
    """Returns the same on every machine, which the C library's exp() does not."""
    return float(Context(prec=24, traps=[]).exp(Decimal(value)))


def shard_names(index: Path) -> list[str]:
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names the shard {name!r}, which is not a file of its folder")
    return sorted(set(shards.values()))


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that hold a folder's tensors, and raises if one is missing."""
    name = next((name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if name is None:
        refuse_lone_adapter(folder)
        raise ModelError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}")
    if name not in INDEX_FILES:
        return [folder / name]
    files = [folder / shard for shard in shard_names(folder / name)]
    for file in files:
        if not file.is_file():
            raise ModelError(f"{file} is missing, though {name} lists it")
    return files


def open_archive(file: Path) -> Any:
    with file.open("rb") as stream:
        refuse_lfs_pointer(file, stream.read(64))
    if file.suffix in PICKLED_SUFFIXES:
        from forerun.checkpoints.pickled import PickledArchive  # It brings zipfile and pickle.

        return PickledArchive(file)
    try:
        return safe_open(file, framework="numpy")
    except SafetensorError as error:
        raise ModelError(
            f"{file} is truncated or damaged ({error}). Delete it and download it again."
        ) from None


def _offsets_in(file: Path) -> dict[str, int]:
    """Returns where each tensor begins, in a file that safetensors has found sound."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: stream.tell() + each["data_offsets"][0] for name, each in header.items()}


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
        self.files: list[Path] = []
        self._entries: dict[str, _Entry] = {}
        self._offsets: dict[Path, dict[str, int]] = {}

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def stored_format(self, weight: Weight) -> str:
        """Returns the format that the config claims, which the tensors need not bear out."""
        named = self.config.get("dtype", self.config.get("torch_dtype"))
        floats = named if named in ("float16", "bfloat16") else "float32"
        return claimed_format(self.config, weight) or floats

    def check_unused(self, used: Collection[Weight]) -> None:
        parts = (part for weight in used for part in weight.parts()) if self._entries else ()
        spare = self._entries.keys() - {self._place(part).name for part in parts}
        if unused := [name for name in spare if self._matters(name)]:
            logging.getLogger("forerun").warning(
                "%s: the config has no use for %d tensors, such as %s, so answers may be wrong",
                *(self.path, len(unused), self._entries[min(unused)].name),
            )

    def _matters(self, name: str) -> bool:
        if not name.startswith("model.layers.") or name.endswith((SCALES, *COMPANIONS)):
            return False
        if name.endswith(".bias") and name.removesuffix("bias") + "qweight" in self._entries:
            return bool(self._mapped(self._entries[name]).any())  # GPTQ writes zeros for none.
        return not is_spare(name, self.config)

    @contextmanager
    def reading(self, weight: Weight) -> Iterator[RowReader]:
        place = self._place(weight)
        if matrix := self._quantized(weight, place):
            first = place.first_row
            yield lambda begin, end: matrix.read(slice(first + begin, first + end))
            return
        with ExitStack() as stack:

            def rows_of(name: str) -> Callable[[int, int], Any]:
                entry = self._entry(name)
                float_type(STORED_FORMATS.get(entry.dtype, "uint8"))  # safetensors asks NumPy.
                tensor = stack.enter_context(open_archive(entry.file)).get_slice(entry.name)
                if name == place.name and len(entry.shape) != len(place.shape):
                    tensor = self._mapped(entry).reshape(place.shape)
                return partial(place.rows, tensor)

            stored = rows_of(place.name)

            def read(begin: int, end: int) -> Rows:
                rows: NDArray[np.float32] = stored(begin, end).astype(np.float32, copy=False)
                if weight.is_rate:
                    return np.array([-_exp(each) for each in rows.tolist()], np.float32)
                return np.add(rows, np.float32(1)) if weight.zero_centered else rows

            if place.name.endswith(BLOCKS):
                scales = rows_of(place.name.removesuffix(BLOCKS) + SCALES)
                yield lambda *span: paired_fp4("mxfp4", stored(*span), scales(*span))
            else:
                yield read

    def _quantized(self, weight: Weight, place: Place) -> Quantized | None:
        """Returns the quantized matrix at a place, unless that has floats or gpt-oss's blocks."""
        entry = self._entry(place.name)
        if entry.dtype in STORED_FORMATS or len(weight.shape) < 2 or place.name.endswith(BLOCKS):
            return None

        def find(ending: str) -> NDArray[Any] | None:
            name = place.name + ending.removeprefix("weight")
            if not ending.startswith("weight"):
                name = place.name.removesuffix("weight") + ending
            if name not in self._entries:
                return None
            tensor = self._mapped(self._entries[name])
            is_stacked = place.expert and tensor.shape[:1] == (weight.experts,)
            return np.asarray(tensor[place.expert]) if is_stacked else tensor

        label = f"{entry.file}: {place.name.removesuffix('.weight')}"
        if place.is_transposed or place.step > 1:
            raise ModelError(f"{label} is {entry.dtype}, but gpt-oss's experts must be MXFP4")
        settings = self.config.section("quantization_config")
        shape = place.shape[-2], place.shape[-1]
        matrix = quantized(Module(label, shape, find, settings, self._has_scales))
        return matrix.sorted if matrix and weight.is_sorted else matrix

    @cached_property
    def _has_scales(self) -> bool:
        return any(
            name.endswith(("weight_scale", "_proj_scale", "_scale_inv")) for name in self.names
        )

    def _mapped(self, entry: _Entry) -> NDArray[Any]:
        """Maps a tensor's bytes, since safetensors gives NumPy no 8-bit floats."""
        if entry.dtype not in MAPPED_TYPES:
            raise ModelError(f"{entry.file}: {entry.name} is {entry.dtype}, which is not supported")
        if entry.file.suffix in PICKLED_SUFFIXES:
            with open_archive(entry.file) as archive:
                return np.asarray(archive.get_slice(entry.name)[...])
        if entry.file not in self._offsets:
            self._offsets[entry.file] = _offsets_in(entry.file)
        dtype, size = float_type(MAPPED_TYPES[entry.dtype]), math.prod(entry.shape)
        offset = self._offsets[entry.file][entry.name]
        values = np.memmap(entry.file, dtype, "r", offset, size) if size else np.empty(0, dtype)
        return np.asarray(values).reshape(entry.shape)

    def _place(self, weight: Weight) -> Place:
        return place_of(weight, self._entries, self.config.get("model_type"))

    def _entry(self, name: str) -> _Entry:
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

    def __init__(self, folder: Path, files: list[Path] | None = None) -> None:
        super().__init__(folder)
        self.files = files or weight_files(folder)
        found = {}
        for file in self.files:
            with open_archive(file) as archive:
                for name in archive.keys():  # noqa: SIM118  It is not iterable.
                    part = archive.get_slice(name)
                    found[name] = _Entry(file, name, tuple(part.get_shape()), part.get_dtype())
        self._entries = {plain: found[name] for plain, name in saved_names(found).items()}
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
    ) -> _Entry:
        entry = self._entry(name)
        if not has_shape(entry.shape, shape, weight.is_reshaped):
            raise ModelError(
                f"{entry.file}: {entry.name} has the shape {list(entry.shape)}, "
                f"but the config implies {list(shape)}{expert_count_fault(weight, entry.shape)}"
            )
        if entry.dtype not in dtypes:
            raise ModelError(f"{entry.file}: {entry.name} is {entry.dtype}, which is not supported")
        return entry

    def renamed(self, new_name: Callable[[str], str | None]) -> "Folder":
        """Returns a view of the tensors that get a new name, under that."""
        view, entries = copy.copy(self), self._entries
        view._entries = {new: entries[name] for name in entries if (new := new_name(name))}
        return view

    def stored_shape(self, weight: Weight) -> tuple[int, ...]:
        return self._entry(weight.name).shape

    def whole(self, name: str) -> NDArray[Any]:
        """Returns all of a small tensor, in its own type."""
        entry = self._entries[name]
        float_type(STORED_FORMATS.get(entry.dtype, "float32"))
        with open_archive(entry.file) as archive:
            return np.asarray(
                archive.get_slice(entry.name)[:] if entry.shape and all(entry.shape) else ()
            )
