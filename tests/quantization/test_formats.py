import gguf
import ml_dtypes
import numpy as np
import pytest

from forerun.quantization.formats import FORMATS, matrix_bytes, pack_matrix, unpack_matrix


def round_trip(name, matrix):
    packed = pack_matrix(FORMATS[name], matrix)
    assert packed.size == matrix_bytes(FORMATS[name], *matrix.shape)
    return unpack_matrix(FORMATS[name], packed, *matrix.shape)


def weights(shape):
    matrix = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    matrix[0], matrix[1], matrix[2, ::7] = 0, -3, 1e3
    return matrix


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_blocks_are_those_of_gguf(name):
    matrix, kind = weights((45, 96)), gguf.GGMLQuantizationType[name.upper()]
    expected = gguf.dequantize(gguf.quantize(matrix, kind), kind)
    assert np.array_equal(round_trip(name, matrix), expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float32", np.float32), ("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)],
)
def test_floats(name, dtype):
    matrix = weights((45, 77))
    assert np.array_equal(round_trip(name, matrix), matrix.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", ["float16", "q8_0", "q4_0"])
def test_values_beyond_the_range(name):
    with pytest.raises(OverflowError):
        round_trip(name, np.full((32, 32), 1e20, np.float32))
