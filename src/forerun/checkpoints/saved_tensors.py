"""Reads the table of tensors of a safetensors file.

The `safetensors` package opens a file by its path and maps it, so it cannot promise which version
of the file it reads.
"""

import json
import math
from typing import NamedTuple

from forerun.checkpoints.file_array import FileArray
from forerun.checkpoints.model_file import ModelFile
from forerun.errors import ModelError
from forerun.quantization.rounding import float_type

# This gives NumPy's name and the bytes of a value, for each of safetensors' types that can be read.
TYPES = {
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("uint8", 1),
    "BOOL": ("bool", 1),
}
MOST_HEADER_BYTES = 100_000_000  # as in the format's own reader


class SavedTensor(NamedTuple):
    """A SavedTensor says where a tensor lies in a safetensors or PyTorch file."""

    file: ModelFile
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    offset: int
    strides: tuple[int, ...] | None = None  # in bytes, if its values do not lie in order

    @property
    def values(self) -> FileArray:
        if self.dtype not in TYPES:
            raise self.unsupported()
        dtype = float_type(TYPES[self.dtype][0])
        return FileArray(self.file, self.offset, self.shape, dtype, self.strides)

    def unsupported(self) -> ModelError:
        return ModelError(f"{self.file}: {self.name} is {self.dtype:.20}, which is not supported")


def safetensors_in(file: ModelFile) -> dict[str, SavedTensor]:
    size = int.from_bytes(file.read(0, 8).tobytes(), "little")
    text = file.read(8, size).tobytes() if size <= MOST_HEADER_BYTES else b""
    try:
        if not text or len(text) < size:
            raise ValueError("its header is cut short")
        return _parse(file, text)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ModelError(
            f"{file} is truncated or damaged ({error!s:.200}). Delete it and download it again."
        ) from None


def _parse(file: ModelFile, text: bytes) -> dict[str, SavedTensor]:
    header, start = json.loads(text.decode()), 8 + len(text)
    header.pop("__metadata__", None)
    tensors, position = {}, 0
    for name, fields in sorted(header.items(), key=lambda each: each[1]["data_offsets"]):
        (begin, end), shape, dtype = fields["data_offsets"], fields["shape"], str(fields["dtype"])
        if len(shape) > 32 or not all(type(n) is int and n >= 0 for n in (begin, end, *shape)):
            raise ValueError(f"{name} has a size that is no count")
        if begin != position or end < begin:
            raise ValueError(f"{name} does not follow the tensor before it")
        if dtype in TYPES and end - begin != math.prod(shape) * TYPES[dtype][1]:
            raise ValueError(f"the bytes of {name} do not fit its shape")
        tensors[name], position = SavedTensor(file, name, tuple(shape), dtype, start + begin), end
    if start + position != file.size:
        raise ValueError(f"it has {file.size:,} bytes, and its header implies {start + position:,}")
    return tensors
