"""Tests and times the GPU's kernel, in stages of under 8 minutes. With the device cpu, it rehearses
them on a tiny model in Triton's interpreter.

It needs no network, and no build of the native core. Each case runs in a process of its own, and
appends its results to STAGE.jsonl as they come, so a hang or a crash loses only that case.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
STAGE_SECONDS, CASE_SECONDS = 460, 300
SHAPES, FORMATS = ("llama-3.2-1b", "qwen3-8b"), ("none", "q4_0")
Case = dict[str, Any]  # "case" names a function of gpu_cases.py, and the rest are its arguments.


class Stage(NamedTuple):
    together: list[Case]  # These time nothing. They run first, side by side, and fill the caches.
    in_turn: list[Case]


def stages(shapes: tuple[str, ...]) -> dict[str, Stage]:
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


def run_case(case: Case, settings: Case, results: Path, seconds: float) -> bool:
    """Runs a case, and says whether it passed. Its output goes to a log beside the results."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | case.get("environment", {})
    if settings["device"] == "cpu":
        environment["TRITON_INTERPRET"] = "1"
    command = [
        sys.executable,
        str(HERE / "gpu_cases.py"),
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(stages(()))}; all by default")
    add("--device", default="cuda")
    add("--out", type=Path, default=Path("build/gpu"), help="the folder for results (build/gpu)")
    add("--tuning", type=json.loads, action="append", help="settings as JSON; repeat it to sweep")
    args = parser.parse_args()
    known = stages(("tiny",) if args.device == "cpu" else SHAPES)
    if unknown := set(args.stages) - set(known):
        parser.error(f"there is no stage {unknown.pop()}")
    from forerun.backends.pytorch import triton_obstacle

    if args.device != "cpu" and (obstacle := triton_obstacle(args.device)):
        parser.error(f"Triton cannot run on the device {args.device}: {obstacle}")
    args.out.mkdir(parents=True, exist_ok=True)
    passed = [
        run_stage(
            known[name],
            {"device": args.device, "tuning": tuning},
            args.out / f"{name}.jsonl",
            STAGE_SECONDS,
        )
        for name in args.stages or known
        for tuning in args.tuning or [{}]
    ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
