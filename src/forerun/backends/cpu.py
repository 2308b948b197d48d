"""Defines the native backend, in which persistent threads run a whole step in one call."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.backends.backend import Backend, BackendConfig, Encoder
from forerun.backends.caches import place_caches
from forerun.backends.commitment import Commitment
from forerun.backends.lora import bind
from forerun.backends.platform import Platform
from forerun.backends.step import Step, StepResult
from forerun.graph import fusion, lora
from forerun.graph.cpu_tiles import CpuTiler
from forerun.graph.graph import LAYER_STATES
from forerun.graph.images import ImageRules
from forerun.graph.lowering import LoweredGraph, lower
from forerun.graph.ops.experts import padded
from forerun.graph.plan import Plan, pack_records
from forerun.graph.planner import build_plan, row_bucket
from forerun.graph.variants import PLAIN, Variant
from forerun.graph.verifier import dump
from forerun.graph.weights import Operand, Weight
from forerun.machine import reserve_memory
from forerun.quantization.grids import NO_GRID
from forerun.system import system

if TYPE_CHECKING:
    from forerun._core import Adapter, Program


class _NativeWeight(NamedTuple):
    data: NDArray[np.uint8]
    format: str | None  # A vector has none.
    channels: int
    columns: int
    grid: NDArray[np.uint16] = NO_GRID


class _Installed(NamedTuple):
    """Holds a plan that is ready to run, with views of its named buffers in scratch memory."""

    program: Program
    plan: Plan
    inputs: dict[str, NDArray[np.float32]]
    outputs: dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class CpuPlatform(Platform):
    """The CPU's persistent kernel lacks nothing."""

    name: str = "cpu"
    maps_weights = is_native = True

    def build(self, config: BackendConfig) -> Backend:
        return CpuBackend(config)

    def build_encoder(self, config: BackendConfig) -> Encoder:
        from forerun.backends.sliced import SlicedBackend  # It is made of a CpuBackend.

        return SlicedBackend(config)


ON_CPU: Platform = CpuPlatform()


class CpuBackend(Backend):
    """Runs steps on the native core, with one plan for each row bucket."""

    has_plans = True
    commits_as_used = system.CHARGES_UNTOUCHED_MEMORY

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self._kernels = native.kernels()
        self._pool = native.thread_pool(config.num_threads)
        self._lowered_graphs: dict[Variant, LoweredGraph] = {}
        self._programs: dict[tuple[int, Variant], _Installed] = {}  # by row bucket
        self._variant = PLAIN  # of the last step
        self._adapters: dict[bytes, tuple[lora.Adapter, dict[ImageRules | None, Adapter]]] = {}
        self._placement = place_caches(config)
        reserve = partial(reserve_memory, is_committed=not self.commits_as_used)
        if config.shares_cache:
            assert isinstance(config.lender, CpuBackend)
            self.cache: NDArray[np.uint16] = config.lender.cache
        else:
            self.cache = reserve(max(2, 2 * self._placement.size)).view(np.uint16)
        shape = config.num_states, config.graph.state_floats
        self.states = None
        if all(shape):
            self.states = reserve(4 * shape[0] * shape[1]).view(np.float32).reshape(shape)
        self._commitment = None
        if self.commits_as_used:
            states = [] if self.states is None else [self.states[None]]
            self._commitment = Commitment({None: states, **dict(enumerate(self._pages_by_group))})
        self.scratch: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._lowered(Variant(config.takes_adapters))

    def _lowered(self, variant: Variant) -> LoweredGraph:
        if variant not in self._lowered_graphs:
            config = self.config
            graph = fusion.fully_fused(variant.of(config.graph), config.formats)
            lowered = lower(lora.with_adapters(graph) if variant.is_adapted else graph)
            self._lowered_graphs[variant] = lowered
            if (size := row_bucket(config.max_rows) * lowered.row_bytes) > self.scratch.size:
                self.scratch = reserve_memory(size)
                self._programs.clear()  # They hold views of the last.
        return self._lowered_graphs[variant]

    def prepare(self, rows: int) -> None:
        self._installed(row_bucket(rows), self._variant)

    def _installed(self, bucket: int, variant: Variant) -> _Installed:
        if (bucket, variant) not in self._programs:
            self.install(self.plan(bucket, variant), variant)
        return self._programs[bucket, variant]

    def run(self, step: Step) -> StepResult:
        rows = 0
        for span in step.spans:
            rows += len(span.tokens)
        adapters = self._adapters_of(step) if step.adapters else ()
        self._variant = step.variant
        program, plan, inputs, outputs = self._installed(row_bucket(rows), self._variant)
        for name, place in inputs.items():
            place[:rows] = self.config.input(step, name, place.shape[1])[:rows]
        if self._commitment:
            self._commitment.reach_all_of(step)
        for group, source, target in step.page_copies:
            for pages in self._pages_by_group[group]:
                pages[:, target] = pages[:, source]
        timings = self.profile.blank_timings(plan) if self.profile else None
        began = time.perf_counter()
        argmax_ids = program.run(self._pool, step.spans, self.scratch, timings, adapters)
        self.native_seconds += time.perf_counter() - began
        if self.profile and timings is not None:
            self.profile.add(plan, rows, timings)
        wanted = {}
        for name in step.outputs:
            if name == LAYER_STATES:
                wanted[name] = np.concatenate([outputs[str(i)][:rows] for i in step.layers], axis=1)
            else:
                is_selected = plan.buffers[plan.outputs[name]].selected
                wanted[name] = outputs[name][: len(argmax_ids) if is_selected else rows]
        return StepResult(argmax_ids, wanted)

    def _adapters_of(self, step: Step) -> tuple[Adapter | None, ...]:
        """Returns each span's adapter. Plans for images have more operands, and bind it anew."""
        self._adapters = {
            digest: (new, {}) if new else self._adapters[digest]
            for digest, new in step.adapters.items()
        }
        rules = step.image_rules
        operands = self._lowered(Variant(True, (), rules)).operands
        for adapter, bound in self._adapters.values():
            bound[rules] = bound.get(rules) or bind(adapter, self.config.graph, operands)
        return tuple(self._adapters[s.adapter][1][rules] if s.adapter else None for s in step.spans)

    def cache_parts(self, group: int | None, index: int) -> list[NDArray[Any]]:
        if self._commitment:
            self._commitment.reach(group, index)
        if group is None:
            return [] if self.states is None else [self.states[index]]
        return [pages[:, index] for pages in self._pages_by_group[group]]

    @cached_property
    def _pages_by_group(self) -> list[list[NDArray[np.uint16]]]:
        """Returns each layer's cache as [head, page, word]."""
        groups: list[list[NDArray[np.uint16]]] = [[] for _ in self.config.num_pages]
        for cache, record in self._placement.records.items():
            size = record.pages * self.config.page_size * cache.position_bytes // 2
            own = self.cache[record.offset :][:size]
            groups[record.group].append(own.reshape(cache.heads, record.pages, -1))
        return groups

    def plan(self, rows: int, variant: Variant = PLAIN) -> Plan:
        config, lowered = self.config, self._lowered(variant)
        tiler = CpuTiler(lowered, config.formats, rows, config.num_threads)
        plan = build_plan(lowered, rows, tiler)
        if config.plan_folder:
            dump(plan, config.plan_folder)
        return plan

    def install(self, plan: Plan, variant: Variant = PLAIN) -> None:
        """Makes `plan` the one that runs the steps of its row bucket."""
        program = self.program_of(plan)
        inputs = {name: self._view(plan, buffer) for name, buffer in plan.inputs.items()}
        outputs = {name: self._view(plan, buffer) for name, buffer in plan.outputs.items()}
        self._programs[plan.rows, variant] = _Installed(program, plan, inputs, outputs)

    def program_of(self, plan: Plan) -> Program:
        tasks = pack_records(plan.tasks)
        return self._program_maker(plan)(tasks=tasks, event_sizes=plan.event_sizes)

    def _program_maker(self, plan: Plan) -> Callable[..., Program]:
        """Returns what makes a program for `plan`, given its `tasks` and `event_sizes`."""
        return partial(
            native.core().Program,
            isa=self._kernels,
            rows=plan.rows,
            scratch_bytes=plan.scratch_bytes,
            buffers=pack_records(plan.buffers),
            instructions=pack_records(plan.instructions),
            waits=plan.waits,
            weights=[self._native_weight(operand) for operand in plan.operands],
            cache=self.cache,
            caches=pack_records([self._placement.records[cache] for cache in plan.caches]),
            page_size=self.config.page_size,
            ranks=self.config.ranks.native_gather if self.config.ranks else None,
            states=self.states,
            pages_experts=self.config.pages_experts,
        )

    def _view(self, plan: Plan, buffer: int) -> NDArray[np.float32]:
        place = plan.buffers[buffer]
        rows = self.scratch[place.offset :][: plan.rows * place.stride].reshape(plan.rows, -1)
        return rows.view(np.float32)[:, : place.width]

    def _native_weight(self, operand: Operand) -> _NativeWeight:
        if not isinstance(operand, Weight):
            values = np.array(operand, np.float32)
            return _NativeWeight(values.view(np.uint8), None, 1, len(values))
        data, format = self.config.weights[operand], self.config.formats.get(operand)
        if format is None:
            return _NativeWeight(data, None, 1, operand.num_values)
        channels, columns = operand.shape
        channels = padded(channels) * operand.experts or channels
        return _NativeWeight(data, format.name, channels, columns, format.grid)
