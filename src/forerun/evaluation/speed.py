"""Decode and prefill speed, beside the memory bandwidth measured in the same rounds."""

import random
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from forerun import native
from forerun.backends.cpu import CpuBackend
from forerun.graph.ops import Linear
from forerun.llm import LLM
from forerun.runner.runner import Runner
from forerun.sampling.params import SamplingParams

DECODE_PROMPT_TOKENS = 8
READ_PATTERNS = [(streams, prefetch) for streams in (1, 4, 8) for prefetch in (False, True)]
BYTES_PER_PROBE = 1 << 30


class Spread(NamedTuple):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


def streamed_bytes(runner: Runner) -> int:
    """What a decode step must read: every matrix that it multiplies by."""
    extents = runner.model.layout.extents
    matrices = [op.weight for op in runner.model.graph.ops if isinstance(op, Linear)]
    return sum(extents[matrix][1] - extents[matrix][0] for matrix in matrices)


def read_bandwidth(runner: Runner) -> float:
    """Bytes a second over the model's own weights, with its threads, in the best way of reading."""
    kernels, pool = native.kernels(), native.thread_pool(runner.num_threads)
    data = runner.packed[:BYTES_PER_PROBE]
    passes = min(BYTES_PER_PROBE // data.size, 100)

    def rate(streams: int, prefetch: bool) -> float:
        began = time.perf_counter()
        for _ in range(passes):
            kernels.read_memory(pool, data, streams, prefetch)
        return passes * data.size / (time.perf_counter() - began)

    return max(rate(*pattern) for pattern in READ_PATTERNS)


def measure(llm: LLM, prompt_tokens: int, output_tokens: int, rounds: int) -> dict[str, Spread]:
    """Through the public API, text included. One round more, not counted, warms everything up."""
    runner = llm._parts.engine.runner
    tokens = random.Random(0)
    if (needed := DECODE_PROMPT_TOKENS + output_tokens + 1) > runner.max_model_len:
        raise ValueError(f"decoding {output_tokens} tokens needs a max_model_len of {needed}")

    def prompt(length: int) -> dict[str, list[int]]:
        llm.reset_prefix_cache()
        return {"prompt_token_ids": tokens.choices(range(runner.model.vocabulary), k=length)}

    def one_round() -> dict[str, float]:
        first_only = SamplingParams(temperature=0, max_tokens=1)
        prefill = llm.generate(prompt(prompt_tokens), first_only, use_tqdm=False)[0].metrics
        bandwidth = read_bandwidth(runner)

        params = SamplingParams(temperature=0, max_tokens=output_tokens + 1, ignore_eos=True)
        stream = llm.stream(prompt(DECODE_PROMPT_TOKENS), params)
        next(stream)
        backend = runner.backend if isinstance(runner.backend, CpuBackend) else None
        began, native_before = time.perf_counter(), backend.native_seconds if backend else 0.0
        count = sum(len(piece.outputs[0].token_ids) for piece in stream)
        seconds = time.perf_counter() - began
        in_native = backend.native_seconds - native_before if backend else 0.0
        return {
            "decode_tokens_per_second": count / seconds,
            "prefill_tokens_per_second": prompt_tokens / prefill.first_token_latency,
            "read_gigabytes_per_second": bandwidth / 1e9,
            "decode_share_of_bandwidth": count / seconds * streamed_bytes(runner) / bandwidth,
            "python_share_of_decode": 1 - in_native / seconds,
        }

    results = [one_round() for _ in range(rounds + 1)][1:]
    return {name: Spread.of([result[name] for result in results]) for name in results[0]}
