"""The plan's events against a barrier after each op: barriers.py MODEL [QUANTIZATION [THREADS]]"""

import statistics
import sys
import time
from collections import defaultdict
from dataclasses import replace

from forerun import LLM
from forerun.backends.cpu import CpuBackend
from forerun.backends.step import Span, StateUse, Step
from forerun.graph.plan import Plan
from forerun.graph.verifier import verify
from forerun.llm import engine_of

ROUNDS = 15
STEPS_BY_ROWS = {1: 16, 16: 4, 256: 1}


def with_barriers(plan: Plan) -> Plan:
    """The same tasks, each waiting for all of the instruction before its own."""
    sizes: defaultdict[int, int] = defaultdict(int)
    for task in plan.tasks:
        sizes[task.instruction] += 1
    tasks = [
        task._replace(signal=op, wait_begin=max(op - 1, 0), wait_end=op)
        for task in plan.tasks
        for op in [task.instruction]
    ]
    return replace(plan, tasks=tasks, waits=list(sizes), event_sizes=list(sizes.values()))


def main(model: str, quantization: str = "none", threads: str = "0") -> None:
    llm = LLM(model, quantization=quantization, num_threads=int(threads) or None)
    backend = engine_of(llm).runner.backend
    assert isinstance(backend, CpuBackend)
    groups = len(backend.config.num_pages)
    for rows, steps in STEPS_BY_ROWS.items():
        pages, state = [list(range(16))] * groups, StateUse(0, 0, 0, rows)
        step = Step((Span(tuple(range(rows)), 0, pages, 1, state=state),))
        plans = [backend.plan(rows), with_barriers(backend.plan(rows))]
        verify(plans[1])
        ratios = []
        for number in range(ROUNDS):
            seconds = [0.0, 0.0]
            for index in (0, 1)[:: (-1) ** number]:
                backend.install(plans[index])
                began = time.perf_counter()
                for _ in range(steps):
                    backend.run(step)
                seconds[index] = time.perf_counter() - began
            ratios.append(seconds[1] / seconds[0])
        median = statistics.median(ratios)
        print(
            f"{rows:>4} rows: barriers take {median:.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
