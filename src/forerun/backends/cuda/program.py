"""Holds the launches that run the steps of one size and variant."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cuda.commands import PICK_GRID, Batch, Commands
from forerun.backends.cuda.device import Grid
from forerun.backends.cuda.memory import DeviceMemory
from forerun.backends.cuda.phases import Phase, phases_of
from forerun.backends.cuda.records import (
    COMMAND_BYTES,
    FEW_ROWS,
    PICKED_BYTES,
    RULE_BYTES,
    Launch,
)
from forerun.backends.cuda.scratch import HEAD_ROWS, Scratch
from forerun.graph.graph import LOGITS
from forerun.graph.plan import Plan
from forerun.layout import Buffer, Instruction, Opcode, Task

STAMP_BYTES = 16  # of a command


class Pass(NamedTuple):
    """A Pass is some launches in a row: those before the head, or the head's for some rows."""

    batches: list[Batch]
    launches: list[Launch]
    first_command: int = 0  # in the plan
    first_row: int = 0  # of the selected ones

    def each(self, common: Launch, selected: int) -> Iterator[tuple[Grid, Launch, Buffer | None]]:
        """Yields its launches, each with any rows that the ranks gather first. `common` has the
        step's own addresses.
        """
        stamps, counter = common.stamps + STAMP_BYTES * self.first_command, common.counter
        if first := self.first_row:
            common = common._replace(
                first_selected=first,
                picked=common.picked + PICKED_BYTES * first,
                rules=common.rules and common.rules + RULE_BYTES * first,
            )
        for batch, own in zip(self.batches, self.launches, strict=True):
            if (grid := batch.grid_for(common.rows, selected)).blocks:
                if common.stamps or (selected, counter) != (common.selected, common.counter):
                    changed = {"selected": selected, "counter": counter}
                    common = common._replace(stamps=common.stamps and stamps, **changed)
                yield grid, Launch(*own[:4], *common[4:]), batch.summed
            stamps += STAMP_BYTES * own.num_commands
            counter += PICKED_BYTES * batch.grid.is_cooperative


class Program:
    """A Program is a plan's commands on the device."""

    def __init__(self, scratch: Scratch, memory: DeviceMemory) -> None:
        self.scratch, lowered, config = scratch, scratch.lowered, memory.config
        commands, is_few = Commands(scratch, memory), scratch.rows <= FEW_ROWS
        body, batches = list[Phase](), list[Batch]()
        for part in _between_sums(lowered.instructions[: scratch.head]):
            body += (phases := phases_of(part, lowered))
            first, *others = [commands.persistent(phases)] if is_few else commands.tiled(phases)
            is_sum = part[0].opcode == Opcode.ALL_REDUCE
            summed = scratch.buffers[part[0].input] if is_sum else None
            batches += [first._replace(summed=summed), *others]
        self.num_barriers = len(batches) if is_few else 0  # Each launch has its own counter.
        self.is_one_launch = self.num_barriers == 1
        self.body = Pass(batches, commands.upload(batches))
        head = phases_of(lowered.instructions[scratch.head :], lowered)
        batches = commands.tiled(head)
        self.head = [
            Pass(batches, commands.upload(batches, row), scratch.head, row)
            for row in range(0, scratch.rows if head else 0, HEAD_ROWS)
        ]
        self.plan = self._as_plan(body + head)
        logits = lowered.outputs.get(LOGITS)
        self.num_logits = 0 if logits is None else scratch.buffers[logits].width
        self.common = Launch(
            0,
            0,
            partials=memory.area("partials"),
            states=memory.states,
            slot_floats=config.graph.state_floats,
            head_tokens=memory.head_tokens,
            gathered=memory.area("gathered") if config.ranks else 0,
            ranks=config.ranks.size if config.ranks else 1,
        )

    def picking(self, common: Launch, row: int) -> tuple[Grid, Launch]:
        """Returns the launch that runs the last command again, which picks, on one row."""
        last = (self.head or [self.body])[0].launches[-1]
        stride = self.scratch.buffers[self.plan.outputs[LOGITS]].stride
        return PICK_GRID, common._replace(
            commands=last.commands + COMMAND_BYTES * (last.num_commands - 1),
            num_commands=1,
            selected=1,
            scratch=common.scratch + row * stride,
        )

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


def _between_sums(instructions: Sequence[Instruction]) -> Iterator[Sequence[Instruction]]:
    """Cuts before each all-reduce, since the ranks gather their rows between two launches."""
    cuts = [index for index, op in enumerate(instructions) if op.opcode == Opcode.ALL_REDUCE]
    return (instructions[begin:end] for begin, end in pairwise([0, *cuts, len(instructions)]))
