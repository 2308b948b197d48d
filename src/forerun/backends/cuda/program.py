"""Holds the launches that run the steps of one size and variant."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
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
from forerun.graph.op import Op
from forerun.graph.ops.rows import AllReduce
from forerun.graph.plan import Plan
from forerun.graph.splitting import Receive, Send
from forerun.graph.weights import Weight
from forerun.layout import Task

STAMP_BYTES = 16  # of a command


class Pass(NamedTuple):
    """A Pass is some launches in a row: those before the head, or the head's for some rows."""

    batches: list[Batch]
    launches: list[Launch]
    first_command: int = 0  # in the plan
    first_row: int = 0  # of the selected ones

    def each(self, common: Launch, selected: int) -> Iterator[tuple[Grid, Launch, Sequence[Op]]]:
        """Yields its launches, each with the ops that the host sees to first. Then its grid may be
        empty. `common` has the step's own addresses.
        """
        stamps, counter = common.stamps + STAMP_BYTES * self.first_command, common.counter
        if first := self.first_row:
            common = common._replace(
                first_selected=first,
                picked=common.picked + PICKED_BYTES * first,
                rules=common.rules and common.rules + RULE_BYTES * first,
            )
        for batch, own in zip(self.batches, self.launches, strict=True):
            if (grid := batch.grid_for(common.rows, selected)).blocks or batch.pauses:
                if common.stamps or (selected, counter) != (common.selected, common.counter):
                    changed = {"selected": selected, "counter": counter}
                    common = common._replace(stamps=common.stamps and stamps, **changed)
                yield grid, Launch(*own[:4], *common[4:]), batch.pauses
            stamps += STAMP_BYTES * own.num_commands
            counter += PICKED_BYTES * batch.grid.is_cooperative


class Program:
    """A Program is a plan's commands on the device."""

    def __init__(
        self,
        scratch: Scratch,
        memory: DeviceMemory,
        streamed: Mapping[Op, Mapping[Weight, int]] = {},
    ) -> None:
        """`streamed` has the products whose weights the host brings first, with their addresses."""
        self.scratch, lowered, config = scratch, scratch.lowered, memory.config
        commands = Commands(scratch, memory, dict(ChainMap(*map(dict, streamed.values()))))
        body, batches, is_few = list[Phase](), list[Batch](), scratch.rows <= FEW_ROWS
        pauses: dict[int, list[Op]] = {0: []}  # by the instruction that follows them
        for op, (position, _) in lowered.places.items():
            if isinstance(op, AllReduce | Send | Receive) or op in streamed:
                pauses.setdefault(position, []).append(op)
        for begin, end in pairwise([*pauses, scratch.head]):
            body += (phases := phases_of(lowered.instructions[begin:end], lowered))
            first, *others = [commands.persistent(phases)] if is_few else commands.tiled(phases)
            batches += [first._replace(pauses=pauses[begin]), *others]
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
