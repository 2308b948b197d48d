"""Defines the ops that write keys and values to a cache, and those that read one.

They are apart, so that a layer can attend over another's cache. Plug-ins do both in one call, so
the eager backend pairs them, and their reference is in backends/eager/attention.py.
"""

from dataclasses import dataclass, replace
from typing import Any

from forerun.arithmetic import ceil_div
from forerun.graph.caches import KvCache
from forerun.graph.op import Call, Narrow, Op, RowUse, shares
from forerun.graph.weights import Range, Weight
from forerun.layout import Opcode


@dataclass(eq=False)
class StoreKv(Op):
    """Stores the step's keys and values, and stands for the cache once they are in it."""

    keys: Op
    values: Op  # A latent cache does not store them, since each key begins with its value.
    cache: KvCache
    angles: Op | None = None  # Fusion has it rotate the keys as it reads them.

    row_use = RowUse.EVERY_TOKEN

    def result_width(self) -> int:
        return 0

    def lower(self) -> Call:
        return Call(
            Opcode.STORE_KV,
            input=self.keys,
            second=self.values,
            angles=self.angles,
            cache=self.cache,
        )

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        """Returns the store of one rank's KV heads. `columns` are those of its keys."""
        cache = self.cache._replace(heads=(columns[1] - columns[0]) // self.cache.head_dim)
        keys, values = narrow(self.keys, columns), narrow(self.values, columns)
        return replace(self, keys=keys, values=values, cache=cache)


@dataclass(eq=False)
class StorePooled(Op):
    """Stores a row as the key of any block of positions that it ends, and stands for the cache."""

    keys: Op
    cache: KvCache

    row_use = RowUse.EVERY_TOKEN

    def result_width(self) -> int:
        return 0

    def lower(self) -> Call:
        return Call(Opcode.STORE_POOLED, input=self.keys, cache=self.cache)


@dataclass(eq=False)
class ChooseBlocks(Op):
    """Gives the ids of a row's best whole blocks, rising, or zeros if it has no more than `count`.

    A block's score is the sum over the query's heads of relu(head . key). Ties go to the lowest.
    """

    queries: Op
    stored: StorePooled
    count: int

    row_use = RowUse.OWN_PLACE

    def result_width(self) -> int:
        return self.count

    def lower(self) -> Call:
        return Call(Opcode.CHOOSE_BLOCKS, input=self.queries, cache=self.stored.cache)


@dataclass(eq=False)
class Attend(Op):
    """Computes attention of the queries over a cache, within its window."""

    queries: Op
    stored: StoreKv
    scale: float
    angles: Op | None = None  # Fusion has it rotate the queries as it reads them.
    sinks: Weight | None = None  # for each head, one more score, which has no value
    is_causal: bool = True  # Otherwise the rows of a bidirectional span all see each other.
    # A row sees only those that are less than so far from it, on either side. It is 0 for all.
    reach: int = 0
    cap: float = 0.0  # If not 0, a scaled score becomes cap * tanh(score / cap).
    # With these, a row sees only the blocks that it has chosen, and the one that is unfinished.
    blocks: Op | None = None
    block_size: int = 0

    row_use = RowUse.OWN_PLACE

    def result_width(self) -> int:
        return self.heads * self.cache.value_dim

    @property
    def cache(self) -> KvCache:
        return self.stored.cache

    @property
    def heads(self) -> int:
        return self.queries.width // self.cache.head_dim

    def within(self, chosen: ChooseBlocks) -> "Attend":
        return replace(self, blocks=chosen, block_size=chosen.stored.cache.pooling)

    def lower(self) -> Call:
        return Call(
            Opcode.ATTEND,
            input=self.queries,
            angles=self.angles,
            cache=self.cache,
            weight=self.sinks,
            table=(self.scale / self.cap,) if self.cap else None,
            scalar=self.cap or self.scale,
            size=int(not self.is_causal),
            depth=self.reach,
            routes=self.blocks,
            first=self.block_size,
        )

    def split(self, ranks: int, *units: int) -> list[Range]:
        if ranks > self.heads:
            raise ValueError(
                f"a model of {self.heads} attention heads is too small for {ranks} ranks"
            )
        size, ranges = self.cache.value_dim, query_heads(self.heads, self.cache.heads, ranks)
        return [(first * size, last * size) for first, last in ranges]

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        cache = self.cache
        stored: Any = self.stored
        size, group = cache.head_dim, self.heads // cache.heads
        first, end = (bound // cache.value_dim for bound in columns)
        if not cache.latent_dim:  # Each rank has all of that one's only head.
            stored = narrow(stored, (first // group * size, ceil_div(end, group) * size))
        queries = narrow(self.queries, (first * size, end * size))
        sinks = self.sinks and self.sinks.sliced((first, end))
        return replace(self, queries=queries, stored=stored, sinks=sinks)


def query_heads(heads: int, kv_heads: int, ranks: int) -> list[Range]:
    """Gives each rank whole KV heads or, if those are too few, some of one's query heads."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        return shares(heads, ranks, group)
    return [
        (index * group + begin, index * group + end)
        for index, (first, last) in enumerate(shares(ranks, kv_heads))
        for begin, end in shares(group, last - first)
    ]
