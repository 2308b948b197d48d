"""Places each layer's keys and values in the one array that a persistent kernel is given."""

from typing import NamedTuple

from forerun.backends.backend import BackendConfig
from forerun.graph.caches import KvCache
from forerun.layout import Cache


class CachePlacement(NamedTuple):
    """Holds each layer's place in the cache array, and the array's size."""

    records: dict[KvCache, Cache]
    size: int  # of the array, in words of 16 bits

    def in_group(self, group: int) -> dict[KvCache, Cache]:
        return {cache: record for cache, record in self.records.items() if record.group == group}


def place_caches(config: BackendConfig) -> CachePlacement:
    records, end = {}, 0
    for cache in sorted(config.graph.caches):
        group = config.graph.group_of(cache)
        pages = config.num_pages[group]
        records[cache] = Cache(end, group, pages, *cache[1:])
        end += pages * config.page_size * cache.position_bytes // 2
    return CachePlacement(records, end)
