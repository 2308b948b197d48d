"""Passes and backends go by what an op declares, and refuse by name what it does not."""

from dataclasses import dataclass

import numpy as np
import pytest
import tiny

from forerun.backends.backend import BackendConfig
from forerun.backends.cpu import CpuBackend, CpuPlatform
from forerun.backends.eager.platform import EagerPlatform
from forerun.backends.step import Span, Step
from forerun.backends.triton.platform import TritonPlatform
from forerun.graph.caches import KvCache
from forerun.graph.fusion import select_early
from forerun.graph.graph import LOGITS, Graph
from forerun.graph.op import Call, Op, RowUse, UnsupportedOpError
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.graph.ops.elementwise import Add, Multiply, Scale
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import Input, Select
from forerun.graph.sharding import shard
from forerun.graph.verifier import PlanError, verify
from forerun.graph.weights import Weight
from forerun.layout import Opcode
from forerun.quantization.formats import FORMATS

X = Input("x", 64)
MATRIX, HEAD = Weight("matrix", (64, 64)), Weight("head", (64, 64))
FLOATS = dict.fromkeys((MATRIX, HEAD), FORMATS["float32"])
TRITON = TritonPlatform(device=tiny.GPU or "cpu")


@dataclass(eq=False)
class Mystery(Op):
    x: Op


@dataclass(eq=False)
class Recurrence(Mystery):
    row_use = RowUse.EVERY_TOKEN


def config_of(op):
    graph = Graph({LOGITS: Select(op)})
    return BackendConfig(graph, {}, {}, (4,) * len(graph.cache_groups), 16, 64, 2)


def test_rows_are_not_dropped_before_an_op_that_mixes_them():
    graph = select_early(Graph({LOGITS: Select(Scale(Recurrence(Scale(X, 2)), 3))}))
    assert [type(op) for op in graph.ops] == [Input, Scale, Recurrence, Select, Scale]


def test_only_a_declared_product_is_cut_by_input():
    gated = Multiply(Linear(X, MATRIX), Linear(X, MATRIX))
    graph = shard(Graph({LOGITS: Linear(Linear(gated, MATRIX), HEAD)}, HEAD), FLOATS, 0, 2)
    assert [weight.name for weight in graph.weights if weight.shard] == ["head"]


def test_what_is_undeclared_is_refused_by_name():
    with pytest.raises(UnsupportedOpError, match="Mystery declares no row_use"):
        CpuBackend(config_of(Mystery(X)))
    with pytest.raises(UnsupportedOpError, match="Recurrence declares no lowering"):
        CpuBackend(config_of(Recurrence(X)))
    with pytest.raises(UnsupportedOpError, match="Recurrence declares no reference"):
        EagerPlatform("eager").build(config_of(Recurrence(X)))
    with pytest.raises(UnsupportedOpError, match="no function for ROPE"):
        TRITON.build(config_of(Rope(X, Input("angles", 16), 16)))
    down = Linear(Recurrence(X), MATRIX, is_row_parallel=True)
    with pytest.raises(UnsupportedOpError, match="Recurrence declares no sharding rule"):
        shard(Graph({LOGITS: Linear(down, HEAD)}, HEAD), FLOATS, 0, 2)


def test_the_verifier_refuses_an_undeclared_use_of_a_cache():
    @dataclass(eq=False)
    class Sneak(Recurrence):
        cache: KvCache

        def lower(self):
            return Call(Opcode.SCALE, input=self.x, cache=self.cache)

    with pytest.raises(PlanError, match="SCALE does not use a cache"):
        verify(CpuBackend(config_of(Sneak(X, KvCache(0, 1, 16)))).plan(1))


@pytest.mark.parametrize("platform", [CpuPlatform(), TRITON], ids=["cpu", "triton"])
def test_layers_may_differ_in_their_caches_and_share_them(platform):
    wide = StoreKv(Input("k", 32), Input("v", 32), KvCache(0, 1, 32))
    narrow = StoreKv(wide.values, wide.keys, KvCache(1, 2, 16, window=5))
    config = config_of(Attend(Add(Attend(X, wide, 0.2), Attend(X, narrow, 0.3)), wide, 0.4))
    rng = np.random.default_rng(0)
    inputs = {
        n: rng.standard_normal((20, op.size), np.float32) for n, op in config.graph.inputs.items()
    }
    step = Step((Span((0,) * 20, 0, [[3, 1], [0, 2]], 20),), [LOGITS], inputs=inputs)
    backend = platform.build(config)
    verify(backend.plan(64))
    expected = EagerPlatform("eager").build(config).run(step)
    assert tiny.distance(backend.run(step).logits, expected.logits) < 2e-3
