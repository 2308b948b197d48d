"""Measures a server of many models: a cold start, swaps, Ollama's routes, and shared cores.

python benchmarks/router.py LARGE.gguf SMALL.gguf EMBEDDER
"""

import argparse
import json
import statistics
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
from loopback import Server, serving

from forerun import LLM, SamplingParams

MESSAGES = [{"role": "user", "content": "Hi"}]
STORY = [{"role": "user", "content": "Tell me a long story about an otter."}]
PLAIN = "--spec-decode=none"  # Drafts would learn the answer from the rounds before.


def post(server: Server, route: str, **body: Any) -> tuple[float, dict[str, Any]]:
    """Returns the seconds until the first line of the answer, and its last line."""
    began = time.perf_counter()
    with urllib.request.urlopen(server.url + route, json.dumps(body).encode()) as answer:
        first = answer.readline()
        seconds, last = time.perf_counter() - began, json.loads([first, *answer][-1])
    assert "error" not in last, last
    return seconds, last


def chat(server: Server, model: str, messages: Any, tokens: int) -> tuple[float, dict[str, Any]]:
    options = {"temperature": 0, "num_predict": tokens}
    return post(server, "/api/chat", model=model, messages=messages, options=options)


def unload(server: Server, *models: str) -> None:
    for model in models:
        post(server, "/api/generate", model=model, keep_alive=0)
    time.sleep(1)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cold_start(large: str, small: str, rounds: int) -> None:
    bare = {"model": large, "prompt": "Hi", "raw": True, "options": {"num_predict": 2}}
    with serving(large, small) as server:
        for ask in (
            partial(post, server, "/api/generate", **bare),
            partial(chat, server, large, MESSAGES, 2),
        ):
            times = []
            for _ in range(rounds + 1):
                seconds, last = ask()
                times.append((seconds, last["load_duration"] / 1e9))
                unload(server, large)
            first, load = (statistics.median(each) for each in zip(*times[1:], strict=True))
            print(
                f"unloaded, to the first token after {last['prompt_eval_count']}: {first:.3f} s "
                f"(at most {max(times[1:])[0]:.3f}), with {load:.3f} s of loading"
            )


def swaps(small: str, count: int) -> None:
    """Has four clients ask for two names of one file, of which only one may be loaded."""
    names = small, small.replace("/", "//", 1)
    with serving(*names, "--max-models=1") as server, ThreadPoolExecutor(4) as threads:

        def level() -> str:
            unload(server, *names)
            family = [root := psutil.Process(server.process.pid), *root.children(recursive=True)]
            memory = sum(each.memory_full_info().uss for each in family) / 1e6
            counts = [sum(p.num_threads() for p in family), sum(p.num_fds() for p in family)]
            return "{} processes, {:.0f} MB, {} threads, {} open files".format(
                len(family), memory, *counts
            )

        def run(until: int) -> list[int]:
            counts: list[int] = []
            while server.log.read_text().count(": loaded") < until:
                answers = threads.map(lambda name: chat(server, name, STORY, 8), names * 10)
                counts += [last["eval_count"] for _, last in answers]
            return counts

        run(10)
        print(f"after 10 swaps: {level()}")
        counts = run(10 + count)
        print(f"after {count} more: {level()}")
        print(f"  {counts.count(8)} of {len(counts)} requests had their whole answer")


def overhead(model: str, rounds: int, tokens: int) -> None:
    greedy = SamplingParams(temperature=0, max_tokens=tokens)
    with serving(model, "--keep-alive=-1", PLAIN) as server, LLM(model) as llm:
        offline = partial(llm.chat, STORY, greedy, use_tqdm=False)
        served = partial(chat, server, model, STORY, tokens)
        made = len(offline()[0].outputs[0].token_ids)
        assert made == served()[1]["eval_count"]
        pairs = [(timed(offline), timed(served)) for _ in range(rounds)]
    ratio, seconds = statistics.median(a / b for a, b in pairs), min(pairs)[0]
    print(
        f"/api/chat has {ratio:.0%} of the offline speed ({made / seconds:.0f} tokens/s): {model}"
    )


def sharing(model: str, embedder: str, rounds: int) -> None:
    with serving(model, embedder, PLAIN) as server, ThreadPoolExecutor(2) as threads:
        texts = [f"{number} " + "The otter swims upstream. " * 30 for number in range(256)]
        jobs = (
            partial(chat, server, model, STORY, 64),
            partial(post, server, "/api/embed", model=embedder, input=texts),
        )

        def together() -> None:
            for each in [threads.submit(job) for job in jobs]:
                each.result()

        together()
        ratios = [timed(together) / sum(map(timed, jobs)) for _ in range(rounds)]
    print(f"a chat beside an embedder takes {statistics.median(ratios):.2f} of their times alone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("large", "small", "embedder"):
        parser.add_argument(name)
    parser.add_argument("--only", choices=("cold", "swaps", "overhead", "sharing"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.only in (None, "cold"):
        cold_start(args.large, args.small, args.rounds)
    if args.only in (None, "overhead"):
        overhead(args.large, args.rounds, 128)
        overhead(args.small, args.rounds, 256)
    if args.only in (None, "sharing"):
        sharing(args.large, args.embedder, args.rounds)
    if args.only in (None, "swaps"):
        swaps(args.small, 200)


if __name__ == "__main__":
    main()
