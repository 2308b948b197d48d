"""Defines the ops that write keys and values to a cache, and attend over one.

They are two, so that a layer can attend over another's cache. Plug-ins do both in one call, so the
eager backend pairs them, and their reference is in backends/eager/attention.py.
"""

from dataclasses import dataclass, replace

from forerun.arithmetic import ceil_div
from forerun.graph.caches import KvCache
from forerun.graph.op import Call, Narrow, Op, RowUse, shares
from forerun.graph.weights import Range, Weight
from forerun.layout import Opcode


@dataclass(eq=False)
class StoreKv(Op):
    """Stores the step's keys and values, and stands for the cache once they are in it."""

    keys: Op
    values: Op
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

    row_use = RowUse.OWN_PLACE

    @property
    def cache(self) -> KvCache:
        return self.stored.cache

    @property
    def heads(self) -> int:
        return self.width // self.cache.head_dim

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
        )

    def split(self, ranks: int, *units: int) -> list[Range]:
        if ranks > self.heads:
            raise ValueError(
                f"a model of {self.heads} attention heads is too small for {ranks} ranks"
            )
        size, ranges = self.cache.head_dim, query_heads(self.heads, self.cache.heads, ranks)
        return [(first * size, last * size) for first, last in ranges]

    def sharded(self, columns: Range, narrow: Narrow) -> Op:
        size, group_width = self.cache.head_dim, self.width // self.cache.heads
        keys = columns[0] // group_width * size, ceil_div(columns[1], group_width) * size
        own = self.with_inputs(lambda x: narrow(x, keys if x is self.stored else columns))
        heads = columns[0] // size, columns[1] // size
        return replace(own, sinks=self.sinks and self.sinks.sliced(heads))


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
