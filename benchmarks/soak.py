"""32 clients, some of which leave or ask nonsense: soak.py MODEL [SECONDS [FLAG ...]]"""

import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from typing import Any

from loopback import Server, serving

CLIENTS, SAMPLES = 32, 10
WORDS = ["the", "heron", "stood", "in", "shallow", "water", "and", "then", "three", "went", "é"]
BAD = [b"{", b"[" * 500, b"\xff", {"prompt": ""}, {"prompt": "a", "n": 999}, {"prompt": [-1]}]
EXTRAS: dict[str, list[dict[str, Any]]] = {
    "/v1/chat/completions": [
        {},
        {"temperature": 0},
        {"n": 2, "stop": ["e", "the"]},
        {"logprobs": True, "top_logprobs": 2},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "[a-z ]{5,30}"}},
        {"tools": [{"function": {"name": "look"}}], "tool_choice": "required"},
    ],
    "/v1/responses": [
        {"reasoning": {"effort": "low"}},
        {"text": {"format": {"type": "json_object"}}},
        {"tools": [{"name": "look", "strict": True}]},
    ],
    "/v1/messages": [
        {"stop_sequences": ["the"]},
        {"thinking": {"type": "enabled", "budget_tokens": 4}},
        {"tools": [{"name": "look"}], "tool_choice": {"type": "any"}},
    ],
}
LAST_EVENT = re.compile(rb"(\[DONE\]|message_stop|response\.(completed|incomplete)).*\n\n\Z")


def _request(draw: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(draw.choices(WORDS, k=draw.randint(1, 40)))
    messages, limit = [{"role": "user", "content": text}], draw.randint(1, 48)
    body = {"stream": draw.random() < 0.5, "cache_salt": str(draw.randrange(200))}
    route = draw.choice(list(EXTRAS))
    if route == "/v1/responses":
        body |= {"input": messages, "max_output_tokens": limit}
    else:
        body |= {"messages": messages, "max_tokens": limit}
    return route, body | draw.choice(EXTRAS[route])


async def client(server: Server, seed: int, deadline: float, counts: Counter[str]) -> None:
    draw = random.Random(seed)
    while time.monotonic() < deadline:
        if draw.random() < 0.1:
            reply = await server.post(draw.choice(["/v1/completions", *EXTRAS]), draw.choice(BAD))
            assert reply and reply.status in (400, 429) and json.loads(reply.body)["error"], reply
            counts["bad"] += 1
            continue
        route, body = _request(draw)
        patience = draw.uniform(0, 0.2) if draw.random() < 0.15 else None
        reply = await server.post(route, body, patience)
        if reply is None:
            counts["left"] += 1
        elif reply.status == 429:
            counts["refused"] += 1
            await asyncio.sleep(0.05)
        else:
            assert reply.status == 200 and not re.search(rb'"error": ?{', reply.body), reply
            assert LAST_EVENT.search(reply.body) if body["stream"] else json.loads(reply.body), (
                reply
            )
            counts["answered"] += 1


async def soak(server: Server, seconds: float) -> tuple[Counter[str], list[int]]:
    """How the requests ended, and the server's memory along the way, in MB."""
    counts, memory, deadline = Counter[str](), [], time.monotonic() + seconds
    clients = asyncio.gather(*(client(server, seed, deadline, counts) for seed in range(CLIENTS)))
    for _ in range(SAMPLES):
        await asyncio.sleep(seconds / SAMPLES)
        metrics = await asyncio.to_thread(server.metrics)
        memory.append(round(metrics["process_resident_memory_bytes"] / 1e6))
    await asyncio.wait_for(clients, 120)
    assert server.wait_until_idle(), "pages have not come back"
    assert "Traceback" not in server.log.read_text(), server.log.read_text()
    return counts, memory


def main(model: str, seconds: str = "600", *flags: str) -> None:
    with serving(model, "--max-queue=32", "--num-gpu-blocks-override=256", *flags) as server:
        counts, memory = asyncio.run(soak(server, float(seconds)))
    print(f"{dict(counts)}; all pages came back; memory in MB: {memory}")


if __name__ == "__main__":
    main(*sys.argv[1:])
