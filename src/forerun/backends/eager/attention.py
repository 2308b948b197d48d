"""Defines the reference attention and the choice of its positions, for one layer and its pages."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.backends.backend import BackendConfig
from forerun.backends.eager.kernels import Rows
from forerun.backends.eager.paired import Attention, Choice
from forerun.backends.eager.spaces import Arrays
from forerun.backends.step import Span
from forerun.graph.op import Tensor, cast

LARGEST_HALF = float(np.finfo(np.float16).max)


class _View(NamedTuple):
    """Holds what one span sees of the cache."""

    slots: Tensor  # of its sequence's positions, from the first that any of its rows sees
    visible: Tensor  # [row, slot]


class PagedAttention:
    """Holds one layer's KV cache. A call stores the step's keys and values, and attends."""

    def __init__(self, arrays: Arrays, config: BackendConfig, op: Attention) -> None:
        self._arrays, self._page_size = arrays, config.page_size
        self.scale, self._window, self._group = op.scale, op.cache.window, op.group
        self._is_causal, self._reach, self._cap = op.is_causal, op.reach, op.cap
        self._sinks = op.sinks and arrays.put(config.weights[op.sinks].view(np.float32))
        slots = config.num_pages[op.group] * config.page_size
        self._block_size, self._value_dim = op.block_size, op.cache.value_dim
        parts = 1 if op.cache.latent_dim else 2
        # [slot, key or value, head, feature]
        self.cache = arrays.empty_cache((slots, parts, op.cache.heads, op.cache.head_dim))
        arrays.held_bytes += self.cache.nbytes

    def __call__(
        self, rows: Rows, queries: Tensor, keys: Tensor, values: Tensor, blocks: Tensor = None
    ) -> Tensor:
        xp, (_, parts, heads, head_dim) = self._arrays.xp, self.cache.shape
        for original, copy in rows.page_copies(self._group):
            pages = self.cache.reshape(-1, self._page_size, parts, heads, head_dim)
            pages[copy] = pages[original]
        entries = cast(xp.stack([keys, values][:parts], axis=1), xp.float32)
        entries = cast(entries.clip(-LARGEST_HALF, LARGEST_HALF), xp.float16)
        entries = entries.reshape(-1, parts, heads, head_dim)
        key = self._arrays.name, self._group, self._is_causal, self._reach
        views = rows.once(key, lambda: [self._view(span) for span in rows.step.spans])
        results, begin = [], 0
        for span, (slots, visible) in zip(rows.step.spans, views, strict=True):
            end = begin + len(visible)
            self.cache[slots[begin - end :]] = entries[begin:end]
            if blocks is not None:
                visible = visible & self._in_blocks(span, np.array(blocks[begin:end].tolist(), int))
            seen = xp.moveaxis(self.cache[slots], 0, 2)
            by_head = queries[begin:end].reshape(end - begin, heads, -1, head_dim)
            grouped = xp.moveaxis(by_head, 0, 2)
            mixed = self.mix(grouped, seen[0], seen[-1][..., : self._value_dim], visible)
            results.append(xp.moveaxis(mixed, 2, 0).reshape(end - begin, -1))
            begin = end
        return cast(xp.concatenate(results), queries.dtype)

    def cache_parts(self, group: int | None, index: int) -> list[Tensor]:
        size = self._page_size
        return [self.cache[index * size :][:size]] if group == self._group else []

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Attends with queries [head, group, row, feature] over [head, slot, feature]."""
        xp = self._arrays.xp
        queries, keys, values = (cast(x, xp.float32) for x in (queries, keys, values))
        scores = queries @ keys[:, None].swapaxes(2, 3) * self.scale
        scores = xp.tanh(scores / self._cap) * self._cap if self._cap else scores
        scores = xp.where(visible, scores, -np.inf)
        peaks = xp.amax(scores, axis=3, keepdims=True)
        weights = xp.exp(scores - peaks)
        mass = weights.sum(axis=3, keepdims=True)
        if self._sinks is not None:
            mass = mass + xp.exp(self._sinks.reshape(len(keys), -1, 1, 1) - peaks)
        return weights @ values[:, None] / mass

    def _in_blocks(self, span: Span, ids: NDArray[np.int64]) -> Tensor:
        """Says which positions each row has chosen, or sees without choosing: [row, slot]."""
        size, (rows, count) = self._block_size, ids.shape
        blocks = np.arange(span.first_seen, span.start + rows) // size
        whole = (span.start + 1 + np.arange(rows)[:, None]) // size
        is_chosen = np.zeros((rows, blocks[-1] + 1), bool)
        np.put_along_axis(is_chosen, ids, True, axis=1)
        sees_all = whole - ceil_div(span.first_seen, size) <= count
        return self._arrays.put(is_chosen[:, blocks] | (blocks >= whole) | sees_all)

    def _view(self, span: Span) -> _View:
        end = span.start + len(span.tokens)
        window = self._window or end
        seen = np.arange(max(span.first_seen, span.start + 1 - window), end)
        slots = np.array(span.page_tables[self._group])[seen // self._page_size] * self._page_size
        distance = np.arange(span.start, end)[:, None] - seen
        sees_ahead = span.is_bidirectional and not self._is_causal
        visible = ((distance >= 0) | sees_ahead) & (distance < window)
        visible &= abs(distance) < (self._reach or end)
        return _View(self._arrays.put(slots + seen % self._page_size), self._arrays.put(visible))


class PagedChoice:
    """Holds one layer's pooled keys, on the host. A call stores the step's, and chooses blocks."""

    def __init__(self, arrays: Arrays, config: BackendConfig, op: Choice) -> None:
        self._arrays, self._op = arrays, op
        blocks = config.page_size // op.cache.pooling
        self.cache = np.zeros((config.num_pages[op.group], blocks, op.cache.head_dim), np.float32)

    def __call__(self, rows: Rows, *inputs: Tensor) -> Tensor:
        op, (_, per_page, dim), size = self._op, self.cache.shape, self._op.cache.pooling
        for original, copy in rows.page_copies(op.group):
            self.cache[copy] = self.cache[original]
        places = ((s, s.start + i) for s in rows.step.spans for i in range(len(s.tokens)))
        queries, keys = map(self._arrays.download, inputs)
        ids = np.zeros((len(keys), op.count), np.float32)
        for row, (span, position) in enumerate(places):
            whole = np.arange(ceil_div(span.first_seen, size), (position + 1) // size)
            pages, slots = np.array(span.page_tables[op.group])[whole // per_page], whole % per_page
            if (position + 1) % size == 0:
                self.cache[pages[-1:], slots[-1:]] = keys[row]
            if len(whole) > op.count:
                dots = self.cache[pages, slots] @ queries[row].reshape(-1, dim).T
                best = np.argsort(-dots.clip(min=0).sum(axis=1), kind="stable")
                ids[row] = np.sort(whole[best[: op.count]])
        return self._arrays.put(ids)

    def cache_parts(self, group: int | None, index: int) -> list[Tensor]:
        return [self.cache[index]] if group == self._op.group else []
