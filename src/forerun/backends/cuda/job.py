"""Takes one step through a device: its tables and inputs there, its launches, and its outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.backends.cuda.device import Gather, Kernels
from forerun.backends.cuda.memory import DeviceMemory
from forerun.backends.cuda.picks import put_rules
from forerun.backends.cuda.program import STAMP_BYTES, Pass, Program
from forerun.backends.cuda.records import Launch
from forerun.backends.cuda.scratch import HEAD_ROWS
from forerun.backends.cuda.upload import Upload
from forerun.backends.step import NamedRows, Step
from forerun.graph.graph import LAYER_STATES, LOGITS
from forerun.graph.op import Op
from forerun.graph.ops.rows import AllReduce
from forerun.layout import Buffer

# A poll takes about half a microsecond, so this is a second. A sound phase takes milliseconds.
PATIENCE = 1 << 21


@dataclass
class Job:
    """A Job is a step, with all that its backend gives it to run."""

    step: Step
    rows: int
    selected: int
    program: Program
    memory: DeviceMemory
    kernels: Kernels
    limits: Any  # the native core's StepLimits
    adapters: Sequence[int]  # by span
    gather: Gather | None
    is_profiled: bool

    def put(self, upload: Upload, counter: int, picked: int) -> Launch:
        """Checks the step, and returns the addresses that its launches share."""
        memory, program, spans = self.memory, self.program, self.step.spans
        tables = upload.put(self.limits.lay_out(spans, upload.end, self.adapters))
        stamps = self.is_profiled and upload.put(bytes(STAMP_BYTES * len(program.plan.tasks)))
        rules = put_rules(spans, program.num_logits, upload) if program.num_logits else 0
        return program.common._replace(
            tables=tables,
            rows=self.rows,
            selected=self.selected,
            scratch=memory.area("scratch", program.scratch.size),
            rules=rules,
            picked=picked,
            counter=counter,
            patience=PATIENCE,
            stamps=stamps,
        )

    def upload_inputs(self, common: Launch) -> None:
        for name, index in self.program.plan.inputs.items():
            buffer = self.program.plan.buffers[index]
            padded = np.zeros((self.rows, buffer.stride // 4), np.float32)
            given = self.memory.config.input(self.step, name, buffer.width)
            padded[:, : buffer.width] = given[: self.rows]
            self.memory.device.upload(common.scratch + buffer.offset, padded)

    def launches(self, common: Launch, part: Pass) -> Iterator[str]:
        """Launches the kernels of a pass, and yields the name of each."""
        count = self._selected_in(part)
        for grid, launch, pauses in part.each(common, count):
            for op in pauses:
                self.pause(op, common, count if op.selected else self.rows)
            if grid.blocks:
                self.memory.device.launch(self.kernels, grid, launch)
                yield grid.kernel

    def pause(self, op: Op, common: Launch, rows: int) -> None:
        """Does the host's work before an op that has so many rows, which is an all-reduce."""
        assert isinstance(op, AllReduce) and self.gather
        if rows:
            own = self.program.scratch.buffer_of(op.x)
            self.gather(common.scratch + own.offset, common.gathered, rows * own.stride)

    def run(self, common: Launch) -> NamedRows:
        """Launches all kernels, and returns the outputs that the step wants."""
        program, wanted, layers = self.program, self.step.outputs, list(map(str, self.step.layers))
        names = [each for name in wanted for each in (layers if name == LAYER_STATES else [name])]
        indices = {name: program.plan.outputs[name] for name in names}
        found = {name: self._blank(program.plan.buffers[i]) for name, i in indices.items()}
        for part in [program.body, *program.head[: ceil_div(self.selected, HEAD_ROWS)]]:
            list(self.launches(common, part))
            for name, index in indices.items():
                if (part is program.body) != program.scratch.is_of_head(index):
                    self._download(common, part, name, found[name])
        found = {n: found[n][:, : program.plan.buffers[i].width] for n, i in indices.items()}
        if LAYER_STATES in wanted:
            found[LAYER_STATES] = np.concatenate([found[name] for name in layers], axis=1)
        return {name: found[name] for name in wanted}

    def _selected_in(self, part: Pass) -> int:
        is_body = part is self.program.body
        return self.selected if is_body else min(HEAD_ROWS, self.selected - part.first_row)

    def _blank(self, buffer: Buffer) -> NDArray[np.float32]:
        rows = self.selected if buffer.selected else self.rows
        return np.empty((rows, buffer.stride // 4), np.float32)

    def _download(self, common: Launch, part: Pass, name: str, rows: NDArray[np.float32]) -> None:
        """Fills in the rows that a pass has made, but for the logits of spans that have picks."""
        buffer = self.program.scratch.buffer(self.program.plan.outputs[name], part.first_row)
        first = part.first_row
        end = first + self._selected_in(part) if buffer.selected else len(rows)
        ranges, row = [] if name == LOGITS else [(first, end)], 0
        for span in self.step.spans if name == LOGITS else ():
            if span.picks is None:
                ranges.append((max(row, first), min(row + span.num_outputs, end)))
            row += span.num_outputs
        for begin, stop in ranges:
            if begin < stop:
                address = common.scratch + buffer.offset + (begin - first) * buffer.stride
                self.memory.device.download(address, rows[begin:stop])
