"""Measures the wheels of dist/: the time from none to an answer, or Wine's speed beside Linux's."""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from foreign import Python, under_wine, wheel_for
from toolbox import CACHE, ROOT, host_python, run
from try_wheel import CUDA
from wheels import tools

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = ["What is the capital of France?", "--chat", "-q", "q8_0", "--temperature", "0"]
PROMPT_TOKENS, NEW_TOKENS = 512, 64
# For each line that it reads, it prints the tokens a second of one prefill and one decoding.
WORKER = f"""
import json, sys, time
from forerun import LLM, SamplingParams
llm = LLM(sys.argv[1], quantization=sys.argv[2], load_format="dummy", enable_prefix_caching=False)
def seconds(prompt, new):
    params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True)
    began = time.perf_counter()
    llm.generate(dict(prompt_token_ids=[5] * prompt), params, use_tqdm=False)
    return time.perf_counter() - began
for _ in sys.stdin:
    rates = {PROMPT_TOKENS} / seconds({PROMPT_TOKENS}, 1), {NEW_TOKENS} / seconds(1, {NEW_TOKENS})
    print(json.dumps(rates), flush=True)
"""


def downloaded_packages() -> Path:
    """Returns a folder with all that the Linux wheel requires."""
    download = ["-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest"]
    run(tools() / "bin/python", *download, CACHE / "downloads", wheel_for("linux", "3.12"))
    return CACHE / "downloads"


def install_and_answer() -> None:
    """Times each installer from an empty folder to the end of an answer, with nothing on PATH."""
    python, uv, wheel = host_python("3.12"), tools() / "bin/uv", wheel_for("linux", "3.12")
    offline = ["--quiet", "--no-index", "--find-links", downloaded_packages(), wheel]
    environment = linux_python()
    environment.run("-m", "forerun", "pull", MODEL)
    installers: dict[str, list[list[object]]] = {
        "uv": [[uv, "tool", "install", "--no-cache", "--python", python, *offline]],
        "pip": [[python, "-m", "venv", "."], ["bin/pip", "install", "--no-cache-dir", *offline]],
    }
    for name, commands in installers.items():
        with TemporaryDirectory() as temporary:
            folder = Path(temporary)
            empty = {"PATH": f"{folder}/bin", "FORERUN_CACHE": f"{folder}/cache"}
            empty |= {"UV_TOOL_DIR": f"{folder}/tools", "UV_TOOL_BIN_DIR": f"{folder}/bin"}
            empty |= {"HF_HUB_OFFLINE": "1"}
            began = time.perf_counter()
            for command in commands:
                run(*command, env=empty, cwd=folder)
            installed = time.perf_counter() - began
            run("bin/forerun", "generate", MODEL, *QUESTION, env=empty, cwd=folder)
            total = time.perf_counter() - began
            print(f"{name}: installed after {installed:.1f} s, answered after {total:.1f} s")


def linux_python() -> Python:
    """Returns an environment with the Linux wheel, which the same compiler has made."""
    folder, uv = CACHE / "linux-wheel", [tools() / "bin/uv", "--quiet"]
    run(*uv, "venv", "--allow-existing", "--python", host_python("3.12"), folder)
    fresh = ["--system-certs", "--reinstall-package", "forerun", wheel_for("linux", "3.12")]
    run(*uv, "pip", "install", "--python", folder, *fresh)
    return Python([str(folder / "bin/python")], {}, folder / "lib/python3.12/site-packages")


def wine_beside_linux(shape: Path, quantization: str, rounds: int) -> None:
    """Has a process of each system take turns, after one turn each to warm up."""
    (windows := under_wine("3.12", *CUDA)).install(wheel_for("windows", "3.12"))
    workers = [
        subprocess.Popen(
            [*python.command, "-c", WORKER, python.path(shape.absolute()), quantization],
            env=os.environ | python.variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # Under Wine 8, it must not be a file.
            errors="replace",
        )
        for python in (linux_python(), windows)
    ]

    def turn(worker: subprocess.Popen[str]) -> list[float]:
        assert worker.stdin and worker.stdout
        print(file=worker.stdin, flush=True)
        for line in worker.stdout:
            if line.startswith("["):
                return list(json.loads(line))
            print(line, end="")
        raise SystemExit("a worker has ended")

    results = [[turn(worker) for worker in workers] for _ in range(1 + rounds)][1:]
    for worker in workers:
        worker.communicate()
    for index, name in enumerate(["prefill", "decoding"]):
        linux, wine = ([each[system][index] for each in results] for system in range(2))
        ratios = [ours / theirs for ours, theirs in zip(wine, linux, strict=True)]
        print(
            f"{name}: Linux {statistics.median(linux):.1f}, Wine {statistics.median(wine):.1f} "
            f"tokens/s; ratio {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["install", "wine"])
    parser.add_argument("--shape", type=Path, default=ROOT / "benchmarks/shapes/tinyllama-1.1b")
    parser.add_argument("-q", "--quantization", default="q4_0")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.what == "install":
        install_and_answer()
    else:
        wine_beside_linux(args.shape, args.quantization, args.rounds)
