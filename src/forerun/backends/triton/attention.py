"""Defines the tasks that use a layer's cache: float16 [key or value][head][slot][feature].

Positions are cut into segments at fixed absolute places. Each has a softmax of its own, and they
are merged in order, by one task or by the last of several. Keys and values are the left operands,
so a query is one column of each product, and its neighbours do not matter to it.
"""

import triton
import triton.language as tl

from forerun.backends.triton import records as r
from forerun.backends.triton.common import (
    condition,
    dot,
    field,
    is_last_to_arrive,
    load_vector,
    loop,
    number,
    pair_sum,
    row_field,
    row_of,
    vector_at,
)

LARGEST_HALF = r.constant(65504.0)
LOWEST = r.constant(-1e30)  # the peak of a query that has seen nothing. Infinity would make NaN.
PARTIAL_HEADER = r.constant(16)  # the floats before a partial's sums: its peak and its mass


@triton.jit
def _narrowed(x: tl.tensor) -> tl.tensor:
    return tl.where(
        x > LARGEST_HALF, LARGEST_HALF, tl.where(x < -LARGEST_HALF, -LARGEST_HALF, x)
    ).to(tl.float16)


@triton.jit
def _read_heads(
    record: tl.tensor,
    weights: tl.tensor,
    scratch: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    norm: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Returns [n, feature] heads, normed if the offset `norm` names a weight, and then turned."""
    features, half = tl.arange(0, HEADS.padded_size), field(record, r.TURNS + r.WIDTH) // 2
    half = half // HEADS.grain * HEADS.grain
    is_first = features < half
    pairs = tl.where(is_first, features, features - half)
    others = tl.where(is_first, features + half, pairs)
    turns = is_live[:, None] & (features < 2 * half)[None, :]
    is_own = is_live[:, None] & (features < HEADS.size)[None, :]
    own = tl.load(starts[:, None] + features[None, :], is_own, 0.0)
    partners = tl.load(starts[:, None] + others[None, :], turns, 0.0)
    if norm >= 0:
        factors = tl.rsqrt(pair_sum(own * own) / HEADS.size + number(record, r.EPSILON))[:, None]
        gains = vector_at(weights, norm)
        own = own * factors * tl.load(gains + features, features < HEADS.size, 0.0)[None, :]
        partners = partners * factors * tl.load(gains + others, features < 2 * half, 0.0)[None, :]
    angles = row_of(scratch, record + r.TURNS, rows)[:, None] + pairs[None, :]
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + half, turns, 0.0)
    return _narrowed(own * cos + tl.where(is_first[None, :], -partners, partners) * sin)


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
def _store_kv(
    record: tl.tensor,
    memory: tl.tuple,
    row_begin: tl.tensor,
    row_end: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    weights, scratch, step, cache, _ = memory
    rows = row_begin + tl.arange(0, 8)
    is_live, features = rows < row_end, tl.arange(0, HEADS.padded_size)[None, :]
    positions = tl.load(row_field(step, rows, r.POSITION), is_live, 0)
    tables = step + tl.load(row_field(step, rows, r.PAGES), is_live, 0)
    pages = step + tl.load(tables + field(record, r.CACHE_GROUP), is_live, 0)
    slots = _slots(pages, positions, is_live, HEADS)
    keys, values = _entries(cache, record, head, HEADS)
    starts, norm = (
        row_of(scratch, record + r.KEYS, rows) + head * HEADS.size,
        tl.load(record + r.GATE),
    )
    new_keys = _read_heads(record, weights, scratch, starts, rows, is_live, norm, HEADS)
    is_entry = is_live[:, None] & (features < HEADS.size)
    new_values = row_of(scratch, record + r.SECOND, rows)[:, None] + head * HEADS.size + features
    tl.store(keys + slots, new_keys, is_entry)
    tl.store(values + slots, _narrowed(tl.load(new_values, is_entry, 0.0)), is_entry)


@triton.jit
def _oldest_seen(record: tl.tensor, position: tl.tensor) -> tl.tensor:
    window = field(record, r.SIZE)
    return tl.maximum(position + 1 - tl.where(window > 0, window, r.ENDED), 0)


@triton.jit
def _attend_segment(
    record: tl.tensor,
    entries: tl.tuple,
    queries: tl.tensor,
    newest: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each query's peak, its mass, and its [feature, query] sums, over some positions.

    Slots outside those are never loaded, since they may hold NaN.
    """
    keys, values, pages = entries
    oldest, scale = _oldest_seen(record, newest)[None, :], number(record, r.SCALAR)
    is_feature = (tl.arange(0, HEADS.padded_size) < HEADS.size)[None, :]
    peaks = tl.full((HEADS.queries,), LOWEST, tl.float32)
    masses = tl.zeros((r.CHUNK // 16, 8, HEADS.queries), tl.float32)
    sums = tl.zeros((HEADS.padded_size, HEADS.queries), tl.float32)
    for chunk in loop(begin // r.CHUNK, tl.cdiv(end, r.CHUNK), num_stages=HEADS.stages):
        positions = chunk * r.CHUNK + tl.arange(0, r.CHUNK)
        is_stored = (positions >= begin) & (positions < end)
        slots, is_entry = (
            _slots(pages, positions, is_stored, HEADS),
            is_stored[:, None] & is_feature,
        )
        scores = dot(tl.load(keys + slots, is_entry, 0.0), tl.trans(queries)) * scale
        is_seen = (positions[:, None] >= oldest) & (positions[:, None] <= newest[None, :])
        scores = tl.where(is_seen, scores, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 0))
        shares = tl.exp(scores - new_peaks[None, :]).to(tl.float16)
        kept, peaks = tl.exp(peaks - new_peaks)[None, :], new_peaks
        # Positions that are 8 apart lie in one thread.
        pairs = tl.reshape(shares.to(tl.float32), (r.CHUNK // 16, 2, 8, HEADS.queries))
        masses = masses * kept[None, :, :] + tl.sum(pairs, 1)
        sums = dot(tl.trans(tl.load(values + slots, is_entry, 0.0)), shares, sums * kept)
    return peaks, pair_sum(tl.trans(tl.reshape(masses, (r.CHUNK // 2, HEADS.queries)))), sums


@triton.jit
def _merged(total: tl.tuple, partial: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peaks = tl.maximum(total[0], partial[0])
    kept, added = tl.exp(total[0] - peaks), tl.exp(partial[0] - peaks)
    masses = total[1] * kept + partial[1] * added
    return peaks, masses, total[2] * kept[None, :] + partial[2] * added[None, :]


@triton.jit
def _attend(
    record: tl.tensor,
    memory: tl.tuple,
    row: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    share: tl.tuple,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Attends with one KV head's queries of `count` rows of one sequence. Only the small tile
    shares that among parts, which take the segments in turn.
    """
    weights, scratch, step, cache, partials = memory
    lanes, features = tl.arange(0, HEADS.queries), tl.arange(0, HEADS.padded_size)[:, None]
    rows, heads = row + lanes // HEADS.group, head * HEADS.group + lanes % HEADS.group
    is_query, position = lanes < count * HEADS.group, tl.load(row_field(step, row, r.POSITION))
    begin, end = _oldest_seen(record, position), position + count
    first, last = begin // HEADS.segment, (end - 1) // HEADS.segment
    part, parts = (0, 1) if TILE.is_large else (share[0], tl.minimum(share[1], last + 1 - first))
    starts, norm = row_of(scratch, record + r.INPUT, rows), tl.load(record + r.NORM_WEIGHT)
    starts += heads * HEADS.size
    queries = _read_heads(record, weights, scratch, starts, rows, is_query, norm, HEADS)
    tables = step + tl.load(row_field(step, row, r.PAGES))
    keys, values = _entries(cache, record, head, HEADS)
    entries = keys, values, step + tl.load(tables + field(record, r.CACHE_GROUP))
    newest = tl.where(is_query, position + lanes // HEADS.group, -1)
    sinks = load_vector(weights, record + r.WEIGHT, heads, HEADS.number * HEADS.group, LOWEST)
    sums = tl.zeros((HEADS.padded_size, HEADS.queries), tl.float32)
    total = sinks, tl.where(sinks > LOWEST, 1.0, 0.0), sums
    size: tl.constexpr = PARTIAL_HEADER + HEADS.padded_size
    places = (row * (HEADS.number * HEADS.group) + heads) * tl.load(step + r.SEGMENTS)
    places = partials + places * size

    segment = first + part
    while condition(segment <= last, disable_licm=True):
        lower, upper = segment * HEADS.segment, (segment + 1) * HEADS.segment
        lower, upper = tl.maximum(lower, begin), tl.minimum(upper, end)
        partial = _attend_segment(record, entries, queries, newest, lower, upper, HEADS)
        if parts == 1:
            total = _merged(total, partial)
        else:
            own = places + (segment - first) * size
            tl.store(own, partial[0], is_query)
            tl.store(own + 1, partial[1], is_query)
            tl.store(own[None, :] + PARTIAL_HEADER + features, partial[2], is_query[None, :])
        segment += parts
    is_whole = parts == 1
    if parts > 1:
        is_whole = is_last_to_arrive(share[2], parts)
        for index in loop(0, tl.where(is_whole, last + 1 - first, 0), loop_unroll_factor=4):
            own = places + index * size
            sums = tl.load(own[None, :] + PARTIAL_HEADER + features, is_query[None, :], 0.0)
            total = _merged(
                total, (tl.load(own, is_query, 0.0), tl.load(own + 1, is_query, 0.0), sums)
            )
    if is_whole:
        outputs = (row_of(scratch, record + r.OUTPUT, rows) + heads * HEADS.size)[
            None, :
        ] + features
        tl.store(outputs, total[2] / total[1][None, :], is_query[None, :] & (features < HEADS.size))


@triton.jit
def run(
    record: tl.tensor,
    memory: tl.tuple,
    row: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    share: tl.tuple,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Runs a task of STORE_KV or ATTEND. In a plan for one row, ATTEND stores that row's keys too.

    In the large tile, the parts take the sequences of the task's rows in turn.
    """
    step, attends = memory[2], field(record, r.OPCODE) == r.ATTEND
    part, parts, _ = share
    position = tl.load(row_field(step, row, r.POSITION))
    later = position // HEADS.segment - _oldest_seen(record, position) // HEADS.segment
    if (field(record, r.KEYS + r.WIDTH) > 0) & (
        part == later % parts
    ):  # It reads the last segment.
        _store_kv(record, memory, row, end, head, HEADS)
        tl.debug_barrier()
    if not TILE.is_large:
        if attends & (part <= later):
            _attend(record, memory, row, 1, head, share, HEADS, TILE)
    else:
        turn = 0
        while condition(attends & (row < end), disable_licm=True):
            rows = row + tl.arange(0, HEADS.queries)
            tables = tl.load(row_field(step, rows, r.PAGES), rows < end, -1)
            count = tl.sum((tables == tl.load(row_field(step, row, r.PAGES))).to(tl.int32))
            if turn % parts == part:
                _attend(record, memory, row, count, head, share, HEADS, TILE)
            row, turn = row + count, turn + 1
