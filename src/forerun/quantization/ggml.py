"""Reads and writes GGUF's tensor types. The `gguf` package is the tests' oracle for most."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.quantization import ggml_blocks as blocks
from forerun.quantization.bit_fields import Bytes, join_fields
from forerun.quantization.blocks import SCHEMES, Rows, floats_of
from forerun.quantization.choice import FP8
from forerun.quantization.rounding import float_type, narrow, round_to


class TensorType(NamedTuple):
    name: str  # of the format that runs it
    unit_values: int
    unit_bytes: int
    read: Callable[[str, Bytes], Rows] | None  # None if its values cannot be decoded


def _read_floats(name: str, data: Bytes) -> Rows:
    values: Rows = data.reshape(len(data), -1).view(float_type(name)).astype(np.float32)
    return values


# By GGML's type number.
TYPES = {
    0: TensorType("float32", 1, 4, _read_floats),
    1: TensorType("float16", 1, 2, _read_floats),
    30: TensorType("bfloat16", 1, 2, _read_floats),
    2: TensorType("q4_0", 32, 18, blocks.read_small),
    3: TensorType("q4_1", 32, 20, blocks.read_small),
    6: TensorType("q5_0", 32, 22, blocks.read_small),
    7: TensorType("q5_1", 32, 24, blocks.read_small),
    8: TensorType("q8_0", 32, 34, blocks.read_small),
    10: TensorType("q2_k", 256, 84, blocks.read_q2_k),
    11: TensorType("q3_k", 256, 110, blocks.read_q3_k),
    12: TensorType("q4_k", 256, 144, blocks.read_with_minimum),
    13: TensorType("q5_k", 256, 176, blocks.read_with_minimum),
    14: TensorType("q6_k", 256, 210, blocks.read_q6_k),
    16: TensorType("iq2_xxs", 256, 66, blocks.read_xxs),
    17: TensorType("iq2_xs", 256, 74, blocks.read_iq2_xs),
    18: TensorType("iq3_xxs", 256, 98, blocks.read_xxs),
    19: TensorType("iq1_s", 256, 50, blocks.read_iq1_s),
    20: TensorType("iq4_nl", 32, 18, blocks.read_small),
    21: TensorType("iq3_s", 256, 110, blocks.read_iq3_s),
    22: TensorType("iq2_s", 256, 82, blocks.read_iq2_s),
    23: TensorType("iq4_xs", 256, 136, blocks.read_iq4_xs),
    29: TensorType("iq1_m", 256, 56, blocks.read_iq1_m),
    39: TensorType("mxfp4", 32, 17, blocks.read_mxfp4),
    40: TensorType("nvfp4", 64, 36, blocks.read_nvfp4),
    41: TensorType("q1_0", 128, 18, blocks.read_in_order),
    42: TensorType("q2_0", 64, 18, blocks.read_in_order),
    43: TensorType(FP8, 1, 1, lambda _, data: _read_floats("float8_e4m3fn", data)),
}
NUMBERS = {kind.name: number for number, kind in TYPES.items()}
# The `gguf` package may not know these. They are listed so that a refusal can name them.
OTHER_TYPES = {4: TensorType("MXFP4 in Ollama's first layout", 32, 17, None)}


@cache
def tensor_type(number: int) -> TensorType | None:
    """Returns the type of this number, or None if it is unknown.

    A type without a kernel is read through the `gguf` package, as floats, if that can decode it.
    """
    if number in TYPES:
        return TYPES[number]
    import gguf

    if number not in gguf.GGML_QUANT_SIZES:
        return OTHER_TYPES.get(number)
    kind = gguf.GGMLQuantizationType(number)
    values, size = gguf.GGML_QUANT_SIZES[kind]

    def read(_: str, data: Bytes) -> Rows:
        return np.asarray(gguf.dequantize(data.reshape(len(data), -1), kind), np.float32)

    try:
        read(kind.name, np.zeros((1, 1, size), np.uint8))
    except NotImplementedError:
        return TensorType(kind.name, values, size, None)
    return TensorType(kind.name, values, size, read)


def write_rows(name: str, rows: Rows) -> NDArray[np.uint8]:
    """Returns the rows as GGUF's [channel, byte], in floats, q8_0, q4_0, q6_k or mxfp4."""
    if name not in SCHEMES:
        return np.ascontiguousarray(narrow(floats_of(rows), float_type(name))).view(np.uint8)
    _, codes, scales, factors = round_to(SCHEMES[name], rows)
    scale_bytes = np.ascontiguousarray(scales).view(np.uint8)
    if name == "q6_k":
        low, high = join_fields(codes, 4, 64), join_fields(codes >> np.uint8(4), 2, 32)
        fields = [low, high, factors.view(np.uint8), scale_bytes]
    else:
        code_bytes = codes ^ np.uint8(128) if name == "q8_0" else join_fields(codes, 4, 16)
        fields = [scale_bytes, code_bytes]
    return np.concatenate(fields, axis=2).reshape(len(codes), -1)
