"""Reads the matrices that AWQ, GPTQ, compressed-tensors, ModelOpt and FP8 checkpoints hold.

A checkpoint may mix formats, so each matrix's own tensors decide how it is read. The scales of
activations and of the KV cache are not used, since neither is rounded to so few bits here.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.checkpoints.file_array import FileArray
from forerun.checkpoints.quantization_config import weight_schemes
from forerun.errors import ModelError
from forerun.layout import BLOCK_VALUES
from forerun.model_config import ModelConfig
from forerun.quantization.bit_fields import fields
from forerun.quantization.blocks import SCHEMES, Blocks, Rows
from forerun.quantization.choice import FP8
from forerun.quantization.rounding import narrow

# A quantized matrix `x.weight` may be stored under one of these names, and have the rest beside it.
PACKED_ENDINGS = ("qweight", "weight_packed")
COMPANIONS = [".qzeros", ".scales", ".g_idx", "_g_idx", "_shape", "_zero_point"]
COMPANIONS += ["_scale", "_scale_inv", "_scale_2", *PACKED_ENDINGS]
INPUT_FACTORS = ("pre_quant_scale", "smooth_scale")  # These would be a part of each product.
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of eight outputs
IRREGULAR = "integers in scattered or small groups"  # No kernel reads these.
Array = NDArray[Any]


class Quantized(NamedTuple):
    """A Quantized is one matrix, with a reader of a slice of its rows."""

    format: str
    read: Callable[[slice], Rows]
    # Act-order scatters the groups. This is the same matrix, with its columns in `order`.
    sorted: "Quantized | None" = None
    order: Array | None = None


class Module(NamedTuple):
    """A Module is the tensors of one matrix, which `find` gives by the ends of their names."""

    name: str  # for messages
    shape: tuple[int, int]  # [outputs, inputs]
    find: Callable[[str], FileArray | None]
    settings: ModelConfig  # the checkpoint's quantization_config
    has_scaled_peers: bool  # Some matrix of the checkpoint has a weight_scale.

    def tensor(self, ending: str, kind: str, *shapes: tuple[int, ...]) -> Array:
        """Reads a small tensor, which must be as `stored` says."""
        return self.stored(ending, kind, *shapes).read()

    def stored(self, ending: str, kind: str, *shapes: tuple[int, ...]) -> FileArray:
        """Finds a tensor whose type's name has `kind` in it. A size of 0 in a shape is any."""
        tensor = self.find(ending)
        if tensor is None:
            raise ModelError(f"{self.name}.{ending} is missing")
        fits = (
            len(shape) == len(tensor.shape)
            and all(size in (0, own) and own for size, own in zip(shape, tensor.shape, strict=True))
            for shape in shapes
        )
        if kind not in tensor.dtype.name or not any(fits):
            raise self.error(f"{ending} is {tensor.dtype.name} {list(tensor.shape)}")
        return tensor

    def error(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.name}.{problem}, which does not fit a quantized matrix of {list(self.shape)}"
        )


def quantized(module: Module) -> Quantized | None:
    """Returns the matrix of a module, or None if that is plain floats."""
    if ending := next((each for each in INPUT_FACTORS if module.find(each) is not None), None):
        raise ModelError(f"{module.name}.{ending} scales the inputs, which is not supported")
    if (words := module.find("qweight")) is not None:
        return (_awq if words.shape[:1] == module.shape[1:] else _gptq)(module)
    if (words := module.find("weight_packed")) is not None:
        return _fp4(module, "weight_packed") if words.dtype == np.uint8 else _packed(module)
    weight = module.find("weight")
    if weight is not None and weight.dtype == np.uint8:
        return _fp4(module, "weight")
    if weight is not None and weight.dtype == np.int8:
        return _int8(module)
    return _fp8(module) if weight is not None and "float8" in weight.dtype.name else None


@contextmanager
def _unchecked() -> Iterator[None]:
    """Lets values overflow, since those that are not finite are refused later, by name."""
    with np.errstate(all="ignore"):
        yield


def _later(tensor: FileArray) -> Callable[[], Array]:
    """Returns a function that reads a tensor at its first call, which a warm start never makes."""
    read, lock = cache(tensor.read), threading.Lock()

    def values() -> Array:
        with lock:
            return read()

    return values


class _Scales(NamedTuple):
    """Holds a matrix's scales, which `read` gives as [output, group]."""

    shape: tuple[int, int]
    read: Callable[[], Array]


def _group_scales(module: Module) -> _Scales:
    """Returns the scales of AWQ and GPTQ, which are stored as [group, output]."""
    stored = module.stored("scales", "float", (0, module.shape[0]))
    values = _later(stored)
    return _Scales((module.shape[0], len(stored)), lambda: values().T)


def _unpacked(words: Array, bits: int) -> NDArray[np.uint8]:
    """Returns the integers that lie along the rows of a matrix, from the lowest bits on."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits != 3:
        return fields(data[:, None], bits, 1)[:, 0]
    triples = np.unpackbits(data, axis=1, bitorder="little").reshape(len(data), -1, 3)
    return np.packbits(triples, axis=2, bitorder="little")[..., 0]


def _group_size(module: Module, groups: int) -> int:
    """Returns the inputs of a group. The last group may be short, so the config is asked first."""
    inputs = module.shape[1]
    stated = module.settings.get("group_size", module.settings.get("q_group_size"))
    if isinstance(stated, int) and stated > 0 and ceil_div(inputs, stated) == groups:
        return stated
    if inputs % groups:
        raise module.error(f"scales has {groups} groups")
    return inputs // groups


def _integers(
    module: Module,
    bits: int,
    codes_of: Callable[[slice], Array],
    scales: _Scales,
    zeros: Array | int,
    groups: Array | None = None,
) -> Quantized:
    """Returns scale * (code - zero). Those are [output, group], and `groups` has each input's."""
    inputs, size = module.shape[1], _group_size(module, scales.shape[1])
    regular = np.arange(inputs) // size
    if groups is None or (groups == -1).all():
        groups = regular
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise module.error("g_idx names a group that has no scale")
    name = "q8_0" if bits == 8 else "q4_0"
    if np.any(zeros != SCHEMES[name].zero_point):
        name = IRREGULAR if bits == 8 else "uint4"
    all_zeros = np.broadcast_to(zeros, scales.shape)

    @_unchecked()
    def floats(rows: slice) -> Rows:
        steps = codes_of(rows)[:, :inputs].astype(np.float32) - all_zeros[rows][:, groups]
        own = scales.read()[rows][:, groups].astype(np.float32)
        values: Rows = (steps * own).astype(np.float32)
        return values

    def blocks(rows: slice, order: Array | slice = slice(inputs)) -> Rows:
        own, codes = regular[::BLOCK_VALUES], codes_of(rows)[:, order]
        codes = np.pad(codes, [(0, 0), (0, -inputs % BLOCK_VALUES)])
        factors = all_zeros[rows][:, own, None][..., : SCHEMES[name].num_factors].astype(np.int8)
        halves = narrow(scales.read()[rows][:, own, None].astype(np.float32), np.float16)
        return Blocks(SCHEMES[name], codes.reshape(len(codes), len(own), -1), halves, factors)

    order = np.argsort(groups, kind="stable")
    if name == IRREGULAR or (size % BLOCK_VALUES and size < inputs):
        return Quantized(IRREGULAR, floats)
    if np.array_equal(groups, regular):
        return Quantized(name, blocks)
    if np.array_equal(groups[order], regular):
        return Quantized(IRREGULAR, floats, Quantized(name, lambda r: blocks(r, order)), order)
    return Quantized(IRREGULAR, floats)


def _groups_of(module: Module, ending: str, is_needed: bool = False) -> Array | None:
    is_there = is_needed or module.find(ending) is not None
    return module.tensor(ending, "int", module.shape[1:]) if is_there else None


def _has_zeros(module: Module) -> bool:
    """Says whether a matrix has zero points, or must have them as no scheme is symmetric."""
    is_symmetric = [each.get("symmetric", True) for each in weight_schemes(module.settings)]
    is_asymmetric = bool(is_symmetric) and not any(is_symmetric)
    return is_asymmetric or module.find("weight_zero_point") is not None


def _awq(module: Module) -> Quantized:
    """Reads [input, output / 8] words, whose nibbles are out of order."""
    outputs, inputs = module.shape
    stored = module.stored("qweight", "int32", (inputs, ceil_div(outputs, 8)))
    words, scales = _later(stored), _group_scales(module)

    def by_output(words: Array, rows: slice) -> Array:
        own = words[:, rows.start // 8 : ceil_div(rows.stop, 8)]
        nibbles = _unpacked(own, 4).reshape(*own.shape, 8)[..., AWQ_ORDER]
        return nibbles.reshape(len(own), -1).T[rows.start % 8 :][: rows.stop - rows.start]

    zeros = module.tensor("qzeros", "int32", (scales.shape[1], stored.shape[1]))
    zeros = by_output(zeros, slice(0, outputs))
    return _integers(module, 4, lambda rows: by_output(words(), rows), scales, zeros)


def _gptq(module: Module) -> Quantized:
    """Reads [input * bits / 32, output] words. Zeros have 1 taken off, except in version 2."""
    outputs, inputs = module.shape
    shapes = {(inputs * b // 32, outputs): b for b in (2, 3, 4, 8) if inputs * b % 32 == 0}
    stored = module.stored("qweight", "int32", *shapes)
    bits, words, scales = shapes[len(stored), outputs], _later(stored), _group_scales(module)
    zeros = module.tensor("qzeros", "int32", (scales.shape[1], ceil_div(outputs * bits, 32)))
    version = module.settings.get("checkpoint_format", module.settings.get("format"))
    if version != "gptq_v2" and bits != 3:  # Whole words were lowered, so a zero of 0 borrowed.
        zeros = zeros.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    zeros = _unpacked(zeros, bits).T[:outputs].astype(np.int16)
    if version != "gptq_v2" and bits == 3:
        zeros = (zeros + 1) % 8
    is_scattered = module.settings.get("desc_act") and not module.settings.get("static_groups")
    groups = _groups_of(module, "g_idx", bool(is_scattered) and scales.shape[1] > 1)
    return _integers(
        module, bits, lambda rows: _unpacked(words()[:, rows].T, bits), scales, zeros, groups
    )


def _channel_scales(module: Module) -> _Scales:
    """Returns compressed-tensors' [output, group] scales, which may be one for all."""
    outputs = module.shape[0]
    stored = module.stored("weight_scale", "float", (outputs, 0), (outputs,), (1, 1), (1,), ())
    groups, values = stored.shape[1] if len(stored.shape) == 2 else 1, _later(stored)
    shape = outputs, groups
    return _Scales(shape, lambda: np.broadcast_to(values().reshape(-1, groups), shape))


def _packed(module: Module) -> Quantized:
    """Reads compressed-tensors' [output, input * bits / 32] words. Zeros are packed by output."""
    outputs, inputs = module.shape
    shapes = {(outputs, ceil_div(inputs * bits, 32)): bits for bits in (2, 8, 4)}
    words, scales = module.stored("weight_packed", "int32", *shapes), _channel_scales(module)
    bits = shapes[outputs, words.shape[1]]
    zeros: Array | int = 1 << bits - 1
    if (stored := module.find("weight_zero_point")) is not None and stored.dtype == np.int8:
        zeros = module.tensor("weight_zero_point", "int8", scales.shape).astype(np.int16) + zeros
    elif _has_zeros(module):
        shape = ceil_div(outputs * bits, 32), scales.shape[1]
        zeros = _unpacked(module.tensor("weight_zero_point", "int32", shape).T, bits).T[:outputs]
    groups = _groups_of(module, "weight_g_idx")
    return _integers(module, bits, lambda r: _unpacked(words[r], bits), scales, zeros, groups)


def _int8(module: Module) -> Quantized:
    """Reads compressed-tensors' signed bytes."""
    codes = module.stored("weight", "int8", module.shape)
    scales, zeros = _channel_scales(module), np.array(128, np.int16)
    if _has_zeros(module):
        zeros = zeros + module.tensor("weight_zero_point", "int", scales.shape, (1,), ())
    groups = _groups_of(module, "weight_g_idx")
    return _integers(
        module, 8, lambda rows: codes[rows].view(np.uint8) ^ 128, scales, zeros, groups
    )


def paired_fp4(name: str, pairs: Array, scales: Array) -> Blocks:
    """Returns MXFP4, or NVFP4 without its tensor's scale. A byte holds two neighbours."""
    blocks = len(pairs), -1
    codes = fields(pairs.reshape(*blocks, BLOCK_VALUES // 2), 4, 1)
    own = np.ascontiguousarray(scales).view(np.uint8).reshape(*codes.shape[:2], -1)
    if name == "mxfp4":
        return Blocks(SCHEMES[name], codes, own, own[..., :0].view(np.int8))
    return Blocks(SCHEMES[name], codes, np.ones_like(own[..., :1], np.float32), own.view(np.int8))


def _fp4(module: Module, ending: str) -> Quantized:
    """Reads MXFP4, or NVFP4 with ModelOpt's multiplier or compressed-tensors' divisor."""
    outputs, inputs = module.shape
    pairs = module.stored(ending, "uint8", (outputs, inputs // 2))
    if inputs % BLOCK_VALUES:
        raise module.error(f"{ending} is not whole blocks of {BLOCK_VALUES}")
    if module.stored("weight_scale", "8", (outputs, 0)).shape[1] == inputs // 32:
        exponents = module.stored("weight_scale", "uint8", (outputs, 0))
        return Quantized("mxfp4", lambda rows: paired_fp4("mxfp4", pairs[rows], exponents[rows]))
    factors = module.stored("weight_scale", "e4m3", (outputs, inputs // 16))
    own = "weight_scale_2" if ending == "weight" else "weight_global_scale"
    with _unchecked():
        scale: Array = module.tensor(own, "float", (), (1,)).astype(np.float32).reshape(())
        scale = scale if ending == "weight" else 1 / scale

    def read(rows: slice) -> Rows:
        blocks = paired_fp4("nvfp4", pairs[rows], factors[rows])
        return blocks._replace(scales=blocks.scales * scale)

    return Quantized("nvfp4", read)


def _fp8(module: Module) -> Quantized:
    """Reads floats with a multiplier for the tensor, for each row, or for each tile."""
    weight = module.stored("weight", "float8", module.shape)
    ending = "weight_scale" if module.find("weight_scale_inv") is None else "weight_scale_inv"
    scales: Array = np.ones(1, np.float32)
    if (found := module.find(ending)) is not None and found.dtype == np.uint8:
        raise ModelError(f"{module.name} is MXFP8, which is not supported")
    if module.settings.values or module.has_scaled_peers:  # Or else it was simply cast.
        scales = module.tensor(ending, "float", (), (0,), (0, 0), (0, 1, 0, 1)).astype(np.float32)
    scales = scales.reshape(len(np.atleast_1d(scales)), -1)
    stated = _tile_sizes(module.settings.values)

    def owners(axis: int) -> Array:
        length, count = module.shape[axis], scales.shape[axis]
        sizes = [*(each[axis] for each in stated), 0 if length % count else length // count, 128]
        fitting = [each for each in sizes if each > 0 and ceil_div(length, each) == count]
        if not fitting:
            raise module.error(f"{ending} has the shape {list(scales.shape)}")
        result: Array = np.arange(length) // fitting[0]
        return result

    by_row, by_column = owners(0), owners(1)

    @_unchecked()
    def read(rows: slice) -> Rows:
        values: Rows = weight[rows].astype(np.float32) * scales[by_row[rows]][:, by_column]
        return values

    return Quantized(FP8, read)


def _tile_sizes(settings: object) -> list[list[int]]:
    """Returns each size of tile that a quantization_config names, however deep."""
    found = []
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if key not in ("weight_block_size", "block_structure"):
            found += _tile_sizes(value)
        elif isinstance(value, list) and [*map(type, value)] == [int, int]:
            found.append(value)
    return found
