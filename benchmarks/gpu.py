"""Tests and times a GPU's kernels, in stages of under 8 minutes, with no network.

The device `emulated` rehearses the stages on a tiny model, as does `cpu` for the triton backend.
Each case runs in a process of its own, and appends its results to STAGE.jsonl as they come, so a
hang or a crash loses only that case.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from forerun.backends.step import Span, StateUse, Step
from forerun.runner.runner import Runner

ROOT = Path(__file__).parents[1]
STAGE_SECONDS, CASE_SECONDS = 460, 300
SHAPES, FORMATS = ("llama-3.2-1b", "qwen3-8b"), ("none", "q4_0")
HYBRIDS = ("qwen3.5-27b", "qwen3.5-35b-a3b")
Case = dict[str, Any]  # "case" names a method in BACKEND_cases.py, and the rest are its arguments.
Results = Iterator[dict[str, Any]]


class Stage(NamedTuple):
    together: list[Case]  # These time nothing. They run first, side by side, and fill the caches.
    in_turn: list[Case]


def cuda_stages(shapes: tuple[str, ...]) -> dict[str, Stage]:
    def each(case: str, formats: tuple[str, ...] = ("q4_k_m", "q4_0", "bfloat16")) -> list[Case]:
        return [{"case": case, "shape": s, "format": f} for s in shapes[::-1] for f in formats]

    def hybrid(*cases: str) -> list[Case]:
        own = ("tiny-hybrid",) if shapes == ("tiny",) else HYBRIDS
        return [{"case": case, "shape": s, "format": "q4_k_m"} for case in cases for s in own]

    files = (
        "backends/test_recorded_bits.py",
        "cuda_backend/test_bits.py",
        *(f"cuda_backend/test_{name}.py" for name in ("engine", "picking", "drafting", "ranks")),
        "cuda_backend/test_split.py",
    )
    sanitizers = [{"case": "sanitizer", "tool": tool} for tool in ("memcheck", "racecheck")]
    return {
        "smoke": Stage([], [{"case": "machine"}, *each("self_test")]),
        "bits": Stage([{"case": "tests", "file": name} for name in files], []),
        "decode": Stage([], each("decode")),
        "long": Stage([], each("long_context", ("q4_k_m", "bfloat16"))),
        "peers": Stage(sanitizers, each("peer", ("q4_k_m",))),
        "hybrids": Stage([], hybrid("self_test", "decode", "long_context")),
        "drafts": Stage([], [{"case": "host_share"}, *hybrid("drafts")]),
        "hybrid-peers": Stage([], hybrid("peer")),
        "split": Stage([], hybrid("split")[-1:]),
    }


def triton_stages(shapes: tuple[str, ...]) -> dict[str, Stage]:
    def each(case: str, formats: tuple[str, ...] = FORMATS, **more: Any) -> list[Case]:
        models = [{"shape": s, "quantization": q} for s in shapes for q in formats]
        return [{"case": case, **model, **more} for model in models]

    agreeing: list[Case] = [
        {"case": "agreement", "blocks": 1},
        {"case": "agreement"},
        {"case": "agreement", "environment": {"DISABLE_MMA_V3": "1"}},  # mma.sync, and not wgmma
    ]
    files = ("test_bits.py", "test_self_test.py", "test_kernel.py")
    tests = [{"case": "tests", "file": name} for name in files]
    peers = [
        case for peer in ("eager", "transformers") for case in each("peer", ("none",), peer=peer)
    ]
    return {
        "smoke": Stage(agreeing, [{"case": "machine"}]),
        "bits": Stage([*tests, *each("first_difference")], []),
        "decode": Stage(each("self_test") + each("compile_timed"), each("decode")),
        "long": Stage(each("self_test"), each("long_context")),
        "peers": Stage([*each("self_test", ("none",)), {"case": "sanitizer"}], peers),
    }


def shape_folder(shape: str) -> Path:
    return ROOT / "benchmarks/shapes" / shape


def verdict(fault: str) -> dict[str, Any]:
    return {"failed": fault} if fault else {"passed": True}


def median_seconds(work: Callable[[], Any], rounds: int) -> float:
    """Returns the median of some rounds, after one that warms up."""
    times = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def prefill(runner: Runner, length: int) -> None:
    for start in range(0, length, runner.max_rows):
        end, pages = min(start + runner.max_rows, length), [range(-(-length // 16))]
        state = StateUse(0 if start else -1, 0, start, end)
        tokens = tuple(position % runner.model.vocabulary for position in range(start, end))
        span = Span(tokens, start, pages, int(end == length), state=state)
        runner.backend.run(Step((span,)))


def pytest_lines(arguments: list[str], device: str) -> Results:
    command = [sys.executable, "-m", "pytest", "-v", *arguments]
    environment = os.environ | {"FORERUN_TEST_GPU": device}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as run:
        for line in map(bytes.decode, run.stdout or ()):
            print(line, end="", file=sys.stderr)
            if any(word in line for word in ("PASSED", "FAILED", "ERROR", " passed")):
                yield {"pytest": line.strip()}
    yield verdict(f"pytest's status is {run.returncode}" if run.returncode else "")


def sanitized(script: str, case: Case, device: str, tool: str = "memcheck") -> Results:
    """Runs a case under one of compute-sanitizer's tools."""
    if not (program := shutil.which("compute-sanitizer")):
        yield {"skipped": "compute-sanitizer is not installed"}
        return
    request = json.dumps([case, {"device": device, "tuning": {}}])
    command = [program, "--tool", tool, "--error-exitcode", "1", sys.executable, script, request]
    status = subprocess.run([*command, os.devnull], stdout=sys.stderr).returncode
    yield verdict(f"its status is {status}" if status else "")


def report(cases: object, case: Case, tuning: Case, path: str) -> int:
    """Runs a case in this process, appends its results to a file, and returns an exit status."""
    arguments, has_failed = {k: v for k, v in case.items() if k != "case"}, False
    for result in getattr(cases, case["case"])(**arguments):
        line = json.dumps(case | tuning | result)
        with open(path, "a") as file:
            print(line, file=file)
        print(line, flush=True)
        has_failed |= "failed" in result
    return int(has_failed)


def run_case(case: Case, settings: Case, results: Path, seconds: float) -> bool:
    """Runs a case, and says whether it passed. Its output goes to a log beside the results."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | case.get("environment", {})
    if settings["device"] == "cpu":
        environment["TRITON_INTERPRET"] = "1"
    command = [
        sys.executable,
        str(ROOT / f"benchmarks/{settings['backend']}_cases.py"),
        json.dumps([case, settings]),
        str(results),
    ]
    outcome: int | str = "the stage had no time left"
    if seconds > 0:
        with results.with_suffix(".log").open("a") as log:
            child = subprocess.Popen(command, env=environment, stderr=log, start_new_session=True)
        try:
            outcome = child.wait(seconds)
        except subprocess.TimeoutExpired:
            outcome = f"it ran for over {seconds:.0f} seconds"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    if outcome:
        line = json.dumps(
            case | {"failed": outcome if isinstance(outcome, str) else f"its status is {outcome}"}
        )
        with results.open("a") as file:
            print(line, file=file)
        print(line, flush=True)
    return not outcome


def run_stage(stage: Stage, settings: Case, results: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds

    def run(case: Case) -> bool:
        most = CASE_SECONDS if stage.in_turn else seconds
        return run_case(case, settings, results, min(most, deadline - time.monotonic()))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(run, stage.together))
    return all(passed + [run(case) for case in stage.in_turn])


def _obstacle(backend: str, device: str) -> str:
    if backend == "triton":
        from forerun.backends.pytorch import triton_obstacle

        return triton_obstacle(device)
    from forerun.backends.cuda.platform import device_named

    try:
        device_named(device)
    except OSError as error:
        return str(error)
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(cuda_stages(()))}; all by default")
    add("--backend", choices=("cuda", "triton"), default="cuda")
    add("--device", default="cuda")
    add("--out", type=Path, default=Path("build/gpu"), help="the folder for results (build/gpu)")
    add(
        "--tuning", type=json.loads, action="append", help="for triton, as JSON; repeat it to sweep"
    )
    args = parser.parse_args()
    stages = cuda_stages if args.backend == "cuda" else triton_stages
    known = stages(("tiny",) if args.device in ("cpu", "emulated") else SHAPES)
    if unknown := set(args.stages) - set(known):
        parser.error(f"there is no stage {unknown.pop()}")
    if args.device != "cpu" and (obstacle := _obstacle(args.backend, args.device)):
        parser.error(f"{args.backend} cannot run on the device {args.device}: {obstacle}")
    args.out.mkdir(parents=True, exist_ok=True)
    passed = [
        run_stage(
            known[name],
            {"backend": args.backend, "device": args.device, "tuning": tuning},
            args.out / f"{name}.jsonl",
            STAGE_SECONDS,
        )
        for name in args.stages or known
        for tuning in args.tuning or [{}]
    ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
