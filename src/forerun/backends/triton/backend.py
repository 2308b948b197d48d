"""Defines the GPU backend: a step, or several of decoding, is one launch of one kernel."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from forerun.arithmetic import ceil_div
from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.pytorch import to_device
from forerun.backends.step import Step, StepResult
from forerun.backends.triton import records as r
from forerun.backends.triton import steps, weights
from forerun.backends.triton.attention import PARTIAL_HEADER
from forerun.backends.triton.common import IS_INTERPRETED
from forerun.backends.triton.compiling import compile_for, current_target
from forerun.backends.triton.kernel import persistent
from forerun.backends.triton.program import Gpu, Program, for_kernel, launch_options
from forerun.backends.triton.tiling import LARGE_ROWS, SMALL_ROWS, TUNING
from forerun.errors import logger
from forerun.files import replacing
from forerun.graph.graph import LAYER_STATES
from forerun.graph.op import UnsupportedOpError
from forerun.graph.ops.rows import Embed
from forerun.graph.plan import Plan
from forerun.graph.planner import row_bucket
from forerun.graph.variants import PLAIN, Variant
from forerun.graph.verifier import dump
from forerun.layout import Instruction, Opcode

MOST_POLLS = 1 << 24  # of one wait: some seconds, where the longest task takes milliseconds


def gpu_of(device: Any) -> Gpu:
    if torch.device(device).type != "cuda":
        return Gpu()
    own = torch.cuda.get_device_properties(device)
    shared = getattr(own, "shared_memory_per_block_optin", own.shared_memory_per_block)
    return Gpu(bool(torch.version.hip), shared, own.multi_processor_count, own.name)


def identity(config: BackendConfig, device: Any) -> str:
    """Returns all that decides the machine code of both tiles, and what runs it."""
    program = Program(config, gpu := gpu_of(device))
    constants = [program.constants(rows) for rows in (1, SMALL_ROWS, LARGE_ROWS)]
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return repr((gpu, triton.__version__, torch.__version__, constants, sources))


class _Installed(NamedTuple):
    plan: Plan
    tables: list[Any]
    counters: Any  # the events', and then each task's arrivals
    reductions: list[tuple[Instruction, int, int]]  # each ALL_REDUCE, and the range of its tasks


class TritonBackend(Backend):
    """Runs steps on the persistent Triton kernel, with one plan for each row bucket."""

    has_plans = True

    def __init__(self, config: BackendConfig, device: str, result_type: Any = None) -> None:
        """Uploads the weights. With a `result_type`, results stay on the device, in that type."""
        self._config, self._device, self._result_type = config, torch.device(device), result_type
        self.program = Program(config, gpu := gpu_of(device))
        self._multiprocessors = gpu.multiprocessors
        # With recurrent layers, the host plans each step's snapshots.
        self.runs_multi_step = self.looks_up = not config.graph.state_floats
        self._programs, self._variant = {PLAIN: self.program}, PLAIN  # of the last step
        self._installed: dict[tuple[int, Variant], _Installed] = {}  # by row bucket
        self.most_polls = MOST_POLLS
        tables = (op.table.shape[0] for op in config.graph.ops if isinstance(op, Embed))
        self._vocabulary = min(tables, default=1 << 31)
        rows, cache_size = row_bucket(config.max_rows), max(1, self.program.placement.size)
        try:
            self._weights = weights.upload(self.program.operands, config, device)
            self.cache = torch.empty(cache_size, dtype=torch.float16, device=device)
            self.scratch = torch.empty(rows * self.program.row_bytes // 4, device=device)
            self.states = torch.empty(
                max(1, config.num_states * config.graph.state_floats), device=device
            )
        except torch.OutOfMemoryError:
            raise MemoryError(
                f"{device} has too little memory for the weights and the cache. Lower "
                "kv_cache_memory_bytes, or choose a smaller quantization."
            ) from None
        self._peaks = torch.empty(rows * int(r.PEAKS) * 2, dtype=torch.float64, device=device)
        self._partials = torch.empty(1, device=device)
        self._no_timings = torch.empty(1, dtype=torch.int64, device=device)
        self.device_bytes = sum(
            x.nbytes for x in (self._weights, self.cache, self.scratch, self.states)
        )
        self._compiled: set[tuple[r.Tile, Variant]] = set()
        if not IS_INTERPRETED:
            self.prepare(1)

    def blocks(self, tile: r.Tile) -> int:
        return self._multiprocessors * (1 if tile.is_large else TUNING.blocks)

    def prepare(self, rows: int) -> None:
        bucket, variant = row_bucket(rows), self._variant
        if (bucket, variant) not in self._installed:
            self.install(self.plan(bucket))
            if not IS_INTERPRETED and (self.program.tile(bucket), variant) not in self._compiled:
                self._compile(self._installed[bucket, variant])
                self._compiled.add((self.program.tile(bucket), variant))

    def _switch_to(self, variant: Variant) -> None:
        """Makes `program` that of a variant, which shares the weights and the cache."""
        config, operands = self._config, self.program.operands
        if variant not in self._programs:
            program = Program(config, gpu_of(str(self._device)), variant, operands)
            if (size := row_bucket(config.max_rows) * program.row_bytes // 4) > len(self.scratch):
                self.scratch = torch.empty(size, device=self._device)
            self._programs[variant] = program
        self.program, self._variant = self._programs[variant], variant

    def _compile(self, installed: _Installed) -> None:
        """Compiles by a launch that claims no task, so that no timed step has to."""
        logger.info("compiling the kernel, unless Triton has it cached")
        installed.counters.zero_()
        table = torch.zeros(int(r.HEADER), dtype=torch.int32, device=self._device)
        self._launch(installed, table, self._no_timings, end=0)

    def plan(self, rows: int) -> Plan:
        plan = self.program.plan(rows)
        if folder := self._config.plan_folder:
            dump(plan, folder)
            with self._on_device():
                compiled = compile_for(current_target(), self.program.constants(rows))
            for name, text in compiled.texts.items():
                with replacing(folder / f"kernel-{rows}-rows.{name}") as file:
                    file.write(text.encode())
        return plan

    def install(self, plan: Plan) -> None:
        tables = [to_device(table, self._device) for table in self.program.tables(plan)]
        size = int(r.EVENTS) + len(plan.event_sizes) * int(r.LINE)
        counters = torch.empty(size + len(tables[0]), dtype=torch.int32, device=self._device)
        order = [task.instruction for task in plan.tasks]
        reductions = [
            (op, bisect_left(order, index), bisect_right(order, index))
            for index, op in enumerate(plan.instructions)
            if op.opcode == Opcode.ALL_REDUCE
        ]
        self._installed[plan.rows, self._variant] = _Installed(plan, tables, counters, reductions)

    def run(self, step: Step) -> StepResult:
        config, rows = self._config, sum(len(span.tokens) for span in step.spans)
        steps.check(step, config, self._vocabulary)
        if any(span.first_seen for span in step.spans):
            raise UnsupportedOpError("the Triton kernel cannot run a span with first_seen")
        lookup = step.multi_step and step.multi_step.lookup
        most_rows = rows * (1 + lookup.length) if lookup else rows
        self._switch_to(step.variant)
        self.prepare(most_rows)
        installed = self._installed[row_bucket(most_rows), self._variant]
        plan = installed.plan
        for name, buffer in plan.inputs.items():
            values = torch.as_tensor(
                step.input(name, plan.buffers[buffer].width)[:rows], device=self._device
            )
            self._view(plan, buffer)[:rows] = values
        for group, source, target in step.page_copies:
            for pages in self._pages(group):
                pages[:, target] = pages[:, source]
        words = self._execute(installed, step, rows)
        if step.multi_step:
            return StepResult([], {}, steps.iterations_of(words, step))
        argmax_ids = steps.argmax_ids_of(words)

        def output(name: str) -> Any:
            if name == LAYER_STATES:
                return np.concatenate([output(str(layer)) for layer in step.layers], axis=1)
            count = len(argmax_ids) if plan.buffers[plan.outputs[name]].selected else rows
            view = self._view(plan, plan.outputs[name])[:count]
            return view.to(self._result_type) if self._result_type else view.cpu().numpy()

        return StepResult(argmax_ids, {name: output(name) for name in step.outputs})

    def cache_parts(self, group: int | None, index: int) -> list[Any]:
        if group is None:
            size = self._config.graph.state_floats
            return [self.states[index * size :][:size]]
        return [pages[:, index] for pages in self._pages(group)]

    def _pages(self, group: int) -> Iterator[Any]:
        for record in self.program.placement.in_group(group).values():
            shape = 2 * record.heads, record.pages, self._config.page_size * record.head_dim
            yield self.cache[record.offset :][: math.prod(shape)].view(shape)

    def _launch(self, installed: _Installed, table: Any, timings: Any, end: int) -> None:
        plan, tables, counters, _ = installed
        constants = self.program.constants(plan.rows, timings is not self._no_timings)
        tile = constants["TILE"]
        with self._on_device(), np.errstate(all="ignore"):  # The interpreter is NumPy.
            persistent[(self.blocks(tile),)](
                *(*tables, self._weights, self.scratch, self.cache, self.states, self._partials),
                *(table, counters, counters[-len(tables[0]) :]),
                *(self._peaks, timings, len(tables[0]), len(self.program.argmax_parts)),
                *(self.most_polls, end),
                **{name: for_kernel(value) for name, value in constants.items()},
                **launch_options(tile),
            )

    def _execute(self, installed: _Installed, step: Step, rows: int) -> list[int]:
        """Returns the step's table as the kernel leaves it."""
        plan, tables, counters, reductions = installed
        segments, slot_floats = self._room_for_segments(step), self._config.graph.state_floats
        table = to_device(steps.encode(step, plan.rows, segments, slot_floats), self._device)
        num_tasks = len(tables[0])
        timings = self._no_timings
        if self.profile:
            count = min(step.multi_step.limits) if step.multi_step else 1
            timings = torch.zeros((count, num_tasks, 4), dtype=torch.int64, device=self._device)
        counters.zero_()
        # The stream orders the launches and the collectives, so the host waits for none of them.
        for op, first, end in reductions:
            self._launch(installed, table, timings, first)
            is_selected = plan.buffers[op.input].selected
            if count := sum(span.num_outputs for span in step.spans) if is_selected else rows:
                assert self._config.ranks
                sums = self._config.ranks.all_reduce(self._view(plan, op.input)[:count])
                self._view(plan, op.output)[:count] = sums
            for task in plan.tasks[first:end]:
                counters[int(r.EVENTS) + task.signal * int(r.LINE)].fill_(1)
            counters[int(r.CURSOR)].fill_(end)
        self._launch(installed, table, timings, int(r.ENDED))
        words: list[int] = table.tolist()
        if stalled := words[r.STALLED]:
            raise TimeoutError(
                f"the kernel stalled at task {stalled - 1} of {num_tasks}. "
                "enforce_eager=True runs the model without it."
            )
        for each in timings.cpu().numpy() if self.profile else ():
            if self.profile and each.any():
                self.profile.add(plan, rows, each[:-1])
        return words

    def _room_for_segments(self, step: Step) -> int:
        """Makes room for what the parts of attention leave each other, and returns its segments."""
        positions, most = steps.most_positions(step), 0
        for heads in self.program.heads:
            most = max(most, ceil_div(positions, heads.segment))
            floats = (
                SMALL_ROWS * heads.number * heads.group * (int(PARTIAL_HEADER) + heads.padded_size)
            )
            if most * floats > len(self._partials):
                self._partials = torch.empty(2 * most * floats, device=self._device)
        return most

    def _on_device(self) -> Any:
        return nullcontext() if IS_INTERPRETED else torch.cuda.device(self._device)

    def _view(self, plan: Plan, buffer: int) -> Any:
        offset, stride, width, *_ = plan.buffers[buffer]
        return self.scratch.as_strided((plan.rows, width), (stride // 4, 1), offset // 4)
