"""Loads and calls the devices that other packages register. docs/devices.md is the contract."""

from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import BackendConfig
from forerun.backends.eager.kernels import Rows
from forerun.backends.eager.paired import Attention, Gated
from forerun.config.devices import OP_NAMES, installed_plugins
from forerun.errors import check_int
from forerun.graph.op import Kernel, Op, Tensor
from forerun.graph.ops.elementwise import Add, Multiply
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.norm import RmsNorm
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import Embed
from forerun.graph.weights import Weight
from forerun.layout import ABSENT
from forerun.quantization.formats import FLOAT_FORMATS, unpack_matrix


class Device:
    """A Device is what a plug-in provides: its types, its ops, and copies to and from it."""

    dtypes: tuple[str, ...] = ("float32",)  # that it computes in, the preferred one first
    block_size: int = 1  # A page of the cache holds a multiple of this number of tokens.
    ops: Mapping[str, Callable[..., Any]] = MappingProxyType({})

    def upload(self, array: NDArray[np.float32], dtype: str) -> Any:
        """Returns a copy on the device, as one of its `dtypes`."""
        raise NotImplementedError

    def download(self, tensor: Any) -> NDArray[Any]:
        raise NotImplementedError


def load_plugin(name: str) -> Device:
    """Returns a plug-in's device. Raises, with the cause, if either is not there."""
    plugins = installed_plugins()
    if name not in plugins:
        known = ", ".join(plugins) or "none is installed"
        raise ValueError(f"no plug-in has the name {name!r} ({known})")
    try:
        device: Device = plugins[name].load()()
        check_int("its block_size", device.block_size, 1, 4096)
        if unknown := set(device.ops) - set(OP_NAMES):
            raise ValueError(f"its op {min(unknown)!r} is none of {', '.join(OP_NAMES)}")
        if not device.dtypes or set(device.dtypes) - set(FLOAT_FORMATS):
            raise ValueError(f"its dtypes must be some of {', '.join(FLOAT_FORMATS)}")
    except Exception as error:  # It is another package's code.
        raise ValueError(f"the device {name} cannot be used: {error}") from error
    return device


class PluginKernels:
    """Wraps a plug-in's device as both a set of kernels and their space."""

    def __init__(self, name: str, device: Device, config: BackendConfig, dtype: str) -> None:
        if dtype not in ("auto", *device.dtypes):
            raise ValueError(f"{name} computes in {' or '.join(device.dtypes)}, and not in {dtype}")
        self.name = self.label = name
        self.space, self.held_bytes = self, 0
        self._device, self._config = device, config
        self.dtype = device.dtypes[0] if dtype == "auto" else dtype
        self._weight = cache(self._uploaded)

    def upload(self, rows: NDArray[np.float32]) -> Tensor:
        return self._device.upload(np.ascontiguousarray(rows), self.dtype)

    def download(self, tensor: Tensor) -> NDArray[np.float32]:
        return np.asarray(self._device.download(tensor), np.float32)

    def bind(self, op: Op) -> Kernel | None:
        function = self._device.ops.get(op.custom_op)
        if function is None:
            return None
        match op:
            case Embed():
                table = self._weight(op.table)
                return lambda rows: function(table, rows.tokens)
            case RmsNorm(bias=None):
                norm_weight = self._weight(op.weight)
                return lambda _, x: function(x, norm_weight, op.epsilon)
            case Linear():
                weight, bias = self._weight(op.weight), op.bias and self._weight(op.bias)
                return lambda _, x: function(x, weight, bias)
            case Rope():
                return lambda _, x, angles: function(x, angles, op.head_dim)
            case Gated():
                return lambda _, gate, up: function(gate, up)
            case Add() | Multiply():
                return lambda _, x, y: function(type(op).__name__.lower(), x, y)
            case Attention(is_plain=True, is_causal=True, reach=0) if not op.cache.is_int8:
                return self._attention(function, op)
        return None

    def _attention(self, make_layer: Callable[..., Any], op: Attention) -> Kernel:
        heads, head_dim, window = op.cache.heads, op.cache.head_dim, op.cache.window
        shape = self._config.num_pages[op.group], self._config.page_size, heads, head_dim
        layer = make_layer(*shape, self.dtype)
        self._count(2 * int(np.prod(shape)))

        def attend(rows: Rows, *inputs: Tensor) -> Tensor:
            for original, copy in rows.page_copies(op.group):
                layer.copy_page(original, copy)
            spans = rows.once(("plug-in", op.group), lambda: _spans(rows, op.group))
            return layer.attend(*inputs, spans, op.scale, window)

        return attend

    def _uploaded(self, weight: Weight) -> Tensor:
        format, data = self._config.formats.get(weight), self._config.weights[weight]
        values = unpack_matrix(format, data, *weight.shape) if format else data.view(np.float32)
        self._count(values.size)
        return self.upload(values)

    def _count(self, values: int) -> None:
        self.held_bytes += values * (4 if self.dtype == "float32" else 2)


def _spans(rows: Rows, group: int) -> list[tuple[int, int, tuple[int, ...]]]:
    """Returns the spans as plug-ins take them.

    A plug-in may read a whole table and mask by the window. So in place of each freed page, it gets
    the first that is still there, whose values are finite.
    """
    spans = []
    for span in rows.step.spans:
        table = span.page_tables[group]
        freed = table.count(ABSENT)
        spans.append((span.start, len(span.tokens), (*[table[freed]] * freed, *table[freed:])))
    return spans
