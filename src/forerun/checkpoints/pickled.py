"""Reads the tensors of a `pytorch_model*.bin` without PyTorch, and without running any of it.

The file is a zip of raw storages and one pickle. That pickle can name nothing but the few
stand-ins below, which only make records.
"""

import io
import math
import pickle
import struct
import zipfile
from typing import Any, NamedTuple

from forerun.checkpoints.model_file import ModelFile
from forerun.checkpoints.saved_tensors import TYPES, SavedTensor
from forerun.errors import ModelError

# This maps PyTorch's name for a storage type to that of safetensors.
STORAGES = {
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "DoubleStorage": "F64",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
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


def pickled_tensors_in(file: ModelFile) -> dict[str, SavedTensor]:
    with file.opened() as handle:
        try:
            with zipfile.ZipFile(handle) as archive:
                return _read(file, archive.infolist())
        except (OSError, ModelError):
            raise
        except Exception as error:  # A damaged pickle can fail in any way.
            raise ModelError(
                f"{file} is damaged, or not a state dict of PyTorch 1.6 or later: {error}"
            ) from None


def _read(file: ModelFile, infos: list[zipfile.ZipInfo]) -> dict[str, SavedTensor]:
    members = {info.filename.partition("/")[2]: info for info in infos}

    def extent(name: str) -> tuple[int, int]:
        """Returns a member's offset and size."""
        info = members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed")
        lengths = struct.unpack("<HH", file.read(info.header_offset + 26, 4).data)  # name, extra
        offset = info.header_offset + 30 + sum(lengths)
        return offset, min(info.file_size, file.size - offset)

    def small_member(name: str) -> bytes:
        offset, size = extent(name)
        return file.read(offset, min(size, MOST_PICKLE_BYTES)).tobytes()

    if "byteorder" in members and small_member("byteorder") != b"little":
        raise ValueError("it is big-endian")
    tensors = {}
    for name, record in _Unpickler(io.BytesIO(small_member("data.pkl"))).load().items():
        if not isinstance(name, str) or not isinstance(record, _Record):
            raise ValueError(f"{name!r:.80} is not a tensor")
        tensors[name] = _tensor(file, name, record, *extent(f"data/{record.storage[2]}"))
    return tensors


def _tensor(file: ModelFile, name: str, record: _Record, start: int, size: int) -> SavedTensor:
    """Returns the tensor that a record cuts from the storage that has `size` bytes from `start`."""
    dtype, shape, steps = STORAGES[record.storage[1]], tuple(record.shape), tuple(record.strides)
    value_bytes = TYPES[dtype][1]
    if len(shape) > 32 or not all(
        type(n) is int and n >= 0 for n in (record.offset, *shape, *steps)
    ):
        raise ValueError(f"{name:.80} has a size that is no count")
    last = record.offset + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    if all(shape) and max(math.prod(shape), last + 1) * value_bytes > size:
        raise ValueError(f"{name:.80} is larger than its storage")
    is_in_order = all(step == math.prod(shape[axis + 1 :]) for axis, step in enumerate(steps))
    strides = None if is_in_order else tuple(step * value_bytes for step in steps)
    return SavedTensor(file, name, shape, dtype, start + record.offset * value_bytes, strides)
