"""Proves that a plan gives one result in every order that its events allow.

It works from each task's own tile and byte addresses, and shares no logic with the planner.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forerun.arithmetic import ceil_div
from forerun.files import check_output, replacing
from forerun.graph.plan import Plan, sources_of
from forerun.graph.planner import uses_partials
from forerun.graph.weights import Weight
from forerun.layout import ABSENT, ACCESS_OF, Columns, Instruction, Opcode, Task

ALL_COLUMNS = 1 << 30


class PlanError(Exception):
    """A plan is wrong, which is a fault in Forerun and not in its input."""


class _Access(NamedTuple):
    task: int
    writes: int
    value: int  # a buffer, or -1 - index for a cache
    row_begin: int
    row_end: int
    column_begin: int
    column_end: int
    byte_begin: int  # in scratch memory; the cache has an empty range
    byte_end: int


def verify(plan: Plan) -> None:
    _check_declarations(plan)
    _check_values(plan)
    _check_tiling(plan)
    _check_races(plan, _completed_events(plan))


def dump(plan: Plan, folder: Path) -> None:
    """Verifies a plan, and writes it as JSON."""
    verify(plan)
    write_plan(plan, folder)


def write_plan(plan: Plan, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"plan-{plan.rows}-rows.json"
    check_output(path, own_mark=b'{"rows": %d, "scratch_bytes": ' % plan.rows)
    with replacing(path) as file:
        file.write(json.dumps(plan.as_json()).encode())


def _check_declarations(plan: Plan) -> None:
    """Checks that an instruction names a cache if, and only if, its opcode declares the use."""
    for op in plan.instructions:
        access = ACCESS_OF[op.opcode]
        if (op.cache != ABSENT) != (access.reads_cache or access.writes_cache):
            name = list(Opcode)[op.opcode].name
            raise PlanError(f"{name} does not use a cache as layout.py declares")


def _check_values(plan: Plan) -> None:
    """Checks that each buffer is written before it is read, and not overwritten."""
    extents = [(each.offset, each.offset + plan.rows * each.stride) for each in plan.buffers]
    intact = set(plan.inputs.values())
    for index, op in enumerate(plan.instructions):
        if op.output != ABSENT:
            begin, end = extents[op.output]
            if begin < 0 or end > plan.scratch_bytes:
                raise PlanError(f"buffer {op.output} lies outside scratch memory")
            intact = {
                each for each in intact if extents[each][1] <= begin or extents[each][0] >= end
            }
        for buffer in sources_of(op):
            if buffer not in intact:
                raise PlanError(f"instruction {index} reads buffer {buffer}, which is not intact")
        if op.output != ABSENT:
            intact.add(op.output)
    if not intact >= set(plan.outputs.values()):
        raise PlanError("the results are not intact at the end")


def _columns(plan: Plan, op: Instruction) -> int:
    kind = ACCESS_OF[op.opcode].columns
    if kind == Columns.CHANNELS:
        return plan.buffers[op.output].width
    if kind == Columns.STATE_HEADS:
        return ceil_div(plan.buffers[op.output].width, op.size)
    if kind == Columns.EXPERT_CHANNELS:
        choices, weight = plan.buffers[op.routes].width // 2, plan.operands[op.weight]
        assert isinstance(weight, Weight)
        return min(weight.experts, plan.rows * choices) * plan.buffers[op.output].width // choices
    return plan.caches[op.cache].heads if kind == Columns.KV_HEADS else 0


def _check_tiling(plan: Plan) -> None:
    """Checks that each instruction's tasks cover it exactly once."""
    tiles: defaultdict[int, list[Task]] = defaultdict(list)
    for task in plan.tasks:
        if not task.part:
            tiles[task.instruction].append(task)
    firsts = (task for own in tiles.values() for task in own)
    if sorted(plan.tasks) != sorted(t._replace(part=i) for t in firsts for i in range(t.parts)):
        raise PlanError("the tasks that share a tile do not each have one part of it")
    for index, op in enumerate(plan.instructions):
        columns = _columns(plan, op)
        is_cut = any(task.column_end for task in tiles[index])
        if ACCESS_OF[op.opcode].columns == Columns.TOKENS and is_cut:
            columns = plan.buffers[op.input].width
        takes_all_rows = ACCESS_OF[op.opcode].takes_all_rows
        if takes_all_rows and any(task[1:3] != (0, plan.rows) for task in tiles[index]):
            raise PlanError(f"a task of instruction {index} does not take all rows")
        # Rectangles tile another exactly if their corners, signed in turn, add up to its corners.
        corners: Counter[tuple[int, int]] = Counter()
        whole = Task(index, 0, plan.rows, 0, columns, 0, 0, 0)
        for task, sign in [(whole, -1), *((task, 1) for task in tiles[index])]:
            left, right = (task.column_begin, task.column_end) if columns else (0, 1)
            corners[task.row_begin, left] += sign
            corners[task.row_begin, right] -= sign
            corners[task.row_end, left] -= sign
            corners[task.row_end, right] += sign
        if any(corners.values()):
            raise PlanError(f"the tasks of instruction {index} do not cover it exactly once")


def _completed_events(plan: Plan) -> list[int]:
    """Returns, for each task, a bit for each event that is sure to be complete at its start."""
    missing = list(plan.event_sizes)
    implied = [1 << event for event in range(len(missing))]
    completed = []
    for index, task in enumerate(plan.tasks):
        known = 0
        for event in plan.waits_of(task):
            if missing[event]:
                raise PlanError(f"task {index} waits for event {event}, which may never complete")
            known |= implied[event]
        completed.append(known)
        implied[task.signal] |= known
        missing[task.signal] -= 1
    if any(missing):
        raise PlanError("an event's size is not the number of its tasks")
    return completed


def _accesses(plan: Plan, index: int) -> Iterator[_Access]:
    task = plan.tasks[index]
    op = plan.instructions[task.instruction]
    access = ACCESS_OF[op.opcode]
    rows, heads = (task.row_begin, task.row_end), (task.column_begin, task.column_end)

    def scratch(value: int, writes: bool, rows: tuple[int, int], left: int, right: int) -> _Access:
        buffer = plan.buffers[value]
        extent = (buffer.offset + row * buffer.stride for row in rows)
        return _Access(index, writes, value, *rows, left, right, *extent)

    for buffer in sources_of(op):
        read_rows = (0, plan.rows) if access.reads_all_rows else rows
        yield scratch(buffer, False, read_rows, 0, ALL_COLUMNS)
    if uses_partials(op, task.parts, plan.rows):  # Any two of these race.
        yield _Access(index, True, -2 - len(plan.caches) - task.instruction, 0, 0, 0, 0, -2, -1)
    if op.output != ABSENT and not task.part:  # A tile's parts have the same waits and signal.
        yield scratch(op.output, True, rows, *(heads if _columns(plan, op) else (0, ALL_COLUMNS)))
    if access.writes_cache:
        yield _Access(index, True, -1 - op.cache, *rows, *heads, 0, 0)
    if access.is_collective:  # Any two of these race.
        yield _Access(index, True, -1 - len(plan.caches), 0, 1, 0, 1, 0, 0)
    if access.reads_cache:
        yield _Access(index, False, -1 - op.cache, 0, plan.rows, *heads, 0, 0)


def _check_races(plan: Plan, completed: list[int]) -> None:
    """Checks that of two overlapping accesses, one a write, the earlier is complete first."""
    by_instruction = sorted(range(len(plan.tasks)), key=lambda index: plan.tasks[index].instruction)
    accesses = [access for index in by_instruction for access in _accesses(plan, index)]
    table = np.array(accesses).T
    signals = np.array([plan.tasks[access.task].signal for access in accesses])
    events = len(plan.event_sizes)
    unordered_from, flags_of = 0, -1
    for position, access in enumerate(accesses):
        if completed[access.task] != flags_of:
            flags_of = completed[access.task]
            bits = np.frombuffer(flags_of.to_bytes(events // 8 + 1, "little"), np.uint8)
            is_open = np.unpackbits(bits, bitorder="little")[signals] == 0
            unordered_from = int(is_open.argmax())
        others = unordered_from + np.flatnonzero(is_open[unordered_from:position])
        task, writes, value, top, bottom, left, right, byte_begin, byte_end = table[:, others]
        same_cells = (top < access.row_end) & (bottom > access.row_begin)
        same_cells &= (left < access.column_end) & (right > access.column_begin)
        same_bytes = (byte_begin < access.byte_end) & (byte_end > access.byte_begin)
        races = np.where(value == access.value, same_cells, same_bytes)
        races &= (writes + access.writes > 0) & (task != access.task)
        if races.any():
            raise PlanError(f"tasks {task[races][0]} and {access.task} race")
