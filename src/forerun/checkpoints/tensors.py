"""The tensors of a safetensors checkpoint, sharded or not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  Registers bfloat16 with NumPy, where safetensors looks for it.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forerun.errors import ModelError
from forerun.files import read_json_object, refuse_lfs_pointer
from forerun.graph.ops import Weight

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
STORED_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float32"}

RowReader = Callable[[int, int], NDArray[np.float32]]


class _Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


def shard_names(index: Path) -> list[str]:
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names the shard {name!r}, which is not a file of its folder")
    return sorted(set(shards.values()))


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).is_file():
        files = [folder / name for name in shard_names(folder / INDEX_FILE)]
        for file in files:
            if not file.is_file():
                raise ModelError(f"{file} is missing, though {INDEX_FILE} lists it")
        return files
    raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}")


def _open(file: Path) -> Any:
    with file.open("rb") as stream:
        refuse_lfs_pointer(file, stream.read(64))
    try:
        return safe_open(file, framework="numpy")
    except SafetensorError as error:
        raise ModelError(
            f"{file} is truncated or damaged ({error}). Delete it and download it again."
        ) from None


class Tensors:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = weight_files(folder)
        self._entries: dict[str, _Entry] = {}
        for file in self._files:
            with _open(file) as archive:
                for name in archive.keys():  # noqa: SIM118  It is not iterable.
                    part = archive.get_slice(name)
                    self._entries[name] = _Entry(file, tuple(part.get_shape()), part.get_dtype())

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def fingerprint(self) -> list[tuple[str, int, int]]:
        """Changes when a file does."""
        return [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in self._files]

    def stored_format(self, weight: Weight) -> str:
        """Raises unless the checkpoint has this weight, in its shape and as floats."""
        entry = self._entries.get(weight.name)
        if entry is None:
            raise ModelError(f"the tensor {weight.name} is missing from {self._folder}")
        if entry.shape != weight.shape:
            raise ModelError(
                f"{entry.file}: {weight.name} has the shape {list(entry.shape)}, "
                f"but the config implies {list(weight.shape)}"
            )
        if entry.dtype not in STORED_FORMATS:
            raise ModelError(
                f"{entry.file}: {weight.name} is {entry.dtype}, which is not supported"
            )
        return STORED_FORMATS[entry.dtype]

    @contextmanager
    def reading(self, weight: Weight) -> Iterator[RowReader]:
        """Maps the file for one tensor only, so that those already read do not stay resident."""
        with _open(self._entries[weight.name].file) as archive:
            part = archive.get_slice(weight.name)
            yield lambda begin, end: part[begin:end].astype(np.float32, copy=False)
