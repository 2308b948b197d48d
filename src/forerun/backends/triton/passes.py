"""Fuses a graph for the GPU, where each event in a layer's chain costs some microseconds."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace

from forerun.arithmetic import ceil_div
from forerun.backends.triton import records as r
from forerun.backends.triton.weights import WHOLE_STEPS
from forerun.graph.caches import KvCache
from forerun.graph.fusion import fuse, pack_activations, pack_results, select_early
from forerun.graph.graph import Graph
from forerun.graph.op import Call, Op
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.graph.ops.linear import FusedLinear, PackActivations
from forerun.graph.ops.norm import RmsNorm
from forerun.graph.weights import Weight
from forerun.layout import Encoding, Opcode
from forerun.quantization.formats import Format

STAGED = Encoding.PACKED_FLOAT, 0  # Here it means bfloat16, in the first half of each row.
PLAIN = Encoding.ROWS, 0
LEAST_SPLIT = 512  # inputs


@dataclass(eq=False)
class NormedStoreKv(StoreKv):
    """Norms the keys as it reads them, if it has a weight for that."""

    key_norm: Weight | None = None
    epsilon: float = 0.0

    def lower(self) -> Call:
        own = {"keys": self.keys, "second": self.values, "gate": self.key_norm}
        return Call(
            Opcode.STORE_KV, angles=self.angles, cache=self.cache, epsilon=self.epsilon, **own
        )


@dataclass(eq=False)
class NormedAttend(Attend):
    """Norms the queries as it reads them, if it has a weight for that."""

    query_norm: Weight | None = None
    epsilon: float = 0.0

    def lower(self) -> Call:
        own = {"norm_weight": self.query_norm, "epsilon": self.epsilon}
        return Call(Opcode.ATTEND, **super().lower().fields | own)


@dataclass(eq=False)
class StoreAndAttend(Op):
    """Does both for a step of one row, in which no other row needs its keys."""

    queries: Op
    keys: Op
    values: Op
    angles: Op | None
    cache: KvCache
    others: Mapping[str, Weight | float | None]  # the other fields of the two instructions

    def lower(self) -> Call:
        inputs = {"input": self.queries, "keys": self.keys, "second": self.values}
        return Call(Opcode.ATTEND, angles=self.angles, cache=self.cache, **inputs, **self.others)


def split_columns(weight: Weight, tasks: int) -> int:
    """Returns the inputs of each split, so that one row's product has up to `tasks` tasks."""
    channels, columns = weight.shape
    count = min(
        int(r.MOST_SPLITS), tasks // ceil_div(channels, int(r.PANEL)), columns // LEAST_SPLIT
    )
    return ceil_div(columns, max(count, 1) * WHOLE_STEPS) * WHOLE_STEPS


def fused(
    graph: Graph, formats: Mapping[Weight, Format], is_large: bool, has_one_row: bool, tasks: int
) -> Graph:
    """Returns the graph for one kind of plan. All kinds compute the same values."""

    def packing_of(weight: Weight) -> tuple[Encoding, int]:
        return PLAIN if formats[weight].name in ("float32", "float16") else STAGED

    graph = fuse(pack_activations(select_early(graph), packing_of), formats)
    graph = _each(pack_results(graph) if is_large else _each(graph, _inline_packing), _fold_norms)
    if has_one_row:
        graph = _store_in_attention(graph)

    def with_splits(op: Op) -> Op:
        if not isinstance(op, FusedLinear) or op.gate or op.routes:
            return op
        return replace(op, splits=ceil_div(op.weight.shape[1], split_columns(op.weight, tasks)))

    return _each(graph, with_splits)


def _each(graph: Graph, rule: Callable[[Op], Op]) -> Graph:
    return graph.rewritten(lambda _, op: rule(op))


def _inline_packing(op: Op) -> Op:
    """Has a product norm its own input. For a few rows, that costs less than one more event."""
    match op:
        case FusedLinear(x=PackActivations() as pack):
            return replace(op, x=pack.x, norm_weight=pack.norm_weight, epsilon=pack.epsilon)
    return op


def _fold_norms(op: Op) -> Op:
    """Has attention's ops norm each head as they read it."""
    if not isinstance(op, StoreKv | Attend):
        return op
    given = {each.name: getattr(op, each.name) for each in fields(op) if each.init}
    name, kind = ("keys", NormedStoreKv) if isinstance(op, StoreKv) else ("queries", NormedAttend)
    match given[name]:
        case RmsNorm(bias=None) as norm if norm.weight.shape[0] == op.cache.head_dim:
            own = "key_norm" if isinstance(op, StoreKv) else "query_norm"
            given |= {name: norm.x, own: norm.weight, "epsilon": norm.epsilon}
    return kind(**given)


def _store_in_attention(graph: Graph) -> Graph:
    readers = Counter(op.cache for op in graph.ops if isinstance(op, Attend))

    def rule(op: Op) -> Op:
        match op:
            case NormedAttend(stored=NormedStoreKv() as store) if readers[op.cache] == 1 and (
                (op.angles, op.epsilon) == (store.angles, store.epsilon)
            ):
                others = {"weight": op.sinks, "scalar": op.scale, "epsilon": op.epsilon}
                others |= {"norm_weight": op.query_norm, "gate": store.key_norm}
                parts = op.queries, store.keys, store.values, op.angles
                return StoreAndAttend(*parts, op.cache, others)
        return op

    return _each(graph, rule)
