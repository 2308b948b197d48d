"""Replays a real model's routing through caches of experts: expert_cache.py MODEL TEXT [TEXT ...]

The texts follow each other, as a day's subjects would. Each layer has a cache of its own.
"""

import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun import LLM, native
from forerun.backends.cpu import CpuBackend
from forerun.backends.cuda.crossing import HALF_LIFE
from forerun.backends.step import Span, Step
from forerun.graph.graph import Graph
from forerun.graph.ops.experts import Route
from forerun.llm import engine_of

TOKENS, ROWS = 2048, 256  # of each text, and of a step
Routes = Sequence[Sequence[int]]  # one layer's, by token
Policy = Callable[[Routes, int], tuple[int, int]]  # It takes the slots, and gives hits and uploads.


def routes_of(model: str, texts: Sequence[str]) -> tuple[NDArray[np.int64], int]:
    """Returns the chosen experts as [layer, token, choice], and how many a layer has."""
    llm = LLM(model, quantization="q8_0", device="cpu", max_model_len=TOKENS)
    whole = engine_of(llm).runner.backend
    assert isinstance(whole, CpuBackend)
    ops = [op for op in whole.config.graph.ops if isinstance(op, Route)]
    graph = Graph({str(layer): op for layer, op in reversed(list(enumerate(ops)))})
    backend, found = CpuBackend(replace(whole.config, graph=graph)), []
    for text in texts:
        tokens = llm.get_tokenizer().encode(text[: 20 * TOKENS])[:TOKENS]
        for start in range(0, len(tokens), ROWS):
            span = Span(tuple(tokens[start : start + ROWS]), start, [range(TOKENS // 16)], 0)
            outputs = backend.run(Step((span,), list(graph.outputs))).outputs
            found.append(np.stack([outputs[str(n)][:, : op.choices] for n, op in enumerate(ops)]))
    return np.concatenate(found, axis=1).astype(np.int64), ops[0].scores.width


def fixed_list(routes: Routes, slots: int) -> tuple[int, int]:
    """Keeps the commonest of the first text."""
    counts = Counter(expert for row in routes[:TOKENS] for expert in row)
    kept = {expert for expert, _ in counts.most_common(slots)}
    return sum(expert in kept for row in routes for expert in row), slots


def most_recent(routes: Routes, slots: int) -> tuple[int, int]:
    kept, hits = OrderedDict[int, None](), 0
    for row in routes:
        hits += sum(expert in kept for expert in row)
        for expert in sorted(row, key=kept.__contains__):
            kept[expert] = None
            kept.move_to_end(expert)
        while len(kept) > slots:
            kept.popitem(last=False)
    return hits, sum(map(len, routes)) - hits


def weighted(half_life: float, routes: Routes, slots: int) -> tuple[int, int]:
    """Runs Forerun's own policy. An upload ends before the next token."""
    cache = native.core().ExpertCache(max(slots, 1 + max(map(max, routes))), slots, half_life)
    hits = uploads = 0
    for row in routes:
        cache.begin_step()
        cache.begin_token()
        hits += sum(cache.use(expert) >= 0 for expert in row)
        for expert in iter(cache.admit, -1):
            cache.arrive(expert)
            uploads += 1
    return hits, uploads


def best_possible(routes: Routes, slots: int) -> tuple[int, int]:
    """Knows the future, and keeps those of the used experts that are needed soonest."""
    following, later = [], dict[int, int]()
    for token, row in reversed(list(enumerate(routes))):
        following.append({expert: later.get(expert, len(routes)) for expert in row})
        later |= dict.fromkeys(row, token)
    kept, hits, uploads = dict[int, int](), 0, 0
    for uses in reversed(following):
        hits += len(kept.keys() & uses.keys())
        soonest = dict(sorted((kept | uses).items(), key=lambda item: item[1])[:slots])
        kept, uploads = soonest, uploads + len(soonest.keys() - kept.keys())
    return hits, uploads


POLICIES: dict[str, Policy] = {
    "a fixed list": fixed_list,
    "the most recent": most_recent,
    **{f"uses, halved in {n} tokens": partial(weighted, n) for n in sorted({2, 8, HALF_LIFE, 128})},
    "the best possible": best_possible,
}


def main(model: str, *files: str) -> None:
    routes, experts = routes_of(model, [Path(each).read_text("utf-8") for each in files])
    sizes, layers = [experts * eighths // 8 for eighths in (2, 3, 4, 5, 6)], routes.tolist()
    print(f"hits and uploads, as shares of the uses, with so many of {experts} experts: {sizes}")
    for name, policy in POLICIES.items():
        shares = (np.sum([policy(each, n) for each in layers], axis=0) / routes.size for n in sizes)
        print(f"{name:28}", *(f"{hits:4.0%} {uploads:6.1%} |" for hits, uploads in shares))


if __name__ == "__main__":
    main(*sys.argv[1:])
