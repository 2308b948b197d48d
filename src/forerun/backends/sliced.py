"""Runs one long step of an encoder in slices, so that other steps can run between them.

A plan's tasks come in an order in which one worker could run them. So any run of them is a plan
too, once the earlier ones are done, and where it is cut changes no bit.
"""

from collections.abc import Generator, Iterator

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import BackendConfig, Encoder
from forerun.backends.cpu import CpuBackend
from forerun.backends.step import NamedRows, Span
from forerun.graph.plan import pack_records
from forerun.graph.planner import row_bucket
from forerun.graph.weights import Weight
from forerun.layout import Opcode, Task

SLICE_PRODUCTS = 1 << 32  # multiplications for each thread, which take about a tenth of a second


def whole_span(rows: int, config: BackendConfig) -> Span:
    """Returns the span of an encoder's input, whose pages are the cache's first."""
    tables = [list(range(pages)) for pages in config.num_pages]
    return Span((0,) * rows, 0, tables, 0, is_bidirectional=True)


class SlicedBackend(CpuBackend, Encoder):
    """Runs one block of up to `max_rows` rows at a time."""

    commits_as_used = False  # A block may fill its cache.

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._plan = self.plan(row_bucket(config.max_rows))
        self._make_program = self._program_maker(self._plan)

    def encode(self, inputs: NamedRows) -> Generator[None, None, NDArray[np.float32]]:
        plan, rows = self._plan, len(next(iter(inputs.values())))
        for name, buffer in plan.inputs.items():
            self._view(plan, buffer)[:rows] = inputs[name]
        spans = (whole_span(rows, self.config),)
        for tasks in self._slices(rows):
            signals = [task.signal for task in tasks]
            sizes = np.bincount(signals, minlength=len(plan.event_sizes)).tolist()
            program = self._make_program(tasks=pack_records(tasks), event_sizes=sizes)
            program.run(self._pool, spans, self.scratch, None, ())
            yield
        return np.hstack([self._view(plan, buffer)[:rows] for buffer in plan.outputs.values()])

    def _slices(self, rows: int) -> Iterator[list[Task]]:
        tasks, products = list[Task](), 0
        for task in self._plan.tasks:
            is_full = products >= SLICE_PRODUCTS * self.config.num_threads
            if is_full and not task.part:  # The parts of a tile leave each other their sums.
                yield tasks
                tasks, products = [], 0
            tasks.append(task)
            products += max(0, min(task.row_end, rows) - task.row_begin) * self._cost(task, rows)
        yield tasks

    def _cost(self, task: Task, rows: int) -> int:
        """Returns a task's multiplications for each of its rows. Those of other ops are few."""
        plan, columns = self._plan, task.column_end - task.column_begin
        op = plan.instructions[task.instruction]
        if op.opcode == Opcode.ATTEND:
            return 2 * columns * plan.caches[op.cache].head_dim * rows
        if op.opcode == Opcode.LINEAR and isinstance(weight := plan.operands[op.weight], Weight):
            return columns * weight.shape[1]
        return 0
