"""Reads a GGUF file's metadata and table of tensors, and trusts none of it."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.checkpoints.file_array import FileArray
from forerun.checkpoints.gguf.choices import PART
from forerun.checkpoints.model_file import ModelFile
from forerun.errors import ModelError
from forerun.files import refuse_lfs_pointer
from forerun.model_config import ModelConfig
from forerun.quantization.ggml import TensorType, tensor_type

MAGIC = b"GGUF"
# These are `struct`'s codes, by GGUF's number for a value's type.
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
# These are far above what any model needs, and low enough to refuse a bad file within a second.
MOST_ENTRIES, MOST_ITEMS, MOST_HEADER_BYTES = 1 << 16, 1 << 22, 1 << 28
READ_AHEAD = 1 << 20
LENGTH = struct.Struct("<Q")


class Tensor(NamedTuple):
    """Says where a tensor's bytes lie, and gives its shape and type."""

    file: ModelFile
    shape: tuple[int, ...]  # outermost first, unlike in the file
    type: TensorType
    offset: int
    size: int

    @property
    def stored_bytes(self) -> FileArray:
        """Returns its bytes as [row, unit, byte], without reading them. A vector is one row."""
        units = self.shape[-1] // self.type.unit_values
        shape = math.prod(self.shape[:-1]), units, self.type.unit_bytes
        return FileArray(self.file, self.offset, shape, np.dtype(np.uint8))


class Header(NamedTuple):
    """Holds the metadata and the table of tensors of a GGUF file, or of a set of them."""

    files: list[ModelFile]
    metadata: ModelConfig
    tensors: dict[str, Tensor]


class _Reader:
    def __init__(self, file: ModelFile) -> None:
        self._file, self._data = file, bytearray()  # the start of the file, as far as it is read
        self.position, self.place = len(MAGIC), "the header"
        self._items = 0

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self._file} is truncated or damaged: {self.place} {problem}")

    def _reach(self, end: int) -> int:
        """Reads the file at least up to `end`, and returns how far it is read."""
        if end > min(self._file.size, MOST_HEADER_BYTES):
            raise self.error("runs past the end of the file, or of any sane header")
        if (known := len(self._data)) < end:
            self._data.extend(self._file.read(known, end - known + READ_AHEAD).data)
        return len(self._data)

    def take(self, size: int) -> bytearray:
        self._reach(self.position + size)
        self.position += size
        return self._data[self.position - size : self.position]

    def numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code))))

    def number(self, code: str, most: int | None = None) -> int:
        value: int = self.numbers(code, 1)[0]
        if most is not None and value > most:
            raise self.error(f"has a count of {value}, and at most {most} is allowed")
        return value

    def text(self, most: int | None = None) -> str:
        return self.take(self.number("Q", most)).decode(errors="replace")

    def value(self) -> Any:
        kind, count = self.number("I"), None
        if kind == ARRAY:
            kind, count = self.number("I"), self.number("Q", MOST_ITEMS - self._items)
            self._items += count
        if kind == STRING:
            return self.text() if count is None else self._strings(count)
        if kind not in SCALARS:
            raise self.error(f"has a value of the unknown type {kind}")
        return self.number(SCALARS[kind]) if count is None else self.numbers(SCALARS[kind], count)

    def _strings(self, count: int) -> list[str]:
        """Reads many strings faster than `text` would, since a vocabulary has hundreds of
        thousands.
        """
        data, known, length_at, texts = self._data, len(self._data), LENGTH.unpack_from, []
        position = self.position
        for _ in range(count):
            begin = position + 8
            if begin > known:
                known = self._reach(begin)
            position = begin + length_at(data, position)[0]
            if position > known:
                known = self._reach(position)
            texts.append(data[begin:position].decode("utf-8", "replace"))
        self.position = position
        return texts

    def tensor(self) -> Tensor:
        shape = tuple(self.numbers("Q", self.number("I", 4))[::-1]) or (1,)
        number, offset = self.number("I"), self.number("Q")
        kind = tensor_type(number)
        if kind is None:
            raise ModelError(f"{self._file}: {self.place} has the unsupported type {number}")
        if shape[-1] % kind.unit_values:
            raise self.error(f"has rows of {shape[-1]}, which are not whole {kind.name} blocks")
        size = math.prod(shape) // kind.unit_values * kind.unit_bytes
        return Tensor(self._file, shape, kind, offset, size)


def read_part(path: Path) -> Header:
    file = ModelFile(path)
    with file.opened():
        head = file.read(0, 64).tobytes()
        refuse_lfs_pointer(path, head)
        if not head.startswith(MAGIC):
            raise ModelError(
                f"{path} is not a GGUF file. For safetensors, name the folder with config.json."
            )
        return _parse(file)


def leading_keys(path: Path) -> dict[str, Any]:
    """Returns the keys before the vocabulary, which is nearly all of a header's bytes."""
    file, values = ModelFile(path), {}
    with file.opened():
        reader = _Reader(file)
        if file.read(0, len(MAGIC)).tobytes() != MAGIC:
            raise reader.error("is not GGUF's")
        reader.take(12)  # These are the version and the number of tensors.
        for _ in range(reader.number("Q", MOST_ENTRIES)):
            name = reader.text(most=65535)
            if name.startswith("tokenizer.") and "general.architecture" in values:
                break
            values[name] = reader.value()
    return values


def _parse(file: ModelFile) -> Header:
    reader = _Reader(file)
    version = reader.number("I")
    if version not in (2, 3):
        kind = "big-endian GGUF" if version and not version & 0xFFFF else f"GGUF version {version}"
        raise ModelError(f"{file} is {kind}, which is not supported")
    num_tensors, num_keys = reader.number("Q", MOST_ENTRIES), reader.number("Q", MOST_ENTRIES)
    values: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    tables: list[tuple[str, int, dict[str, Any], Any]] = [
        ("key", num_keys, values, reader.value),
        ("tensor", num_tensors, tensors, reader.tensor),
    ]
    for noun, count, table, read in tables:
        for index in range(count):
            reader.place = f"the name of {noun} {index}"
            name = reader.text(most=65535)
            reader.place = f"the {noun} {name if name.isprintable() else ascii(name):.80}"
            if name in table:
                raise reader.error("is there twice")
            table[name] = read()

    metadata = ModelConfig(values, str(file))
    alignment = metadata.size("general.alignment", 32)
    start = end = reader.position + -reader.position % alignment
    for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].offset):
        reader.place = f"the tensor {name:.80}"
        if tensor.offset % alignment or start + tensor.offset < end:
            raise reader.error("is not aligned, or overlaps another")
        end = start + tensor.offset + tensor.size
        if end > file.size:
            raise reader.error(f"ends at byte {end:,}, but the file has {file.size:,}")
        tensors[name] = tensor._replace(offset=start + tensor.offset)
    return Header([file], metadata, tensors)


def read_header(path: Path) -> Header:
    """Returns a GGUF file's header, or that of the whole set if `path` is any part of one."""
    header = read_part(path)
    count = header.metadata.size("split.count", 1, most=99999, least=0)
    if count <= 1:
        return header
    if not PART.search(path.name):
        raise header.metadata.error(
            f"a part of a set must be named like x-00001-of-{count:05}.gguf"
        )
    parts = []
    for index in range(count):
        file = path.with_name(PART.sub(f"-{index + 1:05}-of-{count:05}", path.name))
        if not file.is_file():
            raise ModelError(f"{file} is missing: it is part {index + 1} of {count}")
        parts.append(header if file == path else read_part(file))
        stated = [parts[-1].metadata.get(key) for key in ("split.no", "split.count")]
        if stated != [index, count]:
            raise ModelError(f"{file} is not part {index + 1} of {count}, whatever its name says")
    tensors: dict[str, Tensor] = {}
    for part in parts:
        if twice := tensors.keys() & part.tensors.keys():
            raise part.metadata.error(f"the tensor {min(twice):.80} is in an earlier part too")
        tensors |= part.tensors
    metadata = parts[0].metadata
    if (stated_count := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise metadata.error(f"the set has {len(tensors)} tensors, not {stated_count}")
    files = [part.files[0] for part in parts]
    for each in files:  # The set may have been replaced between two of its parts.
        each.require_current()
    return Header(files, metadata, tensors)
