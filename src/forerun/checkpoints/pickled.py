"""Reads the tensors of a `pytorch_model*.bin` without PyTorch, and without running any of it.

The file is a zip of raw storages and one pickle. That pickle can name nothing but the few
stand-ins below, which only make records.
"""

import io
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.quantization.rounding import float_type

# This maps PyTorch's name for a storage type to those of safetensors and NumPy.
STORAGES = {
    "FloatStorage": ("F32", "float32"),
    "HalfStorage": ("F16", "float16"),
    "BFloat16Storage": ("BF16", "bfloat16"),
    "DoubleStorage": ("F64", "float64"),
    "LongStorage": ("I64", "int64"),
    "IntStorage": ("I32", "int32"),
    "ByteStorage": ("U8", "uint8"),
    "BoolStorage": ("BOOL", "bool"),
}
MOST_PICKLE_BYTES = 1 << 24


class _Record(NamedTuple):
    storage: Any  # ("storage", its kind, its key, its device, its length)
    offset: Any
    shape: Any
    strides: Any


class _Table(dict[str, Any]):
    def __setstate__(self, state: object) -> None:
        """Drops the version numbers that a state dict carries."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGES:
            return name
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: _Table()
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: _Record(*fields[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise ValueError(f"it asks for {module}.{name}, and only plain tensors are read")

    def persistent_load(self, identity: Any) -> Any:
        return identity


class _Slice(NamedTuple):
    values: NDArray[Any]
    dtype: str

    def get_shape(self) -> tuple[int, ...]:
        return self.values.shape

    def get_dtype(self) -> str:
        return self.dtype

    def __getitem__(self, rows: Any) -> Any:
        return np.array(self.values[rows])


class PickledArchive:
    """Reads a pickled PyTorch file through the interface of safetensors' `safe_open`."""

    def __init__(self, path: Path) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                self._slices = _read(archive, np.memmap(path, np.uint8, "r"))
        except OSError:
            raise
        except Exception as error:  # A damaged pickle can fail in any way.
            raise ModelError(
                f"{path} is damaged, or not a state dict of PyTorch 1.6 or later: {error}"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._slices = {}

    def keys(self) -> list[str]:
        return list(self._slices)

    def get_slice(self, name: str) -> _Slice:
        return self._slices[name]


def _read(archive: zipfile.ZipFile, data: NDArray[np.uint8]) -> dict[str, _Slice]:
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def member(name: str) -> NDArray[np.uint8]:
        info = members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed")
        lengths = struct.unpack_from("<HH", data.data, info.header_offset + 26)  # name, extra field
        return data[info.header_offset + 30 + sum(lengths) :][: info.file_size]

    if "byteorder" in members and member("byteorder").tobytes() != b"little":
        raise ValueError("it is big-endian")
    table = _Unpickler(io.BytesIO(member("data.pkl")[:MOST_PICKLE_BYTES].tobytes())).load()
    slices = {}
    for name, record in table.items():
        if not isinstance(name, str) or not isinstance(record, _Record):
            raise ValueError(f"{name!r:.80} is not a tensor")
        label, numpy_name = STORAGES[record.storage[1]]
        dtype, stored = float_type(numpy_name), member(f"data/{record.storage[2]}")
        if math.prod(record.shape) * dtype.itemsize > stored.size:
            raise ValueError(f"{name:.80} is larger than its storage")
        strides = [stride * dtype.itemsize for stride in record.strides]
        # NumPy checks that the view stays inside the storage.
        values: NDArray[Any] = np.ndarray(
            record.shape, dtype, stored, record.offset * dtype.itemsize, strides
        )
        slices[name] = _Slice(values, label)
    return slices
