"""32 clients, some of which leave or ask nonsense: soak.py MODEL [SECONDS [FLAG ...]]"""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from typing import Any

from loopback import Server, serving

CLIENTS, SAMPLES = 32, 10
WORDS = ["the", "heron", "stood", "in", "shallow", "water", "and", "then", "three", "went", "é"]
BAD = [b"{", b"[" * 500, b"\xff", {"prompt": ""}, {"prompt": "a", "n": 999}, {"prompt": [-1]}]
EXTRAS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"n": 2, "stop": ["e", "the"]},
    {"logprobs": True, "top_logprobs": 2},
    {"response_format": {"type": "json_object"}},
    {"structured_outputs": {"regex": "[a-z ]{5,30}"}},
    {"tools": [{"function": {"name": "look"}}], "tool_choice": "required"},
]


async def client(server: Server, seed: int, deadline: float, counts: Counter[str]) -> None:
    draw = random.Random(seed)
    while time.monotonic() < deadline:
        if draw.random() < 0.1:
            reply = await server.post("/v1/completions", draw.choice(BAD))
            assert reply and reply.status in (400, 429) and json.loads(reply.body)["error"], reply
            counts["bad"] += 1
            continue
        text = " ".join(draw.choices(WORDS, k=draw.randint(1, 40)))
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": draw.randint(1, 48)}
        body |= {"stream": draw.random() < 0.5, "cache_salt": str(draw.randrange(200))}
        patience = draw.uniform(0, 0.2) if draw.random() < 0.15 else None
        reply = await server.post("/v1/chat/completions", body | draw.choice(EXTRAS), patience)
        if reply is None:
            counts["left"] += 1
        elif reply.status == 429:
            counts["refused"] += 1
            await asyncio.sleep(0.05)
        else:
            assert reply.status == 200 and b'"error"' not in reply.body, reply
            assert reply.body.endswith(b"[DONE]\n\n" if body["stream"] else b"}}"), reply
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
