"""Checks each op of a plug-in against the reference, in each of its types, on awkward shapes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from forerun.backends.backend import BackendConfig
from forerun.backends.eager.kernels import Rows
from forerun.backends.eager.paired import Attention, Gated
from forerun.backends.eager.plugin import Device, PluginKernels
from forerun.backends.eager.reference import Reference
from forerun.backends.eager.spaces import HOST
from forerun.backends.step import PageCopy, Span, Step
from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Add, Multiply
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.norm import RmsNorm
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import Embed, Input
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.quantization.formats import FORMATS, pack_matrix

# These bound the largest difference, divided by the largest value.
TOLERANCES = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 5e-2}
SHAPES = KvCache(0, 2, 20), KvCache(0, 3, 64)
VOCABULARY, GROUP = 101, 3


class Finding(NamedTuple):
    """A Finding is the result of checking one op in one type."""

    op: str
    dtype: str
    error: float
    fault: str  # empty if it passed


def _cases(cache: KvCache) -> Iterator[Op]:
    size, kv_width = cache.head_dim, cache.heads * cache.head_dim
    width = GROUP * kv_width
    x, y, matrix = Input("x", width), Input("y", width), Weight("matrix", (VOCABULARY, width))
    yield Embed(matrix)
    yield Linear(x, matrix)
    yield Linear(x, matrix, Weight("bias", (VOCABULARY,)))
    yield from (RmsNorm(x, Weight("norm", (count,)), 0.1) for count in (width, size))
    yield from (Rope(x, Input("angles", turned), size) for turned in (size, size // 2))
    yield from (Gated(x, y, each) for each in (Activation.SILU, Activation.GELU_TANH))
    yield from (Add(x, y), Multiply(x, y))
    keys, values = Input("keys", kv_width), Input("values", kv_width)
    for window in (0, 7):
        yield Attention(x, keys, values, cache._replace(window=window), 0, size**-0.5)


def _steps(page: int) -> Iterator[Step]:
    """Yields a prompt that passes a page's end, a mixed batch, then one token on a copied page."""
    tokens = tuple(7 * index % VOCABULARY for index in range(page + 3))
    yield Step((Span(tokens, 0, [[3, 1]], 0),))
    yield Step((Span(tokens[:5], 0, [[0]], 0), Span((5, 100), len(tokens), [[3, 1]], 0)))
    yield Step((Span((9,), len(tokens) + 2, [[3, 2]], 0),), page_copies=[PageCopy(0, 1, 2)])


def _error(name: str, device: Device, dtype: str, op: Op, page: int) -> float:
    generator, format = np.random.default_rng(0), FORMATS["float32"]
    values = {w: generator.standard_normal(w.shape, np.float32) for w in op.weights()}
    formats = {weight: format for weight in values if len(weight.shape) == 2}
    weights = {
        w: pack_matrix(format, each) if w in formats else each.view(np.uint8)
        for w, each in values.items()
    }
    config = BackendConfig(Graph({"result": op}), formats, weights, (4,), page, 2 * page, 1)
    plugin = PluginKernels(name, device, config, dtype)
    theirs, ours = plugin.bind(op), Reference(HOST, config).bind(op)
    assert theirs and ours
    errors = []
    for rows in map(Rows, _steps(page)):
        shapes = [(len(rows.tokens), source.width) for source in op.inputs().values()]
        inputs = [generator.standard_normal(shape, np.float32) for shape in shapes]
        uploaded = list(map(plugin.upload, inputs))
        inputs = [plugin.download(each).copy() for each in uploaded]
        found, expected = plugin.download(theirs(rows, *uploaded)), ours(rows, *inputs)
        if found.shape != expected.shape:
            raise ValueError(f"the result has the shape {found.shape}, not {expected.shape}")
        if not all(map(np.array_equal, inputs, map(plugin.download, uploaded))):
            raise ValueError("it changed an input")
        errors.append(np.abs(found - expected).max() / np.abs(expected).max())
    return float(np.max(errors))


def check(name: str, device: Device) -> Iterator[Finding]:
    page = int(np.lcm(16, device.block_size))
    for op_name in device.ops:
        cases = [op for cache in SHAPES for op in _cases(cache) if op.custom_op == op_name]
        for dtype in device.dtypes:
            try:
                error = float(np.max([_error(name, device, dtype, op, page) for op in cases]))
                fault = "" if error <= TOLERANCES[dtype] else f"over {TOLERANCES[dtype]:g}"
            except Exception as raised:  # It is another package's code.
                error, fault = np.nan, f"{type(raised).__name__}: {raised}"
            yield Finding(op_name, dtype, error, fault)
