import gguf
import ggufs
import ml_dtypes
import numpy as np
import pytest

from forerun import native
from forerun.backends.backend import BackendConfig
from forerun.backends.cpu import CpuBackend
from forerun.backends.step import Span, Step
from forerun.graph.graph import Graph
from forerun.graph.ops.rows import Embed, Select
from forerun.graph.weights import Weight
from forerun.quantization.blocks import SCHEMES, floats_of, is_finite
from forerun.quantization.formats import FORMATS, matrix_bytes, pack_matrix, unpack_matrix
from forerun.quantization.ggml import NUMBERS, TYPES, write_rows

WRITTEN = ["q8_0", "q4_0", "q6_k"]


def round_trip(name, rows):
    shape = floats_of(rows).shape
    packed = pack_matrix(FORMATS[name], rows)
    assert packed.size == matrix_bytes(FORMATS[name], *shape)
    return unpack_matrix(FORMATS[name], packed, *shape)


def decoded_by_the_kernels(name, rows):
    table = Weight("table", floats_of(rows).shape)
    graph, count = Graph({"logits": Select(Embed(table))}), table.shape[0]
    packed = {table: pack_matrix(FORMATS[name], rows)}
    backend = CpuBackend(BackendConfig(graph, {table: FORMATS[name]}, packed, (), 64, 64, 1))
    return backend.run(Step((Span(tuple(range(count)), 0, (), count),), ["logits"])).logits


def weights(shape):
    matrix = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    matrix[0], matrix[1], matrix[2, ::7] = 0, -3, 1e3
    return matrix


@pytest.mark.parametrize("isa", native.core().supported_isas())
@pytest.mark.parametrize("name", [name for name in SCHEMES if name in NUMBERS])
def test_blocks_decode_exactly_as_in_the_gguf_package(name, isa, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", isa)
    data, kind = ggufs.random_blocks(name, (45, 768)), TYPES[NUMBERS[name]]
    expected = ggufs.dequantize(data, name)
    blocks = kind.read(name, data.reshape(45, -1, kind.unit_bytes))
    assert np.array_equal(round_trip(name, blocks), expected)
    assert np.array_equal(decoded_by_the_kernels(name, blocks), expected)
    assert (
        matrix_bytes(FORMATS[name], 64, 768)
        <= (1.22 if name[:3] in ("iq2", "iq3") else 1.04) * 64 * data.shape[1]
    )


@pytest.mark.parametrize("name", WRITTEN)
def test_written_blocks_are_those_that_run(name):
    matrix, kind = weights((45, 512)), gguf.GGMLQuantizationType(NUMBERS[name])
    assert np.array_equal(gguf.dequantize(write_rows(name, matrix), kind), round_trip(name, matrix))


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_searched_scales_beat_plain_rounding(name):
    matrix, kind = weights((200, 512))[3:], gguf.GGMLQuantizationType(NUMBERS[name])
    plain = gguf.dequantize(gguf.quantize(matrix, kind), kind)
    assert np.mean((round_trip(name, matrix) - matrix) ** 2) < 0.95 * np.mean((plain - matrix) ** 2)


@pytest.mark.parametrize("name", WRITTEN)
def test_every_instruction_set_rounds_alike(name, monkeypatch):
    matrix, results = weights((45, 512)), set()
    for isa in native.core().supported_isas():
        monkeypatch.setenv("FORERUN_ISA", isa)
        results.add(write_rows(name, matrix).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float32", np.float32), ("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)],
)
def test_floats(name, dtype):
    matrix = weights((45, 77))
    assert np.array_equal(round_trip(name, matrix), matrix.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", ["float16", *WRITTEN])
def test_values_beyond_the_range(name):
    with pytest.raises(OverflowError):
        round_trip(name, np.full((32, 32), 1e20, np.float32))


@pytest.mark.parametrize("name", [name for name in SCHEMES if name in NUMBERS])
def test_any_bytes_are_refused_or_decode_as_in_the_gguf_package(name):
    kind, rng = TYPES[NUMBERS[name]], np.random.default_rng(1)
    for fill in [0, 127, 128, 255, *[None] * 40]:
        data = rng.integers(0, 256, (1, 256 // kind.unit_values, kind.unit_bytes), np.uint8)
        data[:] = data if fill is None else fill
        with np.errstate(all="ignore"):
            blocks = kind.read(name, data)
            expected = ggufs.dequantize(data.reshape(1, -1), name)
        if not is_finite(blocks):
            assert name in ("mxfp4", "nvfp4") or not np.isfinite(expected).all()
        elif name not in ("mxfp4", "nvfp4"):  # At the ends of their scales, the package differs.
            assert np.array_equal(decoded_by_the_kernels(name, blocks), expected)
