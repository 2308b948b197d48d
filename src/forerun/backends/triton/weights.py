"""Lays out weights in the GPU's memory, and reads a tile of them in the kernel.

A matrix is panels of 32 channels, padded with zeros to whole tiles. A panel is [input][channel]
values or codes. Of every 128 inputs of 4 bits, the first 64 are the low nibbles and the rest the
high ones. A quantized panel goes on with [group][channel] scales, and then any minima. Other codes,
and those from a codebook, take a byte, and a scale's factors are multiplied out, so no value
changes.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch.nn import functional

from forerun.backends.pytorch import to_device
from forerun.backends.step import BackendConfig
from forerun.backends.triton import records as r
from forerun.backends.triton.records import Kind
from forerun.graph.weights import Operand, Weight
from forerun.layout import ABSENT, PANEL_CHANNELS, Header
from forerun.quantization.formats import BlockFormat, Format, panel_bytes

WIDEST_TILE, DEPTH = 64, int(r.DEPTH)
ALIGNMENT = 128
VALUES_AT_ONCE = 1 << 24
STORAGE_BITS = 32, 16, 16, 8, 4


def kind_of(format: Format, columns: int) -> Kind:
    if not isinstance(format, BlockFormat):
        return Kind(int(getattr(r, format.name.upper())), columns)
    scheme = format.scheme
    storage = r.NIBBLES if scheme.bits == 4 and scheme.codebook == ABSENT else r.BYTES
    is_wide = scheme.header != Header.HALVES
    return Kind(int(storage), columns, scheme.group_values, scheme.zero_point, is_wide)


def _panel_size(kind: Kind) -> int:
    depth = kind.columns + -kind.columns % DEPTH
    group_bytes = (4 if kind.has_wide_scales else 2) * (1 if kind.zero_point else 2)
    scales = depth // kind.group * group_bytes if kind.group else 0
    return PANEL_CHANNELS * (depth * STORAGE_BITS[kind.storage] // 8 + scales)


def size_of(format: Format, channels: int, columns: int) -> int:
    panels = (channels + -channels % WIDEST_TILE) // PANEL_CHANNELS
    return panels * _panel_size(kind_of(format, columns))


def place(operands: Iterable[Operand], config: BackendConfig) -> list[int]:
    """Returns the offset of each, and then the size of all."""
    offsets = [0]
    for operand in operands:
        if not isinstance(operand, Weight):
            size = 4 * len(operand)
        elif operand in config.formats:
            size = size_of(config.formats[operand], *operand.shape)
        else:
            size = 4 * operand.shape[0]
        offsets.append(offsets[-1] + size + -size % ALIGNMENT)
    return offsets


def upload(operands: list[Operand], config: BackendConfig, device: str) -> Any:
    offsets = place(operands, config)
    memory = torch.zeros(offsets[-1] + ALIGNMENT, dtype=torch.uint8, device=device)
    for operand, at in zip(operands, offsets, strict=False):
        if isinstance(operand, Weight) and operand in config.formats:
            format, columns = config.formats[operand], operand.shape[1]
            panels = config.weights[operand].reshape(-1, panel_bytes(format, columns))
            step = max(1, VALUES_AT_ONCE // (PANEL_CHANNELS * columns))
            pieces: Iterable[Any] = (
                _repacked(format, columns, to_device(panels[first : first + step], device))
                for first in range(0, len(panels), step)
            )
        elif isinstance(operand, Weight):
            pieces = [to_device(config.weights[operand], device)]
        else:
            pieces = [to_device(np.array(operand, np.float32).view(np.uint8), device)]
        for piece in pieces:
            memory[at : at + len(piece)] = piece
            at += len(piece)
    return memory


def _repacked(format: Format, columns: int, panels: Any) -> Any:
    kind, depth = kind_of(format, columns), columns + -columns % DEPTH

    def by_panel(field: Any, length: int) -> Any:
        """Rearranges [channel, ...] into [panel, length, channel]."""
        flat = field.reshape(len(panels), PANEL_CHANNELS, -1)
        return functional.pad(flat, (0, length - flat.shape[2])).transpose(1, 2).contiguous()

    if not isinstance(format, BlockFormat):
        fields = [by_panel(format.unpack(panels, torch).to(getattr(torch, format.name)), depth)]
    else:
        blocks = format.blocks(panels, torch)
        codes = by_panel(blocks.plain_codes(torch), depth)
        if kind.storage == int(r.NIBBLES):
            low, high = codes.reshape(len(panels), -1, 2, DEPTH // 2, PANEL_CHANNELS).unbind(2)
            codes = low | high << 4
        scales: Any = blocks.group_scales(torch)
        scales = scales if kind.has_wide_scales else scales.half()
        fields = [codes, *(by_panel(each, depth // kind.group) for each in scales.unbind(3))]
    flat = [field.reshape(len(panels), -1).view(torch.uint8) for field in fields]
    return torch.cat(flat, dim=1).reshape(-1)


@triton.jit
def vector_at(weights: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return (weights + tl.multiple_of(offset, 16)).to(tl.pointer_type(tl.float32))


@triton.jit
def read(
    matrix: tl.tensor, channels: tl.tensor, first: tl.tensor, HALF: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """Returns [64 inputs, channel]: one half of the 128 inputs from `first` on."""
    depth: tl.constexpr = (KIND.columns + r.DEPTH - 1) // r.DEPTH * r.DEPTH
    panels, lanes = (channels // r.PANEL).to(tl.int64)[None, :], (channels % r.PANEL)[None, :]
    inputs = tl.arange(0, r.HALF)[:, None]
    if KIND.group == 0:
        if KIND.storage == r.FLOAT32:
            start = matrix.to(tl.pointer_type(tl.float32))
        elif KIND.storage == r.FLOAT16:
            start = matrix.to(tl.pointer_type(tl.float16))
        else:
            start = matrix.to(tl.pointer_type(tl.bfloat16))
        values = tl.load(
            start + (panels * depth + first + HALF * r.HALF + inputs) * r.PANEL + lanes
        )
    else:
        lines: tl.constexpr = depth // 2 if KIND.storage == r.NIBBLES else depth
        groups: tl.constexpr = depth // KIND.group
        scale_lines: tl.constexpr = groups if KIND.zero_point else 2 * groups
        size: tl.constexpr = lines + scale_lines * (4 if KIND.has_wide_scales else 2)
        start = matrix + panels * (size * r.PANEL)
        if KIND.storage == r.NIBBLES:
            codes = tl.load(start + (first // 2 + inputs) * r.PANEL + lanes) >> (4 * HALF) & 15
        else:
            codes = tl.load(start + (first + HALF * r.HALF + inputs) * r.PANEL + lanes)
        if KIND.has_wide_scales:
            scales = (start + lines * r.PANEL).to(tl.pointer_type(tl.float32))
        else:
            scales = (start + lines * r.PANEL).to(tl.pointer_type(tl.float16))
        count: tl.constexpr = r.HALF // KIND.group
        own = (first + HALF * r.HALF) // KIND.group + tl.arange(0, count)[:, None]
        scales += own * r.PANEL + lanes
        grouped = tl.reshape(codes, (count, KIND.group, channels.shape[0])).to(tl.float32)
        grouped = (grouped - KIND.zero_point) * tl.load(scales).to(tl.float32)[:, None, :]
        if KIND.zero_point == 0:
            grouped += tl.load(scales + groups * r.PANEL).to(tl.float32)[:, None, :]
        values = tl.reshape(grouped, (r.HALF, channels.shape[0]))
    return values
