"""Speed over HTTP, beside the same work offline: serving.py MODEL [QUANTIZATION]"""

import asyncio
import random
import statistics
import sys
import time
from itertools import pairwise

from loopback import Reply, Server, serving

from forerun import LLM, SamplingParams

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 64, 5


async def ask(server: Server, prompts: list[list[int]]) -> list[Reply]:
    body = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
    posts = [server.post("/v1/completions", body | {"prompt": prompt}) for prompt in prompts]
    return [reply for reply in await asyncio.gather(*posts) if reply]


def main(model: str, quantization: str = "q4_0") -> None:
    """Without speculation, so that both sides do the same work, and an event is a token."""
    llm, tokens = LLM(model, quantization=quantization), random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    with serving(model, "-q", quantization, "--spec-decode", "none") as server:
        for clients in (1, 4, 16):
            ratios, rates, replies = [], [], []
            for number in range(-1, ROUNDS):  # The first builds plans.
                prompts = [tokens.choices(range(3, 300), k=PROMPT_TOKENS) for _ in range(clients)]
                seconds = {}
                for is_served in (True, False)[:: 1 if number % 2 else -1]:
                    time.sleep(0.05)
                    began = time.perf_counter()
                    if is_served:
                        answers = asyncio.run(ask(server, prompts))
                    else:
                        offline = [{"prompt_token_ids": prompt} for prompt in prompts]
                        llm.generate(offline, params, use_tqdm=False)
                    seconds[is_served] = time.perf_counter() - began
                assert [len(each.times) for each in answers] == [NEW_TOKENS] * clients
                if number >= 0:
                    ratios.append(seconds[False] / seconds[True])
                    rates.append(clients * NEW_TOKENS / seconds[True])
                    replies += answers
            first = statistics.median(each.times[0] for each in replies)
            gap = statistics.median(b - a for each in replies for a, b in pairwise(each.times))
            print(
                f"{clients:>2} clients: {statistics.median(rates):.0f} tokens/s, "
                f"{statistics.median(ratios):.0%} of offline "
                f"({min(ratios):.0%} to {max(ratios):.0%}); "
                f"first token {1e3 * first:.0f} ms, between tokens {1e3 * gap:.1f} ms"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
