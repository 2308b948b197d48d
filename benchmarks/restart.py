"""The first token after a restart, with a preamble that was saved: restart.py MODEL [FLAG ...]"""

import asyncio
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from loopback import serving

from forerun.evaluation.speed import Spread

PREAMBLE_TOKENS, QUESTION_TOKENS, ROUNDS = 8000, 16, 3


def first_token_seconds(model: str, flags: list[str], prompt: list[int]) -> float:
    """Starts a server, times one request, and stops it as a service manager would."""
    with serving(model, *flags) as server:
        asyncio.run(server.post("/v1/completions", {"prompt": [5], "max_tokens": 1}))  # It is up.
        began = time.perf_counter()
        reply = asyncio.run(server.post("/v1/completions", {"prompt": prompt, "max_tokens": 1}))
        seconds = time.perf_counter() - began
        assert reply and reply.status == 200, reply
        server.process.terminate()
        server.process.wait()
    return seconds


def drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(model: str, *given: str) -> None:
    draw, rounds = random.Random(0), []
    for _ in range(ROUNDS):
        preamble = draw.choices(range(3, 300), k=PREAMBLE_TOKENS)
        with tempfile.TemporaryDirectory() as folder:
            flags, seconds = [*given, "--prefix-cache-dir", folder], []
            for is_dropped in (False, False, True):
                if is_dropped:
                    drop_from_page_cache(folder)
                question = draw.choices(range(3, 300), k=QUESTION_TOKENS)
                seconds.append(first_token_seconds(model, flags, preamble + question))
        rounds.append(seconds)
    print("cold: {:.1f} s ({:.1f} to {:.1f})".format(*Spread.of([each[0] for each in rounds])))
    for index, place in enumerate(("the page cache", "the disk"), 1):
        ratio = "{:.0f} ({:.0f} to {:.0f})".format(*Spread.of([e[0] / e[index] for e in rounds]))
        median = Spread.of([each[index] for each in rounds]).median
        print(f"from {place}: {median:.2f} s, {ratio} times sooner")


if __name__ == "__main__":
    main(*sys.argv[1:])
