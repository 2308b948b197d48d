"""A persistent backend's own kernels, called once for each op: each op is a graph of its own."""

from collections.abc import Callable
from dataclasses import replace

from forerun.backends.eager.kernels import Gated, Kernel, Rows, Space, Tensor
from forerun.backends.step import Backend, Setup, Span, Step
from forerun.graph import ops
from forerun.graph.ops import Graph, Op


class OneOpPlans:
    def __init__(
        self, kind: str, space: Space, setup: Setup, build: Callable[[Setup], Backend]
    ) -> None:
        self.label, self.space = f"the {kind} kernels", space
        self._setup, self._build = setup, build

    def bind(self, op: Op) -> Kernel:
        inputs: dict[str, Op] = {name: ops.Input(x.width) for name, x in op.inputs().items()}
        alone: Op = replace(op, **inputs)  # type: ignore[arg-type]
        if isinstance(alone, Gated):
            alone = ops.Multiply(ops.Activate(alone.gate, alone.activation), alone.up)
        if isinstance(alone, ops.Attention):
            alone = replace(alone, layer=0)
        shape, page_size = self._setup.graph.cache._replace(layers=1), self._setup.page_size
        graph = Graph(alone, shape, inputs=tuple(inputs.values()), picks_tokens=False)
        has_cache = isinstance(op, ops.Attention)
        pages = self._setup.num_pages if has_cache else 1
        backend = self._build(replace(self._setup, graph=graph, num_pages=pages))
        self.space.held_bytes += backend.device_bytes

        def spans_of(rows: Rows) -> tuple[Span, ...]:
            """Every row gives a result. Only attention has a use for real pages."""
            if op.selected:
                count = len(rows.selected)
                return (Span((0,) * count, 0, (0,) * -(-count // page_size), count),)
            return tuple(
                s._replace(
                    pages=s.pages if has_cache else (0,) * len(s.pages), num_outputs=len(s.tokens)
                )
                for s in rows.step.spans
            )

        def kernel(rows: Rows, *values: Tensor) -> Tensor:
            spans = rows.once((op.selected, has_cache, "spans"), lambda: spans_of(rows))
            copies = rows.step.page_copies if has_cache else ()
            return backend.run(Step(spans, True, copies, values)).logits

        return kernel
