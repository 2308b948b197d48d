"""Defines the backend that runs steps on a GPU, with the bits of the CPU's."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.arithmetic import ceil_div
from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.cuda import probes
from forerun.backends.cuda.adapters import Adapters
from forerun.backends.cuda.device import Device, DeviceError, DeviceFullError, Grid
from forerun.backends.cuda.memory import DeviceMemory
from forerun.backends.cuda.program import STAMP_BYTES, Program
from forerun.backends.cuda.records import FEW_ROWS, WORK_BYTES, Launch
from forerun.backends.cuda.scratch import HEAD_ROWS, Scratch
from forerun.backends.cuda.source import KernelSet
from forerun.backends.step import Step, StepResult
from forerun.graph.graph import LAYER_STATES
from forerun.graph.ops.attention import Attend
from forerun.graph.ops.rows import Embed
from forerun.graph.variants import PLAIN, Variant
from forerun.graph.verifier import write_plan
from forerun.layout import CHUNK_POSITIONS, PARTIAL_HEADER

# A poll takes about half a microsecond, so this is a second. A sound phase takes milliseconds.
PATIENCE = 1 << 21
MOST_PARTIAL_BYTES = 64 << 20  # A step whose attention would leave more runs as a large one does.
MOST_MERGED_CHUNKS = WORK_BYTES // 12  # The persistent kernel keeps three floats for each.


class CudaBackend(Backend):
    """Runs a step of few rows as one persistent kernel, and a larger one op by op."""

    has_plans = True

    def __init__(
        self,
        config: BackendConfig,
        device: Device,
        is_eager: bool = False,
        kernels: KernelSet | None = None,
    ) -> None:
        """If it `is_eager`, every step runs as a large one does.

        It uses a larger model's `kernels`, if it is given those.
        """
        self.config, self.device, graph = config, device, config.graph
        self._loaded = kernels or KernelSet.of(graph, config.formats)
        self.kernels = device.load(self._loaded)
        self.memory = DeviceMemory(device, config)
        self._programs: dict[tuple[int, Variant], Program] = {}  # by their most rows
        self._few_rows = 0 if is_eager else FEW_ROWS
        self._variant, self._loss = PLAIN, ""  # of the last step; why the device is lost
        vocabulary = min(
            (op.table.shape[0] for op in graph.ops if isinstance(op, Embed)), default=1
        )
        groups = list(zip(config.num_pages, (g.window for g in graph.cache_groups), strict=True))
        slots = config.num_states if graph.state_floats else 0
        self._adapters = Adapters(self.memory)
        self._limits = native.core().StepLimits(
            config.max_rows, vocabulary, config.page_size, slots, groups
        )
        # The barrier's counter and the argmax ids come before a step's tables.
        self._result_bytes = 8 * (1 + config.max_rows)
        attention = (op for op in graph.ops if isinstance(op, Attend))
        floats = max(
            (op.heads * (PARTIAL_HEADER + op.cache.padded_dim) for op in attention), default=1
        )
        chunks = ceil_div(max(config.num_pages, default=0) * config.page_size, CHUNK_POSITIONS)
        self._most_partials = min(FEW_ROWS * chunks, MOST_PARTIAL_BYTES // (4 * floats))
        self.memory.area("partials", 4 * floats * self._most_partials)
        for rows in (config.max_rows, 1):  # Their memory is taken now, before another program can.
            self._program(
                rows, Variant(config.takes_adapters, (), config.image_rules) if rows > 1 else PLAIN
            )
        self.device_bytes = self.memory.size

    def prepare(self, rows: int) -> None:
        self._program(rows, self._variant)

    def _program(self, rows: int, variant: Variant) -> Program:
        config, is_few = self.config, rows <= self._few_rows
        rows = (
            1 << (max(rows, 1) - 1).bit_length() if is_few else max(config.max_rows, FEW_ROWS + 1)
        )
        if (rows, variant) not in self._programs:
            scratch = Scratch.of(variant.of(config.graph), config.formats, rows, variant.is_adapted)
            opcodes = self._loaded.opcodes.union(op.opcode for op in scratch.lowered.instructions)
            self._loaded = self._loaded._replace(opcodes=opcodes)  # A variant may have more.
            self.kernels = self.device.load(self._loaded)
            self.memory.area("scratch", scratch.size)
            program = self._programs[rows, variant] = Program(scratch, self.memory)
            if config.plan_folder:
                write_plan(program.plan, config.plan_folder)
        return self._programs[rows, variant]

    def check(self) -> None:
        if self._loss:
            raise DeviceError(f"the GPU is lost, and Forerun must start again: {self._loss}")

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Remembers any fault but a lack of memory. A card's context stays broken after one."""
        self.check()
        try:
            yield
        except DeviceFullError:
            raise
        except DeviceError as error:
            self._loss = str(error)
        self.check()

    def run(self, step: Step) -> StepResult:
        rows, selected, chunks = 0, 0, 0
        for span in step.spans:
            rows, selected = rows + len(span.tokens), selected + span.num_outputs
            chunks = max(chunks, ceil_div(span.start + len(span.tokens), CHUNK_POSITIONS))
        has_room = chunks == 1 or (
            rows * chunks <= self._most_partials and chunks <= MOST_MERGED_CHUNKS
        )
        self._variant = step.variant
        with self._watched():
            if step.adapters:
                self._adapters.hold(step.adapters)
            program = self._program(rows if has_room else FEW_ROWS + 1, self._variant)
            began = time.perf_counter()
            common = self._upload(step, program, rows)
            outputs = self._run_passes(step, program, common, rows, selected)
            results = np.empty(2 + selected, np.int32)
            self.device.download(common.counter, results)
            self.native_seconds += time.perf_counter() - began
            if results[0] < 0:
                raise DeviceError("its blocks waited too long for each other")
            if self.profile:
                stamps = np.empty(2 * len(program.plan.tasks), np.int64)
                self.device.download(common.stamps, stamps)
                self.profile.add(program.plan, rows, program.timings(stamps))
        return StepResult(results[2:].tolist(), outputs)

    def _upload(self, step: Step, program: Program, rows: int) -> Launch:
        """Checks a step, puts all that it brings on the device, and returns its addresses."""
        memory, device, first = self.memory, self.device, self._result_bytes
        start = memory.area("step")
        adapters = [self._adapters.addresses[s.adapter] if s.adapter else 0 for s in step.spans]
        tables = self._limits.lay_out(step.spans, start + first, adapters)
        if (moved := memory.area("step", 1 << (first + len(tables)).bit_length())) != start:
            tables = self._limits.lay_out(step.spans, moved + first, adapters)
        device.upload(moved, np.frombuffer(bytes(first) + tables, np.uint8))
        for group, source, target in step.page_copies:
            self._copy(memory.page_runs(group, target)[:, 0], *memory.page_runs(group, source).T)
        scratch, stamps = memory.area("scratch", program.scratch.size), 0
        for name, index in program.plan.inputs.items():
            buffer = program.plan.buffers[index]
            padded = np.zeros((rows, buffer.stride // 4), np.float32)
            padded[:, : buffer.width] = step.input(name, buffer.width)[:rows]
            device.upload(scratch + buffer.offset, padded)
        if self.profile:
            blank = np.zeros(STAMP_BYTES * len(program.plan.tasks), np.uint8)
            device.upload(stamps := memory.area("stamps", blank.size), blank)
        addresses = {"tables": moved + first, "argmax_ids": moved + 8, "counter": moved}
        addresses |= {"scratch": scratch, "partials": memory.area("partials"), "stamps": stamps}
        addresses |= {"states": memory.states, "slot_floats": self.config.graph.state_floats}
        return Launch(0, 0, patience=PATIENCE, **addresses)

    def _run_passes(
        self, step: Step, program: Program, common: Launch, rows: int, selected: int
    ) -> dict[str, NDArray[np.float32]]:
        """Launches a step's kernels, and returns the outputs that it wants."""
        scratch, layers = program.scratch, list(map(str, step.layers))
        names = [
            each for name in step.outputs for each in (layers if name == LAYER_STATES else [name])
        ]
        indices = {name: program.plan.outputs[name] for name in names}
        found = {}
        for name, index in indices.items():
            buffer = scratch.buffers[index]
            found[name] = np.empty(
                (selected if buffer.selected else rows, buffer.stride // 4), np.float32
            )
        for each in [program.body, *program.head[: ceil_div(selected, HEAD_ROWS)]]:
            is_body = each is program.body
            count = selected if is_body else min(HEAD_ROWS, selected - each.first_row)
            for grid, launch in each.each(common, rows, count):
                self.device.launch(self.kernels, grid, launch)
            for name, index in indices.items():
                part = found[name] if is_body else found[name][each.first_row :][:count]
                if part.size and is_body != scratch.is_of_head(index):
                    offset = scratch.buffer(index, each.first_row).offset
                    self.device.download(common.scratch + offset, part)
        found = {name: found[name][:, : scratch.buffers[i].width] for name, i in indices.items()}
        if LAYER_STATES in step.outputs:
            found[LAYER_STATES] = np.concatenate([found[name] for name in layers], axis=1)
        return {name: found[name] for name in step.outputs}

    def _copy(self, *columns: NDArray[np.int64]) -> None:
        """Makes copies on the device, from their targets, sources and sizes."""
        copies = np.stack(columns, axis=1)
        self.device.upload(address := self.memory.area("copies", copies.nbytes), copies)
        self.device.launch(self.kernels, Grid("copy", len(copies)), Launch(address, len(copies)))

    def _staged(self, group: int | None, index: int) -> tuple[NDArray[np.int64], ...]:
        """Returns where a page's runs lie in one piece, where in the cache, and their sizes."""
        places, sizes = self.memory.page_runs(group, index).T
        return self.memory.area("page", int(sizes.sum())) + np.cumsum(sizes) - sizes, places, sizes

    def size_of(self, group: int | None) -> int:
        return int(self.memory.page_runs(group, 0)[:, 1].sum())

    def read(self, group: int | None, index: int) -> NDArray[np.uint8]:
        with self._watched():
            staged, places, sizes = self._staged(group, index)
            self._copy(staged, places, sizes)
            self.device.download(int(staged[0]), data := np.empty(sizes.sum(), np.uint8))
        return data

    def write(self, group: int | None, index: int, data: memoryview) -> None:
        with self._watched():
            staged, places, sizes = self._staged(group, index)
            self.device.upload(int(staged[0]), np.frombuffer(data, np.uint8, sizes.sum()))
            self._copy(places, staged, sizes)

    def rates(self) -> tuple[float, float, float]:
        return probes.rates(self.device, self.kernels)

    def close(self) -> None:
        if "memory" in vars(self):
            self.memory.close()
        super().close()
