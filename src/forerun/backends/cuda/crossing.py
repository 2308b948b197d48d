"""Writes the script by which the native core runs a split step, on the GPU and the CPU in turn."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from forerun import native
from forerun.backends.cpu import CpuBackend
from forerun.backends.cuda.job import Job
from forerun.backends.cuda.memory import DeviceMemory
from forerun.backends.cuda.program import Pass, Program
from forerun.backends.cuda.records import THREADS, Launch
from forerun.backends.lora import bind
from forerun.backends.step import Span, Step
from forerun.graph.graph import Graph
from forerun.graph.lora import Adapter
from forerun.graph.op import Op
from forerun.graph.ops.experts import ExpertLinear
from forerun.graph.plan import Plan, pack_records
from forerun.graph.planner import row_bucket
from forerun.graph.splitting import RESULT, ROUTES, ROWS, Receive, Send
from forerun.graph.variants import Variant
from forerun.graph.weights import Weight
from forerun.layout import Action, ActionKind
from forerun.machine import reserve_memory

if TYPE_CHECKING:
    from forerun._core import Adapter as BoundAdapter
    from forerun._core import Program as CpuProgram
    from forerun._core import Relay

HALF_LIFE = 32  # in tokens, of an expert's use


class _CpuPart(NamedTuple):
    graph: Graph
    plan: Plan
    program: CpuProgram
    bound: dict[bytes, BoundAdapter]  # by digest


class _Script(NamedTuple):
    actions: bytes
    arguments: bytes
    parts: list[tuple[_CpuPart, bool]]  # each with whether it has only the selected rows


class Crossings:
    """Holds the CPU's parts of a model, and the cache of its experts."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory, self._config = memory, memory.config
        # It keeps the slots' memory until its last upload has ended.
        self.relay: Relay = native.core().Relay(memory.device.driver_calls(), memory)
        self._pool = native.thread_pool(self._config.num_threads)
        self._layers: dict[Weight, int] = {}  # by their first matrix
        self._parts: dict[tuple[Graph, int, bool], _CpuPart] = {}
        self._adapters: dict[bytes, Adapter] = {}
        self._scratch = np.empty(0, np.uint8)
        self._scripts: dict[tuple[Program, Launch], _Script] = {}

    @property
    def num_parts(self) -> int:
        return len(self._parts)

    def hold(self, wanted: Mapping[bytes, Adapter | None]) -> None:
        """Keeps these adapters and no others. None stands for one that it has."""
        self._adapters = {digest: new or self._adapters[digest] for digest, new in wanted.items()}
        for part in self._parts.values():
            for digest in part.bound.keys() - wanted.keys():
                del part.bound[digest]

    def run(self, job: Job, common: Launch) -> None:
        """Runs a step up to its head, with no return to Python."""
        if not (script := self._scripts.get((job.program, common))):
            if len(self._scripts) >= 32:
                self._scripts.clear()
            script = self._scripts[job.program, common] = self._script(job, common)
        spans = [_spans_of(job.step, is_selected) for is_selected in (False, True)]
        parts = [
            (part.program, spans[is_selected], self._bound(part, job.step))
            for part, is_selected in script.parts
        ]
        if status := self.relay.run(self._pool, *script[:2], parts, self._scratch):
            raise self._memory.device.error_of(status)

    def _bound(self, part: _CpuPart, step: Step) -> tuple[BoundAdapter | None, ...]:
        if not step.adapters:
            return ()
        for digest in {span.adapter for span in step.spans if span.adapter} - part.bound.keys():
            part.bound[digest] = bind(self._adapters[digest], part.graph, part.plan.operands)
        return tuple(part.bound[span.adapter] if span.adapter else None for span in step.spans)

    def _script(self, job: Job, common: Launch) -> _Script:
        actions, launches, parts = list[Action](), list[Launch](), list[tuple[_CpuPart, bool]]()
        for grid, launch, pauses in job.program.body.each(common, job.selected):
            for op in pauses:
                assert isinstance(op, Send | Receive)
                if rows := job.selected if op.selected else job.rows:
                    sent = op if isinstance(op, Send) else op.sent
                    part = self._part(sent.part, row_bucket(rows), bool(job.step.adapters))
                    if isinstance(op, Receive):
                        actions.append(Action(ActionKind.COMPUTE, len(parts)))
                        parts.append((part, op.selected))
                    actions += self._copies(op, part.plan, rows, job.program, common.scratch)
            if grid.blocks:
                index, kernel = len(launches) * len(launch), job.kernels[grid.kernel]
                address = self._memory.device.address_of(kernel)
                actions.append(
                    Action(ActionKind.LAUNCH, index, address, 0, 0, 0, THREADS, *grid[1:])
                )
                launches.append(launch)
        return _Script(pack_records(actions), pack_records(launches), parts)

    def _copies(
        self, op: Send | Receive, plan: Plan, rows: int, program: Program, scratch: int
    ) -> Iterator[Action]:
        def copy(kind: ActionKind, on_gpu: Op, on_cpu: int, index: int = 0) -> Action:
            there, here = program.scratch.buffer_of(on_gpu), plan.buffers[on_cpu]
            return Action(kind, index, scratch + there.offset, here.offset, rows, here.stride)

        if isinstance(op, Receive):
            yield copy(ActionKind.UPLOAD, op, plan.outputs[RESULT])
            return
        yield copy(ActionKind.DOWNLOAD, op.x, plan.inputs[ROWS])
        if op.routes:
            yield copy(ActionKind.DOWNLOAD, op.routes, plan.inputs[ROUTES])
        if op.is_cached:
            yield copy(ActionKind.ROUTE, op, plan.inputs[ROUTES], self._layer(op.part))

    def _part(self, graph: Graph, rows: int, is_adapted: bool) -> _CpuPart:
        if (key := (graph, rows, is_adapted)) not in self._parts:
            config = replace(self._config, graph=graph, num_pages=(), max_rows=1, plan_folder=None)
            backend = CpuBackend(config)
            plan = backend.plan(rows, Variant(is_adapted))
            self._parts[key] = _CpuPart(graph, plan, backend.program_of(plan), {})
            if plan.scratch_bytes > self._scratch.size:
                self._scratch = reserve_memory(plan.scratch_bytes)
        return self._parts[key]

    def _layer(self, part: Graph) -> int:
        """Returns the number of a part's cache. All variants of the graph share it."""
        first, config = next(op for op in part.ops if isinstance(op, ExpertLinear)), self._config
        if first.weight not in self._layers:
            split = config.split
            parts = [
                (config.weights[w], self._memory.address_of(split.in_slots(w)))
                for w in part.weights
            ]
            sizes = first.choices, first.weight.experts, split.slots, HALF_LIFE
            self._layers[first.weight] = self.relay.add_layer(*sizes, parts)
        return self._layers[first.weight]


def _spans_of(step: Step, is_selected: bool) -> tuple[Span, ...]:
    """Returns spans with a step's rows, which is all that a part of the CPU's reads of them."""
    sizes = (span.num_outputs if is_selected else len(span.tokens) for span in step.spans)
    return tuple([Span((0,) * size, 0, (), 0) for size in sizes])


@dataclass
class CrossingJob(Job):
    """A CrossingJob has the CPU compute with the weights that it holds."""

    crossings: Crossings

    def launches(self, common: Launch, part: Pass) -> Iterator[str]:
        if part is self.program.body:
            self.crossings.run(self, common)
        else:
            yield from super().launches(common, part)
