"""Measures what it costs to go on from earlier work: a chat's next turn, and a rejected draft.

Both are cheap with attention alone, but a recurrent state cannot simply be cut short.
"""

import random
import time

from forerun.backends.step import Step
from forerun.llm import LLM, engine_of
from forerun.sampling.params import SamplingParams

TURN_TOKENS = 32  # of the first answer, and of the second question
DRAFT_TOKENS, DRAFT_STEPS = 4, 16


def second_turn(llm: LLM, prompt_tokens: int, rng: random.Random) -> float:
    """Returns how many times sooner a chat's second turn gets its first token than the first."""
    ids = range(engine_of(llm).runner.model.vocabulary)
    params = SamplingParams(temperature=0, max_tokens=TURN_TOKENS, ignore_eos=True)
    chat: list[int] = []
    latencies = []
    for count in (max(1, prompt_tokens - 3 * TURN_TOKENS), TURN_TOKENS):
        chat += rng.choices(ids, k=count)
        result = llm.generate({"prompt_token_ids": list(chat)}, params, use_tqdm=False)[0]
        chat += result.outputs[0].token_ids
        latencies.append(result.metrics.first_token_latency)
    return latencies[0] / latencies[1]


def rejected_drafts(llm: LLM, _: int, rng: random.Random) -> float:
    """Returns the time of steps whose drafts are all rejected, over that of all accepted."""
    runner, rows = engine_of(llm).runner, 1 + DRAFT_TOKENS
    tokens = rng.choices(range(runner.model.vocabulary), k=rows * DRAFT_STEPS)
    memories, seconds = {kept: runner.new_memory() for kept in (1, rows)}, {1: 0.0, rows: 0.0}
    try:
        for memory in memories.values():
            if not memory.open(memory.find_prefix(tokens, 0), len(tokens)):
                raise ValueError("the cache is too small to measure drafts")
        for number in range(DRAFT_STEPS):
            for kept, memory in memories.items():
                start = number * kept
                memory.reserve(start + rows)
                part = tuple(tokens[start : start + rows])
                step = Step((memory.span(tokens, part, start, rows, start + 1, DRAFT_TOKENS),))
                began = time.perf_counter()
                runner.backend.run(step)
                seconds[kept] += (time.perf_counter() - began) * (number > 0)  # One builds a plan.
                memory.commit(tokens, start + kept)
    finally:
        for memory in memories.values():
            memory.release()
    return seconds[1] / seconds[rows]


# Each has its function, and the sentence that reports its ratio.
MEASURES = {
    "turn": (second_turn, "a chat's second turn begins {} times sooner than its first"),
    "drafts": (rejected_drafts, "a step with 4 rejected drafts takes {} times one with 4 accepted"),
}
