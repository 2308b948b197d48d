import dataclasses
import json

import pytest
import tiny

from forerun import LLM
from forerun.graph.verifier import PlanError, verify
from forerun.layout import Opcode


def plan_of(folder, rows, threads=3):
    return tiny.runner_of(LLM(folder, num_threads=threads)).backend.plan(rows)


@pytest.mark.parametrize("rows", [1, 4, 64, 256])
@pytest.mark.parametrize("threads", [1, 3, 64])
def test_plans_are_sound_and_follow_the_workers(llama, rows, threads):
    plan = plan_of(llama, rows, threads)
    verify(plan)
    head = len(plan.instructions) - 2
    columns = {task.column_begin for task in plan.tasks if task.instruction == head}
    assert len(columns) >= min(threads, 333 // 32)


def test_every_wait_is_needed(llama):
    plan = plan_of(llama, 1)
    for event in range(len(plan.event_sizes)):
        waiting = [task for task in plan.tasks if task.signal == event and plan.waits_of(task)]
        if waiting:
            tasks = [
                task._replace(wait_end=task.wait_end - 1) if task in waiting else task
                for task in plan.tasks
            ]
            with pytest.raises(PlanError, match="race"):
                verify(dataclasses.replace(plan, tasks=tasks))


def test_a_missing_task(llama):
    plan = plan_of(llama, 4)
    with pytest.raises(PlanError, match="exactly once"):
        verify(dataclasses.replace(plan, tasks=plan.tasks[:9] + plan.tasks[10:]))


def test_a_wait_for_a_later_task(llama):
    plan = plan_of(llama, 4)
    with pytest.raises(PlanError, match="never complete"):
        verify(dataclasses.replace(plan, tasks=plan.tasks[::-1]))


def test_buffers_that_overlap_while_alive(llama):
    plan = plan_of(llama, 4)
    with pytest.raises(PlanError, match="not intact"):
        verify(dataclasses.replace(plan, buffers=[b._replace(offset=0) for b in plan.buffers]))


def test_dump(llama, tmp_path):
    LLM(llama, dump_plan=tmp_path / "plans").generate(tiny.ids([5, 6]), tiny.greedy(2))
    assert {path.name for path in (tmp_path / "plans").iterdir()} == {
        "plan-1-rows.json",
        "plan-4-rows.json",
    }
    plan = json.loads((tmp_path / "plans/plan-1-rows.json").read_text())
    opcodes = [op["opcode"] for op in plan["instructions"]]
    assert opcodes.count(Opcode.LINEAR.name) == 2 * 6 + 1  # Gate and up are one.
    assert len(plan["tasks"]) == sum(plan["event_sizes"])
