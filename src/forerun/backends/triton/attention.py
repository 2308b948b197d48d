"""Defines the tasks that use a layer's cache: float16 [key or value][head][slot][feature]."""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import field, number, row_field, row_of

LARGEST_HALF = r.constant(65504.0)


@triton.jit
def _narrowed(x: tl.tensor) -> tl.tensor:
    return tl.where(
        x > LARGEST_HALF, LARGEST_HALF, tl.where(x < -LARGEST_HALF, -LARGEST_HALF, x)
    ).to(tl.float16)


@triton.jit
def _rotated(
    heads: tl.tensor, angles: tl.tensor, half: tl.tensor, is_live: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """Returns turned heads, from their starts [n, 1] and their angles'. With none, `half` is 0."""
    features = tl.arange(0, HEADS.padded_size)[None, :]
    is_first, turns = features < half, is_live & (features < 2 * half)
    pairs = tl.where(is_first, features, features - half)
    cos, sin = tl.load(angles + pairs, turns, 1.0), tl.load(angles + half + pairs, turns, 0.0)
    own = tl.load(heads + features, is_live & (features < HEADS.size), 0.0)
    partners = tl.load(heads + tl.where(is_first, features + half, pairs), turns, 0.0)
    return own * cos + tl.where(is_first, -partners, partners) * sin


@triton.jit
def _slots(
    pages: tl.tensor, positions: tl.tensor, is_live: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """Returns [n, feature] offsets within one head's keys or values."""
    page = tl.load(pages + positions // HEADS.page_size, is_live, 0).to(tl.int64)
    slots = page * HEADS.page_size + positions % HEADS.page_size
    return slots[:, None] * HEADS.size + tl.arange(0, HEADS.padded_size)[None, :]


@triton.jit
def _entries(
    cache: tl.tensor, record: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the starts of a head's keys and of its values."""
    length = tl.multiple_of(tl.load(record + r.CACHE_SLOTS), 16) * HEADS.size
    keys = cache + tl.multiple_of(tl.load(record + r.CACHE), 16) + head * length
    return keys, keys + HEADS.number * length


@triton.jit
def store_kv(
    record: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    row_begin: tl.tensor,
    row_end: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    rows = row_begin + tl.arange(0, 8)
    is_live, features = rows < row_end, tl.arange(0, HEADS.padded_size)[None, :]
    positions = tl.load(row_field(step, rows, r.POSITION), is_live, 0)
    tables = step + tl.load(row_field(step, rows, r.PAGES), is_live, 0)
    pages = step + tl.load(tables + field(record, r.CACHE_GROUP), is_live, 0)
    slots = _slots(pages, positions, is_live, HEADS)
    keys, values = _entries(cache, record, head, HEADS)
    new_keys = _rotated(
        row_of(scratch, record + r.INPUT, rows)[:, None] + head * HEADS.size,
        row_of(scratch, record + r.TURNS, rows)[:, None],
        field(record, r.TURNS + r.WIDTH) // 2,
        is_live[:, None],
        HEADS,
    )
    is_entry = is_live[:, None] & (features < HEADS.size)
    new_values = row_of(scratch, record + r.SECOND, rows)[:, None] + head * HEADS.size + features
    tl.store(keys + slots, _narrowed(new_keys), is_entry)
    tl.store(values + slots, _narrowed(tl.load(new_values, is_entry, 0.0)), is_entry)


@triton.jit
def attend(
    record: tl.tensor,
    scratch: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """Attends with one row's query heads for one KV head, over chunks that begin at fixed
    positions. Slots that it must not see are never loaded, since they may hold NaN.
    """
    members, features = tl.arange(0, HEADS.padded_group)[:, None], tl.arange(0, HEADS.padded_size)
    columns = (head * HEADS.group + members) * HEADS.size
    queries = _rotated(
        row_of(scratch, record + r.INPUT, row) + columns,
        row_of(scratch, record + r.TURNS, row) + 0 * members,
        field(record, r.TURNS + r.WIDTH) // 2,
        members < HEADS.group,
        HEADS,
    )
    queries, scale = _narrowed(queries), number(record, r.SCALAR)
    keys, values = _entries(cache, record, head, HEADS)
    position, window = tl.load(row_field(step, row, r.POSITION)), field(record, r.SIZE)
    tables = step + tl.load(row_field(step, row, r.PAGES))
    pages = step + tl.load(tables + field(record, r.CACHE_GROUP))
    oldest = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)

    peaks = tl.full((HEADS.padded_group,), -float("inf"), tl.float32)
    totals = tl.zeros((HEADS.padded_group,), tl.float32)
    mixed = tl.zeros((HEADS.padded_group, HEADS.padded_size), tl.float32)
    first = oldest // HEADS.chunk * HEADS.chunk
    while first <= position:
        positions = first + tl.arange(0, HEADS.chunk)
        is_seen = (positions >= oldest) & (positions <= position)
        slots = _slots(pages, positions, is_seen, HEADS)
        is_entry = is_seen[:, None] & (features < HEADS.size)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys + slots, is_entry, 0.0))) * scale
        scores = tl.where(is_seen[None, :], scores, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        shares, kept = tl.exp(scores - new_peaks[:, None]).to(tl.float16), tl.exp(peaks - new_peaks)
        totals = totals * kept + tl.sum(shares.to(tl.float32), 1)
        mixed = tl.dot(shares, tl.load(values + slots, is_entry, 0.0), mixed * kept[:, None])
        peaks = new_peaks
        first += HEADS.chunk
    outputs = row_of(scratch, record + r.OUTPUT, row) + columns + features[None, :]
    is_output = (members < HEADS.group) & (features < HEADS.size)[None, :]
    tl.store(outputs, mixed / totals[:, None], is_output)
