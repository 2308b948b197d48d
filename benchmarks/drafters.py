"""What a drafter costs: drafters.py MODEL QUANTIZATION SPECULATIVE_CONFIG [PROMPT_TOKENS]

It gives the time of a draft and of the step that checks it, and then the speed of a long prompt
with a three-token answer, over that without a drafter. A folder of shapes/ gets random weights.
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from forerun import LLM, SamplingParams
from forerun.engine import BlockingClient, Engine, Prompt
from forerun.llm import engine_of

CONTEXT, STEPS, ROUNDS, DRAFT = 200, 12, 3, 3


def run(engine: Engine, length: int, answer: int) -> float:
    """Returns the seconds that a request takes."""
    engine.reset_prefix_cache()
    prompt = Prompt(None, random.Random(0).choices(range(300, 30000), k=length))
    params = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    list(BlockingClient(engine).stream([engine.inputs.request(prompt, params)]))
    return time.perf_counter() - began


def costs(engine: Engine) -> None:
    """Has every other step run a draft, and times those beside the plain ones."""
    assert engine._speculation
    drafter, backend = engine._speculation.coordinator, engine.runner.backend
    draft, step, seconds = drafter.draft, backend.run, dict[Any, list[float]]()

    def timed_draft(*arguments: Any) -> Any:
        if len(seconds.get(1, ())) <= len(seconds.get("draft", ())):
            return draft({}, 0)
        began, result = time.perf_counter(), draft(*arguments)
        seconds.setdefault("draft", []).append(time.perf_counter() - began)
        return result

    def timed_step(given: Any) -> Any:
        began, result = time.perf_counter(), step(given)
        seconds.setdefault(len(given.spans[0].tokens), []).append(time.perf_counter() - began)
        return result

    drafter.draft, backend.run = timed_draft, timed_step  # type: ignore[method-assign, assignment]
    run(engine, CONTEXT, 2 * STEPS + DRAFT)
    plain, drafting, checking = (statistics.median(seconds[key]) for key in (1, "draft", DRAFT + 1))
    print(f"a step takes {1e3 * plain:.1f} ms, and {checking / plain:.2f} times that with a draft")
    print(f"a draft token takes {drafting / DRAFT / plain:.1%} of a step")


def main(model: str, quantization: str, config: str, length: str = "1000") -> None:
    options: dict[str, Any] = {"quantization": quantization, "max_model_len": 8192}
    options |= {"load_format": "dummy"} if "shapes" in Path(model).parts else {}
    pinned = json.loads(config) | {"adaptive": False, "num_speculative_tokens": DRAFT}
    costs(engine_of(LLM(model, speculative_config=pinned, **options)))
    engine = engine_of(LLM(model, speculative_config=json.loads(config), **options))
    both, ratios = [engine.without_speculation(), engine], []
    for each in both:
        run(each, min(int(length), 256), 8)
    for index in range(ROUNDS):
        seconds = {each: run(each, int(length), 3) for each in both[:: (-1) ** index]}
        ratios.append(seconds[both[0]] / seconds[engine])
    figures = statistics.median(ratios), min(ratios), max(ratios)
    print("a prompt of {} and 3 tokens: {:.3f} ({:.3f} to {:.3f})".format(length, *figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
