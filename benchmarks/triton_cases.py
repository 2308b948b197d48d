"""Defines the cases that gpu.py runs for the triton backend."""

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from gpu import (
    Results,
    median_seconds,
    prefill,
    pytest_lines,
    report,
    sanitized,
    shape_folder,
    verdict,
)

from forerun import LLM
from forerun.backends.profile import Profile, label_of
from forerun.backends.step import MultiStep, Span, Step
from forerun.backends.triton.backend import TritonBackend
from forerun.backends.triton.platform import TritonPlatform
from forerun.backends.triton.self_test import SelfTest
from forerun.backends.triton.tiling import TUNING
from forerun.cli.main import main as forerun
from forerun.evaluation.limits import Demand, Limits
from forerun.graph.ops.linear import Linear
from forerun.graph.variants import PLAIN
from forerun.layout import Encoding, Opcode
from forerun.llm import engine_of
from forerun.runner.model import Model
from forerun.runner.runner import Runner


class Cases:
    """Holds the device, and the sizes of the work, which are small in a rehearsal."""

    def __init__(self, device: str) -> None:
        self.device, self.is_rehearsal = device, device == "cpu"
        self.rounds, self.tokens = (1, 2) if self.is_rehearsal else (5, 32)

    def machine(self) -> Results:
        limits = Limits.of_device(self.device)
        name = "cpu" if self.is_rehearsal else torch.cuda.get_device_name(self.device)
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        yield {"name": name, **versions, **limits._asdict()}

    def agreement(self, blocks: int = 0, environment: Any = None) -> Results:
        """Runs the self-test on a tiny model. Equal digests of its logits mean equal bits."""
        if blocks:
            TritonBackend.blocks = lambda *_: blocks  # type: ignore[method-assign]
        test = self._self_test("tiny", "none")
        yield verdict(test.fault())
        logits = test.outputs(self._miniature_backend(test), [1, 17])
        yield {"digest": hashlib.sha256(logits.tobytes()).hexdigest()[:16]}

    def self_test(self, shape: str, quantization: str) -> Results:
        """It compiles both tiles, for the cases that follow."""
        yield verdict(self._self_test(shape, quantization).fault())

    def compile_timed(self, shape: str, quantization: str) -> Results:
        test = self._self_test(shape, quantization)
        backend = self._miniature_backend(test)
        backend.profile = Profile()
        yield {"is_finite": bool(np.isfinite(test.outputs(backend, [1])).all())}

    def tests(self, file: str) -> Results:
        options = ["-n", "5"] * bool(find_spec("xdist")) + ["--full"] * ("bits" in file)
        return pytest_lines(
            [f"tests/gpu/{file}", *([] if self.is_rehearsal else options)], self.device
        )

    def first_difference(self, shape: str, quantization: str) -> Results:
        """Names the first op whose bits differ between the tiles, by ending launches after each."""
        test = self._self_test(shape, quantization)
        backend = self._miniature_backend(test)
        launch, found = backend._launch, dict[tuple[str, Any], bytes]()
        for rows in (16, 64):
            backend.prepare(rows)
            plan = backend._installed[rows, PLAIN].plan
            ends = {task.instruction: index + 1 for index, task in enumerate(plan.tasks)}
            for index, op in enumerate(plan.instructions):
                is_product = op.opcode == Opcode.LINEAR
                if not is_product and op.opcode != Opcode.ATTEND:
                    continue
                backend._launch = partial(_launch_until, launch, ends[index])  # type: ignore[method-assign]
                test.outputs(backend, [min(rows, 17)])
                key = label_of(plan, op), plan.operands[op.weight] if is_product else op.cache
                bits = backend._view(plan, op.output)[:16].cpu().numpy().tobytes()
                is_plain = plan.buffers[op.output].encoding == Encoding.ROWS
                if is_plain and found.setdefault(key, bits) != bits:
                    yield verdict(f"the tiles first differ at {key}")
                    return
        yield {"ops": len(found), **verdict("")}

    def decode(self, shape: str, quantization: str) -> Results:
        runner = self._runner(shape, quantization, 512, 1024)
        context = 8 if self.is_rehearsal else 256
        for batch in (1, 2) if self.is_rehearsal else (1, 16, 32):
            yield self._decoding(runner, batch, context)
        assert isinstance(runner.backend, TritonBackend)
        runner.backend.profile = profile = Profile()
        self._decoding(runner, 1, context)
        yield {"profile": profile.summary().splitlines()}

    def long_context(self, shape: str, quantization: str) -> Results:
        prompts, contexts = ((20,), (70,)) if self.is_rehearsal else ((256, 4096), (4096, 32000))
        runner = self._runner(shape, quantization, contexts[-1] + 64, contexts[-1] // 16 + 8)
        for length in prompts:
            seconds = self._seconds(partial(prefill, runner, length))
            products = self._seconds(partial(self._products, runner, length))
            yield {"prefill": length, "tokens_per_second": length / seconds} | {
                "over_torch_matmul_alone": products / seconds
            }
        for context in contexts:
            yield self._decoding(runner, 1, context)

    def peer(self, shape: str, quantization: str, peer: str) -> Results:
        """Times one peer at a time, since each holds a copy of the weights."""
        command = ["bench", str(shape_folder(shape)), "--peer", peer]
        command += ["--load-format", "dummy", "--max-model-len", "512", "--backend", "triton"]
        command += ["--device", self.device, "--measure", "decode,prefill"]
        command += ["--rounds", str(self.rounds), "--max-tokens", str(self.tokens)]
        command += ["--prompt-tokens", "2"] * self.is_rehearsal
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder) / "report.json"
            with redirect_stdout(sys.stderr):
                forerun([*command, "--json", str(results)])
            yield json.loads(results.read_text())

    def sanitizer(self) -> Results:
        return sanitized(__file__, {"case": "agreement"}, self.device)

    def _self_test(self, shape: str, quantization: str) -> SelfTest:
        model = Model.to_generate(
            shape_folder(shape), quantization=quantization, load_format="dummy"
        )
        return SelfTest(TritonPlatform(device=self.device), model.graph, model.layout, 16)

    def _miniature_backend(self, test: SelfTest) -> TritonBackend:
        return TritonBackend(test.with_weights(), self.device)

    def _runner(self, shape: str, quantization: str, length: int, pages: int) -> Runner:
        llm = LLM(
            shape_folder(shape),
            load_format="dummy",
            quantization=quantization,
            backend="triton",
            device=self.device,
            max_model_len=length,
            num_gpu_blocks_override=pages,
        )
        runner = engine_of(llm).runner
        assert isinstance(runner.backend, TritonBackend)
        runner.backend.cache.normal_()
        return runner

    def _decoding(self, runner: Runner, batch: int, context: int) -> dict[str, Any]:
        pages = -(-(context + self.tokens) // 16)
        spans = [Span((3,), context, [range(i * pages, (i + 1) * pages)], 1) for i in range(batch)]
        ahead = MultiStep([[3]] * batch, [self.tokens] * batch, [()] * batch, None)
        step = Step(tuple(spans), multi_step=ahead)
        tokens = len(runner.backend.run(step).multi_step[0])
        seconds = self._seconds(lambda: runner.backend.run(step)) / tokens
        share, _ = Demand.of(runner.model, batch, 1, context).shares(
            Limits.measure(runner), seconds
        )
        sizes = {"batch": batch, "context": context, "tokens": tokens}
        return sizes | {"milliseconds_a_step": 1e3 * seconds, "share_of_bandwidth": share}

    def _products(self, runner: Runner, rows: int) -> None:
        """Runs a prompt's products in bfloat16, and nothing else of it."""
        graph, empty = runner.model.graph, partial(torch.empty, device=self.device)
        for op in graph.ops:
            if isinstance(op, Linear) and op.weight != graph.head:
                matrix = empty(op.weight.shape, dtype=torch.bfloat16)
                result = empty((rows, matrix.shape[1]), dtype=torch.bfloat16) @ matrix.T
        result[0, 0].item()  # which waits for the device

    def _seconds(self, work: Callable[[], Any]) -> float:
        return median_seconds(work, self.rounds)


def _launch_until(launch: Callable[..., None], end: int, *arguments: Any) -> None:
    launch(*arguments[:-1], end)


def main(request: str, path: str) -> int:
    case, settings = json.loads(request)
    cases = Cases(settings["device"])
    tuning = ({"segment": 64} if cases.is_rehearsal else {}) | settings["tuning"]
    TUNING.__init__(**tuning)  # type: ignore[misc]
    # The self-test is a case of its own. A kernel that fails it is timed all the same.
    TritonPlatform.fault = lambda *_: ""  # type: ignore[method-assign]
    return report(cases, case, tuning, path)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
