"""Describes the caches that a graph keeps from step to step."""

from typing import NamedTuple

from forerun.arithmetic import ceil_div
from forerun.layout import BLOCK_VALUES


class KvCache(NamedTuple):
    """A KvCache describes one layer's keys and values, which are kept in pages."""

    layer: int
    heads: int
    head_dim: int
    window: int = 0  # positions that a query sees, itself included; 0 for all
    is_int8: bool = False  # with a float32 scale for each block of features, and not float16
    latent_dim: int = 0  # If not 0, it has no values: so many first features of a key serve.
    pooling: int = 0  # If not 0, it has only a float32 key for each block of so many positions.

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def padded_dim(self) -> int:
        """Returns the size of a head in whole vectors."""
        return self.head_dim + -self.head_dim % 16

    @property
    def position_bytes(self) -> int:
        padded, blocks = self.padded_dim, ceil_div(self.head_dim, BLOCK_VALUES)
        if self.pooling:
            return 4 * padded // self.pooling
        parts = 1 if self.latent_dim else 2
        return self.heads * parts * (padded + 4 * blocks if self.is_int8 else 2 * padded)


class CacheGroup(NamedTuple):
    """Groups caches that need a position equally long, and so share a pool and a page table."""

    window: int
    caches: tuple[KvCache, ...]
    drafter_bytes: int = 0  # of a position, which count when the pools are sized

    @property
    def position_bytes(self) -> int:
        return self.drafter_bytes + sum(cache.position_bytes for cache in self.caches)

    def first_seen(self, position: int) -> int:
        """Returns the earliest position that a query at `position` attends to."""
        return max(0, position + 1 - self.window) if self.window else 0
