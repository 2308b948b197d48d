"""Reads and writes GGUF's tensor types. The `gguf` package is the tests' oracle for them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.quantization.blocks import SCHEMES, Blocks, Rows, floats_of
from forerun.quantization.rounding import float_type, narrow, round_to

Bytes = NDArray[np.uint8]  # [channel, unit, byte]


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Unpacks bit fields.

    Each `run` bytes hold `run` values in their lowest bits, the next `run` above, and so on.
    """
    runs = data.reshape(*data.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values: Bytes = runs >> shifts & np.uint8((1 << bits) - 1)
    return values.reshape(*data.shape[:2], -1)


def _join_fields(values: Bytes, bits: int, run: int) -> Bytes:
    runs = (values & np.uint8((1 << bits) - 1)).reshape(*values.shape[:2], -1, 8 // bits, run)
    joined: Bytes = np.bitwise_or.reduce(runs << np.arange(0, 8, bits, dtype=np.uint8)[:, None], 3)
    return joined.reshape(*values.shape[:2], -1)


def _halves(data: Bytes) -> NDArray[np.float16]:
    return np.ascontiguousarray(data).view(np.float16)


def _read_small(name: str, data: Bytes) -> Blocks:
    """Reads blocks that are stored as a scale, any minimum, any fifth bits, and codes."""
    scheme = SCHEMES[name]
    header = 4 if scheme.has_minimum else 2
    if scheme.bits == 8:
        codes = data[..., header:] ^ np.uint8(128)
    else:
        codes = _fields(data[..., -16:], 4, 16)
    if scheme.bits == 5:
        codes |= np.unpackbits(data[..., header:-16], axis=2, bitorder="little") << 4
    return Blocks(scheme, codes, _halves(data[..., :header]), data[..., :0].view(np.int8))


def _read_with_minimum(name: str, data: Bytes) -> Blocks:
    """Reads a scale, a negated minimum, 16 6-bit factors in 12 bytes, any fifth bits and codes."""
    codes = _fields(data[..., -128:], 4, 32)
    if SCHEMES[name].bits == 5:
        codes |= _fields(data[..., 16:48], 1, 32) << 4
    # Both are [channel, unit, scale or minimum, block]. The last four blocks' top bits are above
    # the first four's factors.
    early = data[..., 4:12].reshape(*data.shape[:2], 2, 4)
    late = _fields(data[..., 12:16], 4, 4).reshape(early.shape) | early >> 6 << 4
    factors = np.concatenate([early & 63, late], axis=3).swapaxes(2, 3).reshape(*data.shape[:2], 16)
    scales = _halves(data[..., :4] ^ np.array([0, 0, 0, 128], np.uint8))
    return Blocks(SCHEMES[name], codes, scales, factors.view(np.int8))


def _read_q6_k(name: str, data: Bytes) -> Blocks:
    """Reads units that are stored as the low four bits, the high two bits, factors and a scale."""
    codes = _fields(data[..., :128], 4, 64)
    codes |= _fields(data[..., 128:192], 2, 32) << 4
    return Blocks(SCHEMES[name], codes, _halves(data[..., 208:]), data[..., 192:208].view(np.int8))


def _read_mxfp4(name: str, data: Bytes) -> Blocks:
    """Reads blocks that are stored as an exponent and codes."""
    codes = _fields(data[..., 1:], 4, 16)
    return Blocks(SCHEMES[name], codes, data[..., :1], data[..., :0].view(np.int8))


def read_paired_mxfp4(pairs: Bytes, exponents: Bytes) -> Blocks:
    """Reads MXFP4 as safetensors files have it, with two neighbours in each byte."""
    no_factors = pairs[..., :0].view(np.int8)
    return Blocks(SCHEMES["mxfp4"], _fields(pairs, 4, 1), exponents[..., None], no_factors)


class TensorType(NamedTuple):
    name: str  # of the format that runs it
    unit_values: int
    unit_bytes: int
    read: Callable[[str, Bytes], Rows]


def _read_floats(name: str, data: Bytes) -> Rows:
    values: Rows = data.reshape(len(data), -1).view(float_type(name)).astype(np.float32)
    return values


# By GGML's type number.
TYPES = {
    0: TensorType("float32", 1, 4, _read_floats),
    1: TensorType("float16", 1, 2, _read_floats),
    30: TensorType("bfloat16", 1, 2, _read_floats),
    2: TensorType("q4_0", 32, 18, _read_small),
    3: TensorType("q4_1", 32, 20, _read_small),
    6: TensorType("q5_0", 32, 22, _read_small),
    7: TensorType("q5_1", 32, 24, _read_small),
    8: TensorType("q8_0", 32, 34, _read_small),
    12: TensorType("q4_k", 256, 144, _read_with_minimum),
    13: TensorType("q5_k", 256, 176, _read_with_minimum),
    14: TensorType("q6_k", 256, 210, _read_q6_k),
    39: TensorType("mxfp4", 32, 17, _read_mxfp4),
}
NUMBERS = {kind.name: number for number, kind in TYPES.items()}


def tensor_type(number: int) -> TensorType | None:
    """Returns the type of this number, or None if it is unknown.

    A type without a kernel is read through the `gguf` package, as floats.
    """
    if number in TYPES:
        return TYPES[number]
    import gguf

    if number not in gguf.GGML_QUANT_SIZES:
        return None
    kind = gguf.GGMLQuantizationType(number)

    def read(_: str, data: Bytes) -> Rows:
        values = gguf.dequantize(data.reshape(len(data), -1), kind)
        return np.asarray(values, np.float32)

    return TensorType(kind.name, *gguf.GGML_QUANT_SIZES[kind], read)


def write_rows(name: str, rows: Rows) -> NDArray[np.uint8]:
    """Returns the rows as GGUF's [channel, byte], in floats, q8_0, q4_0, q6_k or mxfp4."""
    if name not in SCHEMES:
        return np.ascontiguousarray(narrow(floats_of(rows), float_type(name))).view(np.uint8)
    _, codes, scales, factors = round_to(SCHEMES[name], rows)
    scale_bytes = np.ascontiguousarray(scales).view(np.uint8)
    if name == "q6_k":
        low, high = _join_fields(codes, 4, 64), _join_fields(codes >> np.uint8(4), 2, 32)
        fields = [low, high, factors.view(np.uint8), scale_bytes]
    else:
        fields = [
            scale_bytes,
            codes ^ np.uint8(128) if name == "q8_0" else _join_fields(codes, 4, 16),
        ]
    return np.concatenate(fields, axis=2).reshape(len(codes), -1)
