"""Describes the caches that a graph keeps from step to step."""

from typing import NamedTuple


class KvCache(NamedTuple):
    """A KvCache describes one layer's keys and values, which are kept in pages as float16."""

    layer: int
    heads: int
    head_dim: int
    window: int = 0  # positions that a query sees, itself included; 0 for all

    @property
    def position_bytes(self) -> int:
        """Returns the bytes that one token takes. A head is padded to whole vectors."""
        return self.heads * 2 * (self.head_dim + -self.head_dim % 16) * 2


class CacheGroup(NamedTuple):
    """Groups caches that need a position equally long, and so share a pool and a page table."""

    window: int
    caches: tuple[KvCache, ...]

    @property
    def position_bytes(self) -> int:
        return sum(cache.position_bytes for cache in self.caches)

    def first_seen(self, position: int) -> int:
        """Returns the earliest position that a query at `position` attends to."""
        return max(0, position + 1 - self.window) if self.window else 0
