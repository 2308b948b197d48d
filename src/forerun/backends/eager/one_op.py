"""Calls a persistent backend's kernels op by op, by making each op a graph of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.eager.kernels import Rows, Space
from forerun.backends.eager.paired import Attention, Choice, unpaired
from forerun.backends.step import PageCopy, Span, Step
from forerun.graph.graph import Graph
from forerun.graph.op import Kernel, Op, Tensor
from forerun.graph.ops.recurrent import Recurrent
from forerun.graph.ops.rows import Input

RESULT = "result"


def _step_of(rows: Rows, is_selected: bool, groups: tuple[int, ...]) -> Step:
    """Returns the step as the graph of one op sees it, which has only these cache groups."""
    if is_selected:
        return Step((Span((0,) * len(rows.selected), 0, (), 0),), [RESULT])
    spans = tuple(
        span._replace(
            page_tables=[span.page_tables[group] for group in groups], num_outputs=0, adapter=None
        )
        for span in rows.step.spans
    )
    copies = [PageCopy(0, *pages) for group in groups for pages in rows.page_copies(group)]
    return Step(spans, [RESULT], copies)


class OneOpPlans:
    """Provides kernels by building a persistent backend for each single op."""

    def __init__(
        self,
        kind: str,
        space: Space,
        config: BackendConfig,
        build: Callable[[BackendConfig], Backend],
    ) -> None:
        self.label, self.space = f"the {kind} kernels", space
        self._config, self._build = config, build

    def bind(self, op: Op) -> Kernel:
        inputs: dict[str, Any] = {name: Input(name, x.width) for name, x in op.inputs().items()}
        graph = Graph({RESULT: unpaired(replace(op, **inputs))})
        groups = (op.group,) if isinstance(op, Attention | Choice) else ()
        pages = tuple(self._config.num_pages[group] for group in groups)
        config = replace(self._config, graph=graph, num_pages=pages, takes_adapters=False)
        backend = self._build(config)
        self.space.held_bytes += backend.device_bytes
        return _OneOp(op, groups, backend)


@dataclass
class _OneOp:
    op: Op
    groups: tuple[int, ...]  # of the model's caches
    backend: Backend

    def __call__(self, rows: Rows, *values: Tensor) -> Tensor:
        key = self.op.selected, self.groups
        step = rows.once(key, lambda: _step_of(rows, *key))
        named = dict(zip(self.op.inputs(), values, strict=True))
        return self.backend.run(step._replace(inputs=named)).outputs[RESULT]

    def cache_parts(self, group: int | None, index: int) -> list[Tensor]:
        if group is None:
            return self.backend.cache_parts(None, index) if isinstance(self.op, Recurrent) else []
        return self.backend.cache_parts(0, index) if group in self.groups else []
