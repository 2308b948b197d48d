"""Holds the launches that run the steps of one size and variant."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cuda.commands import Batch, Commands
from forerun.backends.cuda.device import Grid
from forerun.backends.cuda.memory import DeviceMemory
from forerun.backends.cuda.phases import Phase, phases_of
from forerun.backends.cuda.records import FEW_ROWS, Launch
from forerun.backends.cuda.scratch import HEAD_ROWS, Scratch
from forerun.graph.plan import Plan
from forerun.layout import Task

STAMP_BYTES = 16  # of a command


class Pass(NamedTuple):
    """A Pass is some launches in a row: those before the head, or the head's for some rows."""

    batches: list[Batch]
    launches: list[Launch]
    first_command: int = 0  # in the plan
    first_row: int = 0  # of the selected ones

    def each(self, common: Launch, rows: int, selected: int) -> Iterator[tuple[Grid, Launch]]:
        """Yields the launches for so many rows. `common` has the step's own addresses."""
        command = self.first_command
        common = common._replace(
            rows=rows,
            first_selected=self.first_row,
            selected=selected,
            argmax_ids=common.argmax_ids + 4 * self.first_row,
        )
        for batch, own in zip(self.batches, self.launches, strict=True):
            if (grid := batch.grid_for(rows, selected)).blocks:
                stamps = common.stamps and common.stamps + STAMP_BYTES * command
                yield grid, Launch(*own[:4], *common._replace(stamps=stamps)[4:])
            command += own.num_commands


class Program:
    """A Program is a plan's commands on the device."""

    def __init__(self, scratch: Scratch, memory: DeviceMemory) -> None:
        self.scratch, lowered = scratch, scratch.lowered
        commands = Commands(scratch, memory)
        parts = lowered.instructions[: scratch.head], lowered.instructions[scratch.head :]
        body, head = (phases_of(part, lowered) for part in parts)
        batches = [commands.persistent(body)] if scratch.rows <= FEW_ROWS else commands.tiled(body)
        self.body, batches = Pass(batches, commands.upload(batches)), commands.tiled(head)
        self.head = [
            Pass(batches, commands.upload(batches, row), scratch.head, row)
            for row in range(0, scratch.rows if head else 0, HEAD_ROWS)
        ]
        self.plan = self._as_plan(body + head)

    def timings(self, stamps: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns a Timing for each task, from when the first block began and ended it.

        In a large step a task lasts until the next begins, and one that was skipped takes no time.
        """
        began, ended = np.maximum.accumulate(stamps).reshape(-1, 2).T
        if self.scratch.rows > FEW_ROWS:
            ended = np.append(began[1:], ended[-1])
        claimed = np.append(began[0], ended[:-1])
        return np.stack([0 * began, claimed, began, ended], axis=1).ravel()

    def _as_plan(self, phases: list[Phase]) -> Plan:
        """Returns the plan that profiles and dumps show, with a task for each instruction and an
        event for each phase.
        """
        scratch, lowered = self.scratch, self.scratch.lowered
        events = [event for event, phase in enumerate(phases) for _ in phase]
        tasks = [
            Task(index, 0, scratch.rows, 0, 0, event, max(0, event - 1), event)
            for index, event in enumerate(events)
        ]
        return Plan(
            rows=scratch.rows,
            scratch_bytes=scratch.size,
            caches=lowered.caches,
            operands=lowered.operands,
            buffers=scratch.buffers,
            instructions=[op for phase in phases for op in phase],
            tasks=tasks,
            waits=list(range(len(phases))),
            event_sizes=list(map(len, phases)),
            inputs=lowered.inputs,
            outputs=lowered.outputs,
        )
