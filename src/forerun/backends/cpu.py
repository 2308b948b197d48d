"""Defines the native backend, in which persistent threads run a whole step in one call."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.backends.caches import place_caches
from forerun.backends.profile import Profile
from forerun.backends.step import BackendConfig, PageCopy, Step, StepResult
from forerun.graph.cpu_tiles import CpuTiler
from forerun.graph.fusion import fuse, pack_activations, pack_results, select_early
from forerun.graph.lowering import lower
from forerun.graph.ops.experts import padded
from forerun.graph.plan import Plan, pack_records
from forerun.graph.planner import build_plan, row_bucket
from forerun.graph.verifier import dump
from forerun.graph.weights import Operand, Weight
from forerun.machine import reserve_memory

if TYPE_CHECKING:
    from forerun._core import Program


class _Installed(NamedTuple):
    """Holds a plan that is ready to run, with views of its named buffers in scratch memory."""

    program: Program
    plan: Plan
    inputs: dict[str, NDArray[np.float32]]
    outputs: dict[str, NDArray[np.float32]]


class CpuBackend:
    """Runs steps on the native core, with one plan for each row bucket."""

    runs_multi_step, device_bytes = False, 0

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self._kernels = native.kernels()
        self._pool = native.thread_pool(config.num_threads)
        packed = pack_activations(select_early(config.graph), config.formats)
        self._lowered = lower(pack_results(fuse(packed, config.formats)))
        self._programs: dict[int, _Installed] = {}  # by row bucket
        self._placement = place_caches(config)
        self.cache = reserve_memory(max(2, 2 * self._placement.size)).view(np.uint16)
        shape = config.num_states, config.graph.state_floats
        self.states = None
        if all(shape):
            self.states = reserve_memory(4 * shape[0] * shape[1]).view(np.float32).reshape(shape)
        self.scratch = reserve_memory(row_bucket(config.max_rows) * self._lowered.row_bytes)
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
        program, plan, inputs, outputs = self._programs[bucket]
        for name, place in inputs.items():
            place[:rows] = step.inputs[name][:rows]
        for copy in step.page_copies:
            self._copy_page(copy)
        timings = self.profile.blank_timings(plan) if self.profile else None
        began = time.perf_counter()
        argmax_ids = program.run(self._pool, step.spans, self.scratch, timings)
        self.native_seconds += time.perf_counter() - began
        if self.profile and timings is not None:
            self.profile.add(plan, rows, timings)
        wanted = {}
        for name in step.outputs:
            is_selected = plan.buffers[plan.outputs[name]].selected
            wanted[name] = outputs[name][: len(argmax_ids) if is_selected else rows]
        return StepResult(argmax_ids, wanted)

    def _copy_page(self, copy: PageCopy) -> None:
        for cache, record in self._placement.in_group(copy.group).items():
            size = record.pages * self.config.page_size * cache.position_bytes // 2
            pages = self.cache[record.offset :][:size].reshape(cache.heads, record.pages, -1)
            pages[:, copy.target] = pages[:, copy.source]

    def plan(self, rows: int) -> Plan:
        config = self.config
        tiler = CpuTiler(self._lowered, config.formats, rows, config.num_threads)
        plan = build_plan(self._lowered, rows, tiler)
        if config.plan_folder:
            dump(plan, config.plan_folder)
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
            caches=pack_records([self._placement.records[cache] for cache in plan.caches]),
            page_size=self.config.page_size,
            ranks=self.config.ranks.native_gather if self.config.ranks else None,
            states=self.states,
            pages_experts=self.config.pages_experts,
        )

        def view(buffer: int) -> NDArray[np.float32]:
            place = plan.buffers[buffer]
            rows = self.scratch[place.offset :][: plan.rows * place.stride].reshape(plan.rows, -1)
            return rows.view(np.float32)[:, : place.width]

        inputs = {name: view(buffer) for name, buffer in plan.inputs.items()}
        outputs = {name: view(buffer) for name, buffer in plan.outputs.items()}
        self._programs[plan.rows] = _Installed(program, plan, inputs, outputs)

    def _native_weight(self, operand: Operand) -> tuple[NDArray[np.uint8], str | None, int, int]:
        if not isinstance(operand, Weight):
            return np.array(operand, np.float32).view(np.uint8), None, 1, len(operand)
        data, format = self.config.weights[operand], self.config.formats.get(operand)
        if format is None:
            return data, None, 1, operand.num_values
        channels, columns = operand.shape
        return data, format.name, padded(channels) * operand.experts or channels, columns
