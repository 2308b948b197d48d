"""Defines the backend for a model that is larger than its GPU."""

import time

from forerun.backends.backend import BackendConfig
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.crossing import CrossingJob, Crossings
from forerun.backends.cuda.device import Device
from forerun.backends.cuda.job import Job
from forerun.backends.cuda.memory import Budget
from forerun.backends.cuda.program import Program
from forerun.backends.cuda.records import FEW_ROWS
from forerun.backends.cuda.scratch import Scratch
from forerun.backends.cuda.streaming import Places, StreamingJob, place_bytes, places_of
from forerun.backends.step import Step, StepResult
from forerun.graph.graph import Graph
from forerun.graph.ops.experts import ExpertLinear
from forerun.graph.ops.linear import Linear
from forerun.graph.splitting import split_graph
from forerun.graph.variants import Variant

# These are first guesses: a thread's multiplications in a second, and the bytes of the bus.
THREAD_RATE, BUS_RATE = 1e11, 1e10
MEMORY = 0.7  # the decay of the measured times, for each step


class SplitBackend(CudaBackend):
    """Has the CPU compute with the weights that it holds, or streams those if that is quicker."""

    def __init__(
        self, config: BackendConfig, device: Device, is_eager: bool, budget: Budget
    ) -> None:
        self._graphs: dict[Variant, Graph] = {}
        self._streaming: dict[Variant, tuple[Program, Places]] = {}
        super().__init__(config, device, is_eager, budget=budget)
        self.crossings, self.runs_multi_step = Crossings(self.memory), False
        if config.max_rows > FEW_ROWS:
            self._streamed(Variant(config.takes_adapters, (), config.image_rules))
        on_cpu = config.split.on_cpu
        work = sum(
            op.width * op.weight.shape[1]
            for op in config.graph.ops
            if isinstance(op, Linear | ExpertLinear) and op.weight in on_cpu
        )
        # What a row takes on the CPU, and what a whole step takes that streams.
        self.row_seconds = work / (THREAD_RATE * config.num_threads)
        self.stream_seconds = sum(config.weights[weight].size for weight in on_cpu) / BUS_RATE

    def _graph_of(self, variant: Variant) -> Graph:
        if variant not in self._graphs:  # Steps of all sizes then share the CPU's parts.
            self._graphs[variant] = split_graph(super()._graph_of(variant), self.config.split)
        return self._graphs[variant]

    def _streamed(self, variant: Variant) -> tuple[Program, Places]:
        if variant not in self._streaming:
            config = self.config
            graph = super()._graph_of(variant)
            scratch = Scratch.of(graph, config.formats, config.max_rows, variant.is_adapted)
            size = place_bytes(config.formats, config.split.on_cpu)
            start = self.memory.area("streamed", 2 * size)
            places = places_of(scratch.lowered, config.split.on_cpu, start, size)
            self._streaming[variant] = self._built(scratch, places), places
        return self._streaming[variant]

    def _streams(self, rows: int) -> bool:
        return rows > FEW_ROWS and rows * self.row_seconds > self.stream_seconds

    def _job(self, step: Step) -> Job:
        job = super()._job(step)
        if step.adapters:
            self.crossings.hold(step.adapters)
        if not self._streams(job.rows):
            return CrossingJob(**vars(job), crossings=self.crossings)
        job.program, places = self._streamed(step.variant)
        job.kernels = self.kernels
        return StreamingJob(**vars(job), places=places)

    def run(self, step: Step) -> StepResult:
        rows, began = sum([len(span.tokens) for span in step.spans]), time.perf_counter()
        programs, result = self._num_prepared(), super().run(step)
        seconds = (1 - MEMORY) * (time.perf_counter() - began)
        if programs != self._num_prepared():  # Most of that time will not come again.
            return result
        if self._streams(rows):
            self.stream_seconds = MEMORY * self.stream_seconds + seconds
        elif rows > 4 * FEW_ROWS:  # Fewer rows wait for memory, and not for arithmetic.
            self.row_seconds = MEMORY * self.row_seconds + seconds / rows
        return result

    def _num_prepared(self) -> int:
        return len(self._programs) + len(self._streaming) + self.crossings.num_parts

    def close(self) -> None:
        if crossings := vars(self).get("crossings"):
            crossings.relay.stop()
        super().close()
