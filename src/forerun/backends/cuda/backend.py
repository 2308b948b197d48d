"""Defines the backend that runs steps on a GPU, with the bits of the CPU's."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forerun import native
from forerun.arithmetic import ceil_div
from forerun.backends.backend import Backend, BackendConfig, Link
from forerun.backends.chain import run_ahead
from forerun.backends.cuda import probes
from forerun.backends.cuda.adapters import Adapters
from forerun.backends.cuda.chain import Chain
from forerun.backends.cuda.device import Device, DeviceError, DeviceFullError, Grid
from forerun.backends.cuda.job import Job
from forerun.backends.cuda.memory import Budget, DeviceMemory
from forerun.backends.cuda.picks import rule_of
from forerun.backends.cuda.program import Program
from forerun.backends.cuda.records import FEW_ROWS, TABLES_BYTES, WORK_BYTES, Launch
from forerun.backends.cuda.scratch import HEAD_ROWS, Scratch
from forerun.backends.cuda.source import KernelSet
from forerun.backends.cuda.upload import Upload, uploaded
from forerun.backends.picks import Pick
from forerun.backends.step import Iteration, MultiStep, Step, StepResult
from forerun.graph.graph import Graph
from forerun.graph.lowering import row_stride
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend
from forerun.graph.ops.rows import AllReduce, Embed
from forerun.graph.plan import pack_records
from forerun.graph.variants import PLAIN, Variant
from forerun.graph.verifier import write_plan
from forerun.graph.weights import Weight
from forerun.layout import CHUNK_POSITIONS, PARTIAL_HEADER
from forerun.model_config import LARGEST_SIZE

MOST_MERGED_CHUNKS = WORK_BYTES // 12  # The persistent kernel keeps three floats for each.
MULTI_STEP_SECONDS = 0.03  # A stream's pieces and a new request both wait for a launch to end.


class CudaBackend(Backend):
    """Runs a step of few rows as one persistent kernel, and a larger one op by op."""

    has_plans = picks = True
    kept_rows = HEAD_ROWS

    def __init__(
        self,
        config: BackendConfig,
        device: Device,
        is_eager: bool = False,
        kernels: KernelSet | None = None,
        budget: Budget | None = None,
    ) -> None:
        """If it `is_eager`, every step runs as a large one does.

        It uses a larger model's `kernels`, if it is given those.
        """
        self.config, self.device, graph = config, device, config.graph
        self._loaded = kernels or KernelSet.of(graph, config.formats)
        self.kernels = device.load(self._loaded)
        lender = config.lender.memory if isinstance(config.lender, CudaBackend) else None
        budget = budget or Budget()
        self.memory: DeviceMemory = DeviceMemory(device, config, budget, lender)
        self._gather = device.gather_among(config.ranks) if config.ranks else None
        self.runs_multi_step = not graph.inputs  # Only the host knows those, such as positions.
        self._last: Job | None = None  # of the last single step
        self._step_seconds = 0.0  # of a multi-step's
        self._programs: dict[tuple[int, Variant], Program] = {}  # by their most rows
        self._few_rows = 0 if is_eager else FEW_ROWS
        self._variant, self._loss = PLAIN, ""  # of the last step; why the device is lost
        vocabulary = min(
            (op.table.shape[0] for op in graph.ops if isinstance(op, Embed)), default=LARGEST_SIZE
        )
        groups = list(zip(config.num_pages, (g.window for g in graph.cache_groups), strict=True))
        slots = config.num_states if graph.state_floats else 0
        self._adapters = Adapters(self.memory)
        self._limits = native.core().StepLimits(
            config.max_rows, vocabulary, config.page_size, slots, groups
        )
        if config.ranks:
            width = max(op.width for op in graph.ops if isinstance(op, AllReduce))
            rows = config.ranks.size * max(config.max_rows, FEW_ROWS)
            self.memory.area("gathered", rows * row_stride(width))
        attention = (op for op in graph.ops if isinstance(op, Attend))
        floats = max(
            (op.heads * (PARTIAL_HEADER + op.cache.padded_dim) for op in attention), default=1
        )
        chunks = ceil_div(max(config.num_pages, default=0) * config.page_size, CHUNK_POSITIONS)
        self._most_partials = min(FEW_ROWS * chunks, budget.partial_bytes // (4 * floats))
        self.memory.area("partials", 4 * floats * self._most_partials)
        for rows in (config.max_rows, 1):  # Their memory is taken now, before another program can.
            self._program(
                rows, Variant(config.takes_adapters, (), config.image_rules) if rows > 1 else PLAIN
            )

    @property
    def device_bytes(self) -> int:  # type: ignore[override]
        return self.memory.size if "memory" in vars(self) else 0

    def prepare(self, rows: int) -> None:
        self._program(rows, self._variant)

    def _program(self, rows: int, variant: Variant) -> Program:
        config, is_few = self.config, rows <= self._few_rows
        rows = (
            1 << (max(rows, 1) - 1).bit_length() if is_few else max(config.max_rows, FEW_ROWS + 1)
        )
        if (rows, variant) not in self._programs:
            formats = config.split.with_slots(config.formats)
            scratch = Scratch.of(self._graph_of(variant), formats, rows, variant.is_adapted)
            program = self._programs[rows, variant] = self._built(scratch)
            if config.plan_folder:
                write_plan(program.plan, config.plan_folder)
        return self._programs[rows, variant]

    def _graph_of(self, variant: Variant) -> Graph:
        return variant.of(self.config.graph)

    def _built(self, scratch: Scratch, streamed: Mapping[Op, Mapping[Weight, int]] = {}) -> Program:
        opcodes = self._loaded.opcodes.union(op.opcode for op in scratch.lowered.instructions)
        self._loaded = self._loaded._replace(opcodes=opcodes)  # A variant may have more.
        self.kernels = self.device.load(self._loaded)
        self.memory.area("scratch", scratch.size)
        return Program(scratch, self.memory, streamed)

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
        if step.multi_step:
            return self._run_ahead(step, step.multi_step)
        return self.run_chain([Link(self, step)])[0]

    def run_chain(self, links: Sequence[Link]) -> list[StepResult]:
        with self._watched():
            jobs = [cast(CudaBackend, link.backend)._job(link.step) for link in links]
            began, chain = time.perf_counter(), Chain(links, jobs)
            results = chain.run()
            self.native_seconds += time.perf_counter() - began
            self._last = jobs[0]
            for link, job, common in zip(links[: len(results)], jobs, chain.commons, strict=False):
                if profile := link.backend.profile:
                    stamps = np.empty(2 * len(job.program.plan.tasks), np.int64)
                    self.device.download(common.stamps, stamps)
                    profile.add(job.program.plan, job.rows, job.program.timings(stamps))
        return results

    def _run_ahead(self, step: Step, multi: MultiStep) -> StepResult:
        """Runs as many steps in one launch as take a short while. Only that can end at a stop."""
        count = min(*multi.limits, int(MULTI_STEP_SECONDS / (self._step_seconds or np.inf)))
        count = max(1, count) if len(step.spans) <= self._few_rows else 1
        spans = tuple([s._replace(stops=e) for s, e in zip(step.spans, multi.stops, strict=True)])
        began, step = time.perf_counter(), step._replace(spans=spans, multi_step=None)
        found = run_ahead(step, [self] * count, [count] * len(spans))
        self._step_seconds = (time.perf_counter() - began) / len(found[0])
        iterations = [
            [Iteration(span.start + i, [token], 0, (), 0) for i, (token, _) in enumerate(own)]
            for span, own in zip(spans, found, strict=True)
        ]
        return StepResult([], {}, iterations)

    def _job(self, step: Step) -> Job:
        """Makes a step's page copies, and chooses its program."""
        rows, selected, chunks = 0, 0, 0
        for span in step.spans:
            rows, selected = rows + len(span.tokens), selected + span.num_outputs
            chunks = max(chunks, ceil_div(span.start + len(span.tokens), CHUNK_POSITIONS))
            if span.picks and len(span.picks) != span.num_outputs:
                raise ValueError("a span must have a pick for each output row")
        has_room = chunks == 1 or (
            rows * chunks <= self._most_partials and chunks <= MOST_MERGED_CHUNKS
        )
        self._variant, memory = step.variant, self.memory
        program = self._program(rows if has_room else FEW_ROWS + 1, self._variant)
        for group, source, target in step.page_copies:
            self._copy(memory.page_runs(group, target)[:, 0], *memory.page_runs(group, source).T)
        adapters = self._adapters.of(step)
        parts = self.kernels, self._limits, adapters, self._gather, bool(self.profile)
        return Job(step, rows, selected, program, memory, *parts)

    def pick(self, row: int, pick: Pick) -> int:
        job = self._last
        if not (job and job.program.num_logits and 0 <= row < job.selected <= self.kept_rows):
            raise ValueError("the last step has left no such row of logits")
        program, scratch = job.program, self.memory.area("scratch")

        def put(upload: Upload) -> Launch:
            blank = upload.put(bytes(TABLES_BYTES))  # as its tables, and then for its result
            rule = upload.put(pack_records([rule_of(pick, program.num_logits, upload)]))
            return program.common._replace(tables=blank, picked=blank, rules=rule, scratch=scratch)

        with self._watched():
            common = uploaded(self.memory, put)
            self.device.launch(job.kernels, *program.picking(common, row))
            self.device.download(common.picked, token := np.empty(1, np.int32))
        return int(token[0])

    def refresh(self, array: NDArray[Any], begin: int = 0, end: int | None = None) -> None:
        with self._watched():
            self.memory.refresh(array, begin, end)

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
