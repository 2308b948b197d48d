"""Milliseconds for a step, by rows, at 200 tokens of context: step_costs.py MODEL [QUANTIZATION]"""

import json
import statistics
import sys
import time

from forerun import LLM
from forerun.backends.step import Span, StateUse, Step
from forerun.llm import engine_of

ROWS = [1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256]
CONTEXT, ROUNDS = 200, 5


def main(model: str, quantization: str | None = None) -> None:
    runner = engine_of(LLM(model, quantization=quantization)).runner
    backend = runner.backend
    pages = [list(range((CONTEXT + ROWS[-1]) // 16 + 1))] * len(runner.pools)

    def step(start: int, rows: int, outputs: int) -> Step:
        state = StateUse(0, 0, start, start + rows)
        return Step((Span(tuple(range(rows)), start, pages, outputs, state=state),))

    backend.run(step(0, CONTEXT, 0))

    def milliseconds(rows: int) -> float:
        backend.prepare(rows)
        began = time.perf_counter()
        backend.run(step(CONTEXT, rows, rows))
        return 1e3 * (time.perf_counter() - began)

    rounds = [[milliseconds(rows) for rows in ROWS] for _ in range(ROUNDS)]
    medians = [round(statistics.median(each), 2) for each in zip(*rounds, strict=True)]
    print(json.dumps(dict(zip(ROWS, medians, strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
