"""Lays out weights in the GPU's memory, and reads them in the kernel.

A matrix is panels of 64 channels, and a panel is steps of inputs, all padded with zeros. A step of
floats is [channel][64 inputs].

A quantized step has four groups of inputs. It begins with [channel][input of a group] words of 16
bits, whose nibbles are the codes of the four groups. Wider codes, and those from a codebook, have
a second such plane for their high nibbles. Then come [word][channel] words of 32 bits, with the
scales and then any minima, in float32 or as pairs of float16. A scale's factors are multiplied out,
so no value changes.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch.nn import functional

from forerun.arithmetic import ceil_div
from forerun.backends.backend import BackendConfig
from forerun.backends.pytorch import to_device
from forerun.backends.triton import records as r
from forerun.backends.triton.common import IS_INTERPRETED, widened
from forerun.backends.triton.records import Kind
from forerun.graph.weights import Operand, Weight
from forerun.layout import PANEL_CHANNELS, Header
from forerun.quantization.formats import BlockFormat, Format, panel_bytes

PANEL = int(r.PANEL)
WHOLE_STEPS = 128  # inputs, in every format
ALIGNMENT = 128
VALUES_AT_ONCE = 1 << 24


def kind_of(format: Format) -> Kind:
    if not isinstance(format, BlockFormat):
        size = PANEL * int(r.FLOAT_STEP) * getattr(torch, format.name).itemsize
        return Kind(int(getattr(r, format.name.upper())), step_bytes=size)
    scheme = format.scheme
    planes = 1 if scheme.value_bits <= 4 else 2
    group, is_wide = scheme.group_values, scheme.header != Header.HALVES
    size = PANEL * (2 * planes * group + (16 if is_wide else 8) * (1 + scheme.has_minimum))
    storage = int(r.NIBBLES if planes == 1 else r.BYTES)
    return Kind(storage, group, scheme.zero_point, is_wide, 4 * group, size)


def panel_size(format: Format, columns: int) -> int:
    kind = kind_of(format)
    return (columns + -columns % WHOLE_STEPS) // kind.step * kind.step_bytes


def size_of(format: Format, channels: int, columns: int) -> int:
    return ceil_div(channels, PANEL) * panel_size(format, columns)


def place(operands: Iterable[Operand], config: BackendConfig) -> tuple[dict[Operand, int], int]:
    """Returns the offset of each, and the size of all. Experts lie one after another."""
    offsets, end = {}, 0
    for operand in operands:
        if not isinstance(operand, Weight):
            size = 4 * len(operand)
        elif operand in config.formats:
            size = size_of(config.formats[operand], *operand.shape) * len(operand.parts())
        else:
            size = 4 * operand.num_values
        offsets[operand], end = end, end + size + -size % ALIGNMENT
    return offsets, end + ALIGNMENT


def upload(operands: Iterable[Operand], config: BackendConfig, device: str) -> Any:
    offsets, size = place(operands, config)
    memory = torch.zeros(size, dtype=torch.uint8, device=device)
    for operand, at in offsets.items():
        for piece in _pieces(operand, config, device):
            memory[at : at + len(piece)] = piece
            at += len(piece)
    return memory


def _pieces(operand: Operand, config: BackendConfig, device: str) -> Iterable[Any]:
    if not isinstance(operand, Weight):
        yield to_device(np.array(operand, np.float32).view(np.uint8), device)
    elif format := config.formats.get(operand):
        columns = operand.shape[1]
        count = 2 * max(1, VALUES_AT_ONCE // (PANEL * columns))  # of the host's panels
        shape = len(operand.parts()), -1, panel_bytes(format, columns)
        for panels in config.weights[operand].reshape(shape):
            for first in range(0, len(panels), count):
                yield _repacked(format, columns, to_device(panels[first : first + count], device))
    else:
        yield to_device(config.weights[operand], device)


def _repacked(format: Format, columns: int, panels: Any) -> Any:
    kind, channels = kind_of(format), len(panels) * PANEL_CHANNELS
    steps = (columns + -columns % WHOLE_STEPS) // kind.step

    def by_step(field: Any, length: int) -> Any:
        """Rearranges [channel, ...] into [panel, step, channel, length]."""
        flat = field.reshape(channels, -1)
        flat = functional.pad(flat, (0, steps * length - flat.shape[1], 0, -channels % PANEL))
        return flat.reshape(-1, PANEL, steps, length).transpose(1, 2).contiguous()

    if not isinstance(format, BlockFormat):
        fields = [by_step(format.unpack(panels, torch).to(getattr(torch, format.name)), kind.step)]
    else:
        blocks = format.blocks(panels, torch)
        codes = by_step(blocks.plain_codes(torch), kind.step).unflatten(3, (4, -1))
        fields = []
        for plane in [codes] if kind.storage == int(r.NIBBLES) else [codes & 15, codes >> 4]:
            a, b, c, d = plane.unbind(3)
            fields.append(torch.stack([a | b << 4, c | d << 4], dim=4))
        scales: Any = blocks.group_scales(torch)
        for each in (scales if kind.has_wide_scales else scales.half()).unbind(3):
            fields.append(by_step(each, 4).view(torch.int32).transpose(2, 3).contiguous())
    return torch.cat([field.flatten(2).view(torch.uint8) for field in fields], dim=2).reshape(-1)


@triton.jit
def read_floats(starts: tl.tensor, lanes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Returns [channel, input]. Each channel has its step's start, and its lane in its panel."""
    if KIND.storage == r.FLOAT32:
        values = starts.to(tl.pointer_type(tl.float32))
    elif KIND.storage == r.FLOAT16:
        values = starts.to(tl.pointer_type(tl.float16))
    else:
        values = starts.to(tl.pointer_type(tl.bfloat16))
    return tl.load((values + lanes * r.FLOAT_STEP)[:, None] + tl.arange(0, r.FLOAT_STEP)[None, :])


@triton.jit
def read_words(
    starts: tl.tensor, lanes: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the planes of a step's low and high nibbles, or twice its only plane."""
    words = starts.to(tl.pointer_type(tl.uint16)) + lanes * KIND.group
    places = words[:, None] + tl.arange(0, KIND.group)[None, :]
    low = tl.load(places)
    return low, tl.load(places + r.PANEL * KIND.group) if KIND.storage == r.BYTES else low


@triton.constexpr_function
def _two_nibbles(group: int, bits: int) -> str:
    """Returns `_nibbles`' shift, AND and OR as PTX for two words. Triton takes one at a time."""
    return f"shr.b32 $0, $1, {4 * group}; lop3.b32 $0, $0, 0xF000F, {bits * 0x10001}, 0xEA;"


@triton.jit
def _nibbles(
    words: tl.tensor,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    LESS: tl.constexpr,
    HAS_PTX: tl.constexpr,
) -> tl.tensor:
    """Puts nibbles in the low bits of a bfloat16, and takes `LESS` off that. It is exact, and takes
    less than a conversion from integers.
    """
    if HAS_PTX and not IS_INTERPRETED:
        ptx: tl.constexpr = _two_nibbles(GROUP, BITS)
        values = tl.inline_asm_elementwise(ptx, "=r,r", [words], tl.bfloat16, True, 2)
    else:
        values = (words >> 4 * GROUP & 15 | BITS).to(tl.bfloat16, bitcast=True)
    if IS_INTERPRETED:  # It has no arithmetic in bfloat16.
        values = widened(values)
    return values - LESS


@triton.jit
def integers(
    words: tl.tuple, GROUP: tl.constexpr, KIND: tl.constexpr, HAS_PTX: tl.constexpr
) -> tl.tensor:
    """Returns one group's codes less the zero point, as floats."""
    # These bits make 128 + the nibble, and 2048 + 16 * the nibble.
    values = _nibbles(words[0], GROUP, 0x4300, 128 + KIND.zero_point % 16, HAS_PTX)
    if KIND.storage == r.BYTES:
        values += _nibbles(words[1], GROUP, 0x4500, 2048 + KIND.zero_point // 16 * 16, HAS_PTX)
    return values


@triton.jit
def read_scales(
    starts: tl.tensor, lanes: tl.tensor, INDEX: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """Returns each channel's scale of a group or, from the index 4 on, its minimum."""
    codes: tl.constexpr = r.PANEL * KIND.group * (4 if KIND.storage == r.BYTES else 2)
    words = (starts + codes).to(tl.pointer_type(tl.uint32)) + lanes
    if KIND.has_wide_scales:
        return tl.load(words + INDEX * r.PANEL).to(tl.float32, bitcast=True)
    else:
        half = tl.load(words + INDEX // 2 * r.PANEL) >> 16 * (INDEX % 2)
        return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
