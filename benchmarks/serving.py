"""Speed over HTTP, beside the same work offline: serving.py MODEL [QUANTIZATION]"""

import asyncio
import random
import statistics
import sys
import time
from collections import defaultdict
from typing import Any

from loopback import Reply, Server, serving

from forerun import LLM, SamplingParams
from forerun.evaluation.speed import Spread

WORDS, NEW_TOKENS, ROUNDS = 16, 64, 7
OFFLINE, ROUTES = "offline", ("/v1/chat/completions", "/v1/responses", "/v1/messages")
Chat = list[dict[str, str]]


async def ask(server: Server, route: str, chats: list[Chat]) -> list[Reply]:
    body: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "stream": True}
    body["cache_salt"] = route  # No route finds what another has read.
    keys = ("input", "max_output_tokens") if "responses" in route else ("messages", "max_tokens")
    posts = [server.post(route, body | {keys[0]: chat, keys[1]: NEW_TOKENS}) for chat in chats]
    return [reply for reply in await asyncio.gather(*posts) if reply]


def main(model: str, quantization: str = "q4_0") -> None:
    """Nothing speculates, so that both sides do the same work."""
    llm, draw = LLM(model, quantization=quantization), random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    words = sorted(
        word for word in llm.get_tokenizer().get_vocab() if word.isascii() and word.isalpha()
    )
    with serving(model, "-q", quantization, "--spec-decode", "none") as server:
        for clients in (1, 16):
            seconds = defaultdict[str, list[float]](list)
            for _ in range(ROUNDS + 1):  # The first builds plans.
                texts = [" ".join(draw.choices(words, k=WORDS)) for _ in range(clients)]
                chats = [[{"role": "user", "content": text}] for text in texts]
                for route in draw.sample([OFFLINE, *ROUTES], 1 + len(ROUTES)):
                    time.sleep(0.05)
                    began = time.perf_counter()
                    if route == OFFLINE:
                        llm.chat(chats, params, use_tqdm=False)
                    else:
                        replies = asyncio.run(ask(server, route, chats))
                        assert [each.status for each in replies] == [200] * clients
                    seconds[route].append(time.perf_counter() - began)
            for route in ROUTES:
                rate = clients * NEW_TOKENS / statistics.median(seconds[route][1:])
                pairs = zip(seconds[OFFLINE][1:], seconds[route][1:], strict=True)
                share = "{:.0%} ({:.0%} to {:.0%})".format(*Spread.of([a / b for a, b in pairs]))
                print(f"{clients:>2} clients, {route:<21}{rate:>5.0f} tokens/s, {share} of offline")


if __name__ == "__main__":
    main(*sys.argv[1:])
