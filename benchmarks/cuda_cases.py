"""Defines the cases that gpu.py runs for the cuda backend."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gpu import (
    Results,
    median_seconds,
    prefill,
    pytest_lines,
    report,
    sanitized,
    verdict,
)
from host_share import host_shares, step_seconds
from random_shapes import MTP, random_deployment, random_model, write_gguf

from forerun.arithmetic import ceil_div
from forerun.backends.cuda import backend
from forerun.backends.cuda.platform import EMULATED, CudaPlatform
from forerun.backends.cuda.self_test import compare, miniature_of
from forerun.backends.cuda.source import KernelSet
from forerun.backends.cuda.split import SplitBackend
from forerun.backends.profile import Profile
from forerun.backends.step import Span, StateUse, Step
from forerun.engine.loading import load, place
from forerun.evaluation.limits import Demand, Limits
from forerun.runner.model import Model
from forerun.runner.runner import Runner

CARD_BYTES = 22 << 30  # A card of 24 GB has this beside its driver and a desktop.


class Cases:
    """Holds the device, and the sizes of the work, which are small in a rehearsal."""

    def __init__(self, device: str) -> None:
        self.platform, self.is_rehearsal = CudaPlatform(device=device), device == EMULATED
        self.rounds, self.tokens = (1, 2) if self.is_rehearsal else (5, 32)
        self.prompts = (20, 40) if self.is_rehearsal else (512, 4096)

    def machine(self) -> Results:
        limits = Limits.measure(self._runner("tiny", "q4_k_m", 64))
        yield {"name": self.platform.gpu.description, **limits._asdict()}

    def self_test(self, shape: str, format: str) -> Results:
        model, began = random_model(shape, format), time.perf_counter()
        self.platform.gpu.load(kernels := KernelSet.of(model.graph, model.layout.formats))
        compiled = time.perf_counter()
        try:
            compare(miniature_of(model.graph, model.layout.formats), kernels, self.platform.gpu)
        except OSError as error:
            yield verdict(str(error))
            return
        seconds = {"compiling": compiled - began, "testing": time.perf_counter() - compiled}
        yield verdict("") | {"seconds": seconds}

    def tests(self, file: str) -> Results:
        options = [
            "--full",
            *["-n", "4"] * bool(find_spec("xdist")),
            "-k",
            "on_the_gpu or cuda_backend",
        ]
        if self.is_rehearsal:
            few = "q6_k or prefix or every_token or speculator or answers and moe or flags0"
            options = ["-k", f"on_the_gpu and q4_k or cuda_backend and ({few})"]
        return pytest_lines([f"tests/{file}", *options], str(self.platform.device))

    def sanitizer(self, tool: str) -> Results:
        case = {"case": "self_test", "shape": "tiny", "format": "q4_k_m"}
        return sanitized(__file__, case, str(self.platform.device), tool)

    def decode(self, shape: str, format: str) -> Results:
        """Times steps of one sequence, as drafts make them, and steps of several."""
        runner, context = self._runner(shape, format, 512), 8 if self.is_rehearsal else 240
        limits = Limits.measure(runner)
        for sequences, rows in (1, 1), (1, 2), (1, 4), (1, 8), (16, 1), (32, 1):
            yield self._decoding(runner, limits, context, sequences, rows)
        runner.backend.profile = profile = Profile()
        self._decoding(runner, limits, context)
        yield {"profile": profile.summary().splitlines()}

    def long_context(self, shape: str, format: str) -> Results:
        contexts = (300,) if self.is_rehearsal else (4096, 32000)
        runner = self._runner(shape, format, contexts[-1] + 64)
        limits = Limits.measure(runner)
        for length in self.prompts:
            yield {"prefill": length, "tokens_per_second": self._prefill_rate(runner, length)}
        for context in contexts:
            yield self._decoding(runner, limits, context)
        runner.backend.profile = profile = Profile()
        prefill(runner, self.prompts[-1])
        yield {"profile": profile.summary().splitlines()}

    def peer(self, shape: str, format: str) -> Results:
        """Times llama.cpp's own benchmark on a file of the same shape and formats."""
        lengths = ",".join(map(str, self.prompts))
        if not (theirs := self._llama_bench(random_model(shape, format), "-p", lengths)):
            yield {"skipped": "llama-bench is not on the PATH"}
            return
        runner = self._runner(shape, format, self.prompts[-1] + 64)
        for each in theirs:
            if length := each["n_prompt"]:
                work, ours = f"prefill of {length}", self._prefill_rate(runner, length)
            else:
                step = self._decoding(runner, Limits.measure(runner), self.tokens // 2)
                work, ours = "decode", 1e3 / step["milliseconds_a_step"]
            rates = {"ours": ours, "theirs": each["avg_ts"], "ratio": ours / each["avg_ts"]}
            yield {"work": work, "their_backends": each["backends"], **rates}

    def host_share(self) -> Results:
        return host_shares(str(self.platform.device))

    def drafts(self, shape: str, format: str) -> Results:
        """Times three MTP drafts with their verification, on what a card of 24 GB gives."""
        length, context = (1024, 8) if self.is_rehearsal else (64000, 240)
        settings: dict[str, Any] = {"max_model_len": length, "kv_cache_dtype": "int8"}
        settings |= {"device": self.platform.device, "speculative_config": MTP}
        deployment = random_deployment(shape, format, **settings)
        try:
            placement = place(deployment, CARD_BYTES)
        except ValueError as error:
            yield {"does_not_fit_24_gb": str(error)}
            placement = place(deployment, deployment.free_memory())
        engine, steps = load(deployment, placement), self.rounds * self.tokens
        with patch.object(backend, "MULTI_STEP_SECONDS", 0):
            drafted, plain = (
                step_seconds(each, context, steps, temperature=0)
                for each in (engine, engine.without_speculation())
            )
        yield {"context_that_fits": length, "device_bytes": engine.metrics()["device_memory_bytes"]}
        yield {"milliseconds_a_round": 1e3 * drafted, "plain_steps": drafted / plain}

    def split(self, shape: str, format: str) -> Results:
        """Times a model that is held to 12 GB and eight cores, beside llama.cpp with the least
        --n-cpu-moe that keeps within that.
        """
        length = self.prompts[-1]
        limit = 8 << 20 if self.is_rehearsal else 11 << 30
        settings: dict[str, Any] = {"gpu_memory_bytes": limit, "num_threads": 8}
        settings |= {
            "device": self.platform.device,
            "max_model_len": length + 1024 * (not self.is_rehearsal) + 64,
        }
        deployment = random_deployment(shape, format, **settings)
        engine = load(deployment, placement := place(deployment, deployment.free_memory()))
        runner, model = engine.runner, deployment.model
        ours = {
            "prefill": self._prefill_rate(runner, length),
            "decode": 1 / step_seconds(engine, 8, self.rounds * self.tokens, temperature=1),
        }
        yield {"placement": placement.summary(), "tokens_per_second": ours}
        if isinstance(runner.backend, SplitBackend):
            yield {"hits, misses and uploads": runner.backend.crossings.relay.counts}
        engine.close()
        layers = len(model.graph.layers)
        fewest = max(0, ceil_div((model.layout.size - limit * 7 // 8) * layers, model.expert_bytes))
        flags = ["-t", "8", "-ub", "2048", "-ncmoe", str(fewest), "-p", str(length)]
        for each in self._llama_bench(model, *flags):
            work = "prefill" if each["n_prompt"] else "decode"
            yield {"work": work, "n_cpu_moe": fewest, "ratio": ours[work] / each["avg_ts"]}

    def _llama_bench(self, model: Model, *flags: str) -> list[dict[str, Any]]:
        """Returns llama.cpp's own timings on a file of the same shape, if it is here."""
        if not (program := shutil.which("llama-bench")):
            return []
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model, path := Path(folder, "random.gguf"))
            command = [program, "-m", str(path), "-ngl", "99", "-fa", "1", "-o", "json", *flags]
            command += ["-n", str(self.tokens), "-r", str(self.rounds)]
            return list(json.loads(subprocess.check_output(command)))

    def _runner(self, shape: str, format: str, length: int) -> Runner:
        settings: dict[str, Any] = {"max_model_len": length, "device": self.platform.device}
        settings["num_gpu_blocks_override"] = max(length // 16 + 1, 32 * 16)
        deployment = random_deployment(shape, format, **settings)
        placement = place(deployment, deployment.free_memory())
        return Runner(replace(placement, size=placement.size._replace(num_states=32)))

    def _decoding(
        self, runner: Runner, limits: Limits, context: int, sequences: int = 1, rows: int = 1
    ) -> dict[str, Any]:
        pages = -(-(context + rows) // 16)

        def span(index: int) -> Span:
            """Its tokens differ from the others', and so do its experts."""
            tokens = tuple(range(index * rows, (index + 1) * rows))
            table = list(range(index * pages, (index + 1) * pages))
            state = StateUse(index, index, context, context + 1)
            return Span(tokens, context, [table], rows, state=state)

        step = Step(tuple(map(span, range(sequences))))
        seconds = median_seconds(partial(runner.backend.run, step), self.rounds * self.tokens)
        share, _ = Demand.of(runner.model, sequences, rows, context).shares(limits, seconds)
        sizes = {"sequences": sequences, "rows": rows, "context": context}
        return sizes | {"milliseconds_a_step": 1e3 * seconds, "share_of_bandwidth": share}

    def _prefill_rate(self, runner: Runner, length: int) -> float:
        return length / median_seconds(partial(prefill, runner, length), self.rounds)


if __name__ == "__main__":
    case, settings = json.loads(sys.argv[1])
    sys.exit(report(Cases(settings["device"]), case, {}, sys.argv[2]))
