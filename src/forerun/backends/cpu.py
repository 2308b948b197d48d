"""The native backend: a whole step is one call, run from a plan by persistent threads."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.backends.profile import Profile
from forerun.backends.step import Setup, Step, StepResult, position_bytes
from forerun.graph.cpu_tiles import CpuTiler
from forerun.graph.fusion import fuse, select_early, stage_products
from forerun.graph.lowering import Operand, lower
from forerun.graph.ops import Weight
from forerun.graph.plan import Plan, pack_records
from forerun.graph.planner import build_plan, row_bucket
from forerun.graph.verifier import dump
from forerun.machine import reserve_memory

if TYPE_CHECKING:
    from forerun._core import Program


class _Installed(NamedTuple):
    """With views of scratch memory."""

    program: Program
    plan: Plan
    logits: NDArray[np.float32]
    states: list[NDArray[np.float32]]
    inputs: list[NDArray[np.float32]]


class CpuBackend:
    runs_ahead, device_bytes = False, 0

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._kernels = native.kernels()
        self._pool = native.thread_pool(setup.num_threads)
        staged = stage_products(select_early(setup.graph), setup.formats)
        self._listing = lower(fuse(staged, setup.formats))
        self._programs: dict[int, _Installed] = {}  # by row bucket
        page_bytes = setup.page_size * position_bytes(setup.graph.cache)
        self.cache = reserve_memory(setup.num_pages * page_bytes).view(np.uint16)
        self.scratch = reserve_memory(row_bucket(setup.max_rows) * self._listing.row_bytes)
        self.native_seconds = 0.0
        self.profile: Profile | None = None

    def prepare(self, rows: int) -> None:
        if (bucket := row_bucket(rows)) not in self._programs:
            self.install(self.plan(bucket))

    def run(self, step: Step) -> StepResult:
        rows = 0
        for span in step.spans:
            rows += len(span.tokens)
        bucket = row_bucket(rows)
        if bucket not in self._programs:
            self.prepare(rows)
        program, plan, logits, states, inputs = self._programs[bucket]
        for place, values in zip(inputs, step.inputs, strict=True):
            place[:rows] = values[:rows]
        for source, target in step.page_copies:
            pages = self.cache.reshape(
                plan.cache.layers * plan.cache.heads, self._setup.num_pages, -1
            )
            pages[:, target] = pages[:, source]
        timings = self.profile.blank_timings(plan) if self.profile else None
        began = time.perf_counter()
        picks = program.run(self._pool, step.spans, self.scratch, timings)
        self.native_seconds += time.perf_counter() - began
        if self.profile and timings is not None:
            self.profile.add(plan, rows, timings)
        count = len(picks)
        results = [each[:count] for each in states]
        return StepResult(picks, logits[:count] if step.wants_logits else None, results)

    def plan(self, rows: int) -> Plan:
        setup = self._setup
        tiler = CpuTiler(self._listing, setup.graph.cache, setup.formats, rows, setup.num_threads)
        plan = build_plan(self._listing, setup.graph.cache, rows, tiler)
        if setup.plan_folder:
            dump(plan, setup.plan_folder)
        return plan

    def install(self, plan: Plan) -> None:
        """Makes `plan` the one that runs the steps of its row bucket."""
        program = native.core().Program(
            isa=self._kernels,
            rows=plan.rows,
            scratch_bytes=plan.scratch_bytes,
            buffers=pack_records(plan.buffers),
            instructions=pack_records(plan.instructions),
            tasks=pack_records(plan.tasks),
            waits=plan.waits,
            event_sizes=plan.event_sizes,
            weights=[self._native_weight(operand) for operand in plan.operands],
            cache=self.cache,
            cache_shape=(self._setup.page_size, *plan.cache),
            ranks=self._setup.ranks.native_gather if self._setup.ranks else None,
        )

        def view(buffer: int) -> NDArray[np.float32]:
            place = plan.buffers[buffer]
            rows = self.scratch[place.offset :][: plan.rows * place.stride].reshape(plan.rows, -1)
            return rows.view(np.float32)[:, : place.width]

        states, inputs = (list(map(view, each)) for each in (plan.states, plan.inputs))
        self._programs[plan.rows] = _Installed(program, plan, view(plan.logits), states, inputs)

    def _native_weight(self, operand: Operand) -> tuple[NDArray[np.uint8], str | None, int, int]:
        if not isinstance(operand, Weight):
            return np.array(operand, np.float32).view(np.uint8), None, 1, len(operand)
        data, format = self._setup.weights[operand], self._setup.formats.get(operand)
        if format is None:
            return data, None, 1, operand.shape[0]
        return data, format.name, operand.shape[0], operand.shape[1]
