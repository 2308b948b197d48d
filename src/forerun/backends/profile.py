"""Records when each task of each step waited and ran, for Perfetto and for a summary by op."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.files import replacing
from forerun.graph.ops import Weight
from forerun.graph.plan import Plan
from forerun.layout import ABSENT, Instruction, Opcode, Timing

MOST_TRACED_TASKS = 200_000  # Later steps count in the summary only.
SHORTEST_WAIT = 500  # Nanoseconds. Reading the clock takes a tenth of that.


def _label(plan: Plan, op: Instruction) -> str:
    weight = plan.operands[op.weight] if op.opcode == Opcode.LINEAR else None
    if not isinstance(weight, Weight):
        return Opcode(op.opcode).name
    return f"LINEAR {weight.name.split('.')[-2]}{'' if op.gate == ABSENT else ', gated'}"


@dataclass
class _Totals:
    """Over the steps of one plan."""

    plan: Plan
    nanoseconds: NDArray[np.int64]  # [task, waiting or running]
    steps: int = 0
    labels: list[str] = field(init=False)  # by task

    def __post_init__(self) -> None:
        names = [_label(self.plan, op) for op in self.plan.instructions]
        self.labels = [names[task.instruction] for task in self.plan.tasks]


class Profile:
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

    def write_trace(self, path: Path) -> None:
        """In the JSON format of Chrome's traces."""
        with replacing(path) as file:
            for index, event in enumerate(self._events()):
                file.write(
                    (b",\n" if index else b'{"traceEvents": [\n') + json.dumps(event).encode()
                )
            file.write(b"\n]}\n")

    def _events(self) -> Iterator[dict[str, Any]]:
        origin, workers = int(self._traced[0][2][:, 1].min()), set()

        def piece(name: str, track: int, begin: int, end: int, **details: Any) -> dict[str, Any]:
            times = {"ts": (begin - origin) / 1e3, "dur": (end - begin) / 1e3}
            return {"name": name, "ph": "X", "pid": 1, "tid": track, **times, "args": details}

        for totals, rows, table in self._traced:
            yield piece("step", 1, int(table[:, 1].min()), int(table[:, 3].max()), rows=rows)
            for task, label, (worker, claimed, began, ended) in zip(
                totals.plan.tasks, totals.labels, table.tolist(), strict=True
            ):
                workers.add(worker)
                if began - claimed >= SHORTEST_WAIT:
                    yield piece(
                        "wait", worker + 2, claimed, began, events=totals.plan.waits_of(task)
                    )
                place = {"rows": task[1:3], "columns": task[3:5], "signal": task.signal}
                yield piece(label, worker + 2, began, ended, instruction=task.instruction, **place)
        for track, name in {1: "steps", **{w + 2: f"worker {w}" for w in workers}}.items():
            yield {"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}
