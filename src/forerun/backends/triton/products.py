"""Defines the tasks that read matrices.

Weights are the left operand, 64 channels at a time, so that both tiles use one matrix instruction.
A matrix with few channels has its inputs cut into splits, at points that depend on it alone. Each
split is summed from zero, and their sums are added in order, by one task or by the last of several.
"""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import (
    activated,
    condition,
    dot,
    field,
    inverse_rms,
    is_last_to_arrive,
    load_vector,
    loop,
    number,
    row_field,
    row_of,
    to_bfloat16,
    vector_at,
    whole_lines,
    widened,
)
from forerun.backends.triton.weights import integers, read_floats, read_scales, read_words


@triton.jit
def _dot(
    left: tl.tensor, x: tl.tensor, sums: tl.tensor, KIND: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Adds [channel, input] times [row, input] to [channel, row]."""
    if KIND.storage == r.FLOAT32:
        return dot(left, tl.trans(x), sums, input_precision="ieee" if TILE.is_amd else "tf32x3")
    elif KIND.storage == r.FLOAT16:
        # TF32 holds these weights exactly, and activations that are beyond float16's range.
        return dot(left.to(tl.float32), tl.trans(x), sums, input_precision="tf32")
    else:
        return dot(left, tl.trans(x), sums)


@triton.jit
def _activations(
    source: tl.tuple, first: tl.tensor, SIZE: tl.constexpr, KIND: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Returns [row, input]. The small tile norms and rounds them as `rowwise.pack` would."""
    starts, readable, width, factors, norm_weight = source
    columns = first + tl.arange(0, SIZE)
    is_there = (columns[None, :] if KIND.is_ragged else 0) < readable[:, None]
    x = tl.load(starts[:, None] + columns[None, :], is_there, 0.0)
    if not TILE.is_large:
        if KIND.is_normed:
            if KIND.is_ragged:
                gains = tl.load(norm_weight + columns, columns < whole_lines(width), 0.0)
            else:
                gains = tl.load(norm_weight + columns)
            x = x * factors[:, None] * gains[None, :]
        if KIND.is_ragged:
            x = tl.where(columns[None, :] < width, x, 0.0)
        if KIND.storage >= r.BFLOAT16:
            x = to_bfloat16(x)
    return x


@triton.jit
def _add_step(
    sums: tl.tensor,
    source: tl.tuple,
    matrix: tl.tensor,
    index: tl.tensor,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Adds the product with one step of a matrix. No weight is rounded: each group's integers are
    multiplied, and their sums are scaled.
    """
    starts, first = matrix + index * KIND.step_bytes, index * KIND.step
    lanes = tl.arange(0, KIND.channels) % r.PANEL
    if KIND.group == 0:
        x = _activations(source, first, KIND.step, KIND, TILE)
        sums = _dot(read_floats(starts, lanes, KIND), x, sums, KIND, TILE)
    else:
        words, zeros = read_words(starts, lanes, KIND), tl.zeros_like(sums)
        for group in tl.static_range(4):
            x = _activations(source, first + group * KIND.group, KIND.group, KIND, TILE)
            values = integers(words, group, KIND, not TILE.is_amd)
            scales = tl.broadcast_to(read_scales(starts, lanes, group, KIND)[:, None], sums.shape)
            sums = tl.fma(_dot(values, x, zeros, KIND, TILE), scales, sums)
            if KIND.zero_point == 0:
                totals = _dot(tl.full(values.shape, 1, values.dtype), x, zeros, KIND, TILE)
                minima = read_scales(starts, lanes, 4 + group, KIND)[:, None]
                sums = tl.fma(totals, tl.broadcast_to(minima, sums.shape), sums)
    return sums


@triton.jit
def _sum_split(
    record: tl.tensor,
    weights: tl.tensor,
    source: tl.tuple,
    panels: tl.tensor,
    split: tl.tensor,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns one split's sums for the weight, and for any gate. `panels` are offsets in bytes."""
    matrix = weights + tl.multiple_of(tl.load(record + r.WEIGHT), 16) + panels
    gate = weights + tl.multiple_of(tl.load(record + r.GATE), 16) + panels
    size = field(record, r.SPLIT_COLUMNS) // KIND.step
    end = tl.minimum((split + 1) * size, tl.cdiv(field(record, r.COLUMNS), KIND.step))
    sums = tl.zeros((KIND.channels, TILE.rows), tl.float32)
    gates = tl.zeros((KIND.channels, TILE.rows), tl.float32)
    for index in loop(split * size, end, num_stages=KIND.stages):
        sums = _add_step(sums, source, matrix, index, KIND, TILE)
        if KIND.is_gated:
            gates = _add_step(gates, source, gate, index, KIND, TILE)
    return sums, gates


@triton.jit
def _source(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    choices: tl.tensor,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Returns what `_activations` needs to read some rows."""
    starts, width = row_of(scratch, record + r.INPUT, rows), field(record, r.COLUMNS)
    if TILE.is_large and KIND.storage >= r.BFLOAT16:
        starts = starts.to(tl.pointer_type(tl.bfloat16))
    if KIND.is_routed:  # A wider input has a part for each of a row's experts.
        starts += choices * tl.where(
            field(record, r.INPUT + r.WIDTH) > width, whole_lines(width), 0
        )
    sizes, factors = tl.where(is_live, width, 0), tl.zeros(rows.shape, tl.float32)
    if KIND.is_normed:
        factors = inverse_rms(starts, sizes, width, number(record, r.EPSILON))
    readable = tl.where(is_live, whole_lines(width), 0)
    return starts, readable, width, factors, vector_at(weights, tl.load(record + r.NORM_WEIGHT))


@triton.jit
def _added_splits(
    record: tl.tensor,
    places: tl.tensor,
    channels: tl.tensor,
    is_live: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Adds up the sums that the splits' tasks have left behind the rows' results."""
    sums, stride = tl.zeros(places.shape, tl.float32), whole_lines(field(record, r.CHANNELS))
    for split in loop(0, field(record, r.SPLITS), loop_unroll_factor=1 if TILE.is_large else 4):
        is_there = (channels < stride)[:, None] & is_live[None, :]
        sums += tl.load(places + (split + 1) * stride, is_there, 0.0)
    return sums


@triton.jit
def _finish(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    sums: tl.tensor,
    gates: tl.tensor,
    place: tl.tuple,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Does all that is fused after the product, and stores it with zeros up to a whole line."""
    rows, is_live, choices, expert, channels = place
    width = field(record, r.CHANNELS)
    first = expert * width
    sums += load_vector(weights, record + r.BIAS, first + channels, first + width, 0.0)[:, None]
    if KIND.is_gated:
        sums *= activated(gates, field(record, r.ACTIVATION))
    residuals = row_of(scratch, record + r.SECOND, rows)[None, :] + channels[:, None]
    has_residual = (channels < whole_lines(field(record, r.SECOND + r.WIDTH)))[:, None]
    sums = sums * number(record, r.SCALAR) + tl.load(
        residuals, has_residual & is_live[None, :], 0.0
    )
    sums = tl.where((channels < width)[:, None], sums, 0.0)
    starts = row_of(scratch, record + r.OUTPUT, rows)[None, :]
    columns = (choices * whole_lines(width))[None, :] + channels[:, None]
    is_output = (channels < whole_lines(width))[:, None] & is_live[None, :]
    if TILE.is_large and field(record, r.IS_STAGED) > 0:
        tl.store(starts.to(tl.pointer_type(tl.bfloat16)) + columns, to_bfloat16(sums), is_output)
    else:
        tl.store(starts + columns, sums, is_output)


@triton.jit
def product(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    choices: tl.tensor,
    expert: tl.tensor,
    channel: tl.tensor,
    share: tl.tuple,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes one tile: some rows, times the channels from `channel` on of one expert or matrix.

    `share` is the task's part, the number of parts, and their counter. A lone part sums all splits.
    """
    part, parts, arrivals = share
    channels = whole_lines(channel) + tl.arange(0, KIND.channels)
    count = tl.cdiv(field(record, r.CHANNELS), r.PANEL)
    panels = channel // r.PANEL
    if KIND.channels > r.PANEL:
        panels = tl.minimum(channels // r.PANEL, count - 1)
    panels = (expert * count + panels) * tl.multiple_of(tl.load(record + r.PANEL_BYTES), 16)
    source = _source(record, weights, scratch, rows, is_live, choices, KIND, TILE)
    place = rows, is_live, choices, expert, channels
    if KIND.is_gated or KIND.is_routed:
        sums, gates = _sum_split(record, weights, source, panels, part, KIND, TILE)
        _finish(record, weights, scratch, sums, gates, place, KIND, TILE)
    else:
        sums, split = tl.zeros((KIND.channels, TILE.rows), tl.float32), part
        while condition(split < field(record, r.SPLITS), disable_licm=True):
            sums += _sum_split(record, weights, source, panels, split, KIND, TILE)[0]
            split += parts
        is_whole = parts == 1
        if parts > 1:
            stride = whole_lines(field(record, r.CHANNELS))
            places = row_of(scratch, record + r.OUTPUT, rows)[None, :] + channels[:, None]
            is_there = (channels < stride)[:, None] & is_live[None, :]
            tl.store(places + (part + 1) * stride, sums, is_there)
            is_whole = is_last_to_arrive(arrivals, parts)
            if is_whole:
                sums = _added_splits(record, places, channels, is_live, TILE)
        if is_whole:
            _finish(record, weights, scratch, sums, sums, place, KIND, TILE)


@triton.jit
def prefetch(record: tl.tensor, weights: tl.tensor, task: tl.tensor) -> None:
    """Has an NVIDIA GPU fetch the start of a product's weights into its second cache level."""
    panel = tl.load(record + r.PANEL_BYTES)
    size = panel // tl.load(task + r.PARTS)
    first = tl.load(task + r.COLUMN_BEGIN) // r.PANEL * panel + tl.load(task + r.PART) * size
    matrix, gate = tl.load(record + r.WEIGHT), tl.load(record + r.GATE)
    lines = tl.arange(0, 512)
    # Without a gate, all of the lines are the weight's.
    offsets = tl.minimum(tl.where(gate >= 0, lines % 256, lines) * 128, size - 1)
    places = (
        weights + first + tl.where(tl.where(lines >= 256, gate, -1) >= 0, gate, matrix) + offsets
    )
    instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l", [places.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def embed(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    row_begin: tl.tensor,
    row_end: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    rows = row_begin + tl.arange(0, 16)
    tokens = tl.load(row_field(step, rows, r.TOKEN), rows < row_end, 0)
    panels = tokens // r.PANEL * tl.multiple_of(tl.load(record + r.PANEL_BYTES), 16)
    table, lanes = (
        weights + tl.multiple_of(tl.load(record + r.WEIGHT), 16) + panels,
        tokens % r.PANEL,
    )
    outputs = row_of(scratch, record + r.OUTPUT, rows)[:, None]
    widths = tl.where(rows < row_end, whole_lines(field(record, r.COLUMNS)), 0)[:, None]
    for index in loop(0, tl.cdiv(field(record, r.COLUMNS), KIND.step), loop_unroll_factor=4):
        starts = table + index * KIND.step_bytes
        if KIND.group == 0:
            columns = (index * KIND.step + tl.arange(0, KIND.step))[None, :]
            tl.store(outputs + columns, widened(read_floats(starts, lanes, KIND)), columns < widths)
        else:
            words = read_words(starts, lanes, KIND)
            for group in tl.static_range(4):
                values = widened(integers(words, group, KIND, False))
                values *= read_scales(starts, lanes, group, KIND)[:, None]
                if KIND.zero_point == 0:
                    values += read_scales(starts, lanes, 4 + group, KIND)[:, None]
                first = index * KIND.step + group * KIND.group
                columns = (first + tl.arange(0, KIND.group))[None, :]
                tl.store(outputs + columns, values, columns < widths)
