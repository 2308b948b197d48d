"""Records when each task of each step waited and ran, for Perfetto and for a summary by op."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.graph.plan import Plan
from forerun.graph.weights import Weight
from forerun.layout import ABSENT, Instruction, Opcode, Timing

MOST_TRACED_TASKS = 200_000  # Later steps count in the summary only.
SHORTEST_WAIT = 500  # Nanoseconds. Reading the clock takes a tenth of that.


def label_of(plan: Plan, op: Instruction) -> str:
    weight = plan.operands[op.weight] if op.opcode in (Opcode.LINEAR, Opcode.EXPERTS) else None
    name = list(Opcode)[op.opcode].name
    if not isinstance(weight, Weight):
        return name
    return f"{name} {weight.name.split('.')[-2]}{'' if op.gate == ABSENT else ', gated'}"


@dataclass
class _Totals:
    """Holds each task's times, summed over the steps of one plan."""

    plan: Plan
    nanoseconds: NDArray[np.int64]  # [task, waiting or running]
    steps: int = 0
    labels: list[str] = field(init=False)  # by task

    def __post_init__(self) -> None:
        names = [label_of(self.plan, op) for op in self.plan.instructions]
        self.labels = [names[task.instruction] for task in self.plan.tasks]


class Profile:
    """Collects the task timings of the steps that run in one process."""

    def __init__(self) -> None:
        self._totals: dict[int, _Totals] = {}  # by the plan's identity
        self._traced: list[tuple[_Totals, int, NDArray[np.int64]]] = []
        self._num_tasks = 0

    @property
    def has_steps(self) -> bool:
        return bool(self._totals)

    @staticmethod
    def blank_timings(plan: Plan) -> NDArray[np.int64]:
        return np.empty(len(plan.tasks) * len(Timing._fields), np.int64)

    def add(self, plan: Plan, rows: int, timings: NDArray[np.int64]) -> None:
        table = timings.reshape(len(plan.tasks), -1)
        if id(plan) not in self._totals:
            self._totals[id(plan)] = _Totals(plan, np.zeros((len(table), 2), np.int64))
        totals = self._totals[id(plan)]
        totals.nanoseconds += table[:, 2:] - table[:, 1:3]
        totals.steps += 1
        self._num_tasks += len(table)
        if self._num_tasks <= MOST_TRACED_TASKS or not self._traced:
            self._traced.append((totals, rows, table))

    def running_times(self, plan: Plan) -> NDArray[np.int64]:
        """Returns the nanoseconds that each task has run, in all steps of this plan."""
        return self._totals[id(plan)].nanoseconds[:, 1]

    def summary(self) -> str:
        lines = []
        for totals in self._totals.values():
            by_op: defaultdict[str, NDArray[np.int64]] = defaultdict(lambda: np.zeros(2, np.int64))
            for label, times in zip(totals.labels, totals.nanoseconds, strict=True):
                by_op[label] += times
            counts, whole = Counter(totals.labels), max(1, int(totals.nanoseconds.sum()))
            title = f"{totals.steps} steps of up to {totals.plan.rows} rows"
            lines.append(f"\n{title:<34}tasks  ms a step, all workers   running  waiting")
            for label, (waiting, running) in sorted(by_op.items(), key=lambda e: -int(e[1].sum())):
                milliseconds = (waiting + running) / totals.steps / 1e6
                lines.append(
                    f"  {label:<30}{counts[label]:>7}{milliseconds:>24.3f}"
                    f"{running / whole:>10.1%}{waiting / whole:>9.1%}"
                )
        if self._num_tasks > MOST_TRACED_TASKS:
            lines.append(f"\nThe trace has the first {len(self._traced)} steps.")
        return "\n".join(lines)

    def events(self, process: int, origin: int) -> Iterator[dict[str, Any]]:
        """Yields the trace's events, with times counted from `origin`."""
        workers = set()

        def piece(name: str, track: int, begin: int, end: int, **details: Any) -> dict[str, Any]:
            times = {"ts": (begin - origin) / 1e3, "dur": (end - begin) / 1e3}
            return {"name": name, "ph": "X", "pid": process, "tid": track, **times, "args": details}

        for totals, rows, table in self._traced:
            yield piece("step", 1, int(table[:, 1].min()), int(table[:, 3].max()), rows=rows)
            for task, label, (worker, claimed, began, ended) in zip(
                totals.plan.tasks, totals.labels, table.tolist(), strict=True
            ):
                workers.add(worker)
                if began - claimed >= SHORTEST_WAIT:
                    waits = totals.plan.waits_of(task)
                    yield piece("wait", worker + 2, claimed, began, events=waits)
                place = {"rows": task[1:3], "columns": task[3:5], "signal": task.signal}
                yield piece(label, worker + 2, began, ended, instruction=task.instruction, **place)
        for track, name in {1: "steps", **{w + 2: f"worker {w}" for w in workers}}.items():
            yield name_event("thread_name", name, pid=process, tid=track)

    @property
    def began(self) -> int:
        return int(self._traced[0][2][:, 1].min())

    @property
    def first_all_reduce(self) -> int:
        """Returns when the first all-reduce ended, which is about the same moment on every rank."""
        totals, _, table = self._traced[0]
        return int(table[totals.labels.index(Opcode.ALL_REDUCE.name), 3])


def name_event(kind: str, name: str, **place: int) -> dict[str, Any]:
    return {"name": kind, "ph": "M", **place, "args": {"name": name}}
