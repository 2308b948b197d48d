"""Simulates a model's plans on more cores than there are: many_cores.py MODEL [QUANTIZATION]

Each plan is made for so many workers and then run on one, which times its tasks. Simulated workers
claim those in order and wait for their events, as real ones do. Each has the memory bandwidth that
the one had, so the result shows what the plan allows, and not what a shared memory bus does.
"""

import heapq
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from forerun import LLM
from forerun.backends.cpu import CpuBackend
from forerun.backends.profile import Profile, label_of
from forerun.backends.step import Span, StateUse, Step
from forerun.graph.plan import Plan
from forerun.graph.planner import row_bucket
from forerun.llm import engine_of

CORES, ROUNDS = (8, 16, 64), 3
# By name: sequences, the rows of each, and the tokens before those.
WORKS = {
    "decode": (1, 1, 100),
    "decode at 8,000": (1, 1, 8000),
    "16 sequences": (16, 1, 100),
    "prefill of 256": (1, 256, 0),
}
# These nanoseconds are assumed. Claims and signals each move one cache line from core to core.
LINE_MOVE, EVENT_LATENCY = 50, 200


def simulate(plan: Plan, durations: Sequence[float], cores: int) -> tuple[float, Counter[str]]:
    """Returns the step's time and, by op, the time that workers spend waiting for it."""
    free, last_claim = [0.0] * cores, 0.0
    signalled, labels, waited = [0.0] * len(plan.event_sizes), dict[int, str](), Counter[str]()
    for task, duration in zip(plan.tasks, durations, strict=True):
        now = last_claim = max(heapq.heappop(free), last_claim) + LINE_MOVE
        for event in sorted(plan.waits_of(task), key=signalled.__getitem__, reverse=True):
            if (ready := signalled[event] + EVENT_LATENCY) > now:
                waited[labels[event]] += int(ready - now)
                now = ready
        signalled[task.signal] = max(signalled[task.signal], now + duration) + LINE_MOVE
        if task.signal not in labels:
            labels[task.signal] = label_of(plan, plan.instructions[task.instruction])
        heapq.heappush(free, now + duration + LINE_MOVE)
    return max(free), waited


def task_times(backend: CpuBackend, plan: Plan, step: Step) -> list[float]:
    backend.install(plan)
    rounds = []
    for _ in range(ROUNDS):
        backend.profile = Profile()
        backend.run(step)
        rounds.append(backend.profile.running_times(plan))
    return list(np.min(rounds, axis=0).tolist())


def main(model: str, quantization: str | None = None) -> None:
    runner = engine_of(LLM(model, quantization=quantization, num_threads=1)).runner
    backend = runner.backend
    assert isinstance(backend, CpuBackend)
    backend.cache[:: 1 << 11] = 0  # Untouched pages would all be one, which the CPU's cache holds.
    print(f"{'simulated speed over one core':<32}" + "".join(f"{n:>8}" for n in CORES))
    for name, (sequences, rows, start) in WORKS.items():
        count, spans = (start + rows) // 16 + 1, []
        for index in range(sequences):
            pages = [list(range(index * count, (index + 1) * count))] * len(runner.pools)
            tokens = tuple(range(index + 100, index + 100 + rows))
            spans.append(Span(tokens, start, pages, 1, state=StateUse(0, 0, start, start + rows)))
        step, line = Step(tuple(spans)), f"{name:<32}"
        alone = sum(task_times(backend, backend.plan(row_bucket(sequences * rows)), step))
        for cores in CORES:
            planner = CpuBackend(replace(backend.config, num_threads=cores))
            plan = planner.plan(row_bucket(sequences * rows))
            durations = task_times(backend, plan, step)
            total, waited = simulate(plan, durations, cores)
            line += f"{alone / total:>8.1f}"
        shares = (f"{op} {time / total / cores:.0%}" for op, time in waited.most_common(4))
        print(f"{line}   waiting for {', '.join(shares)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
