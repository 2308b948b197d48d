"""Time to the first token and peak memory of a new process: startup.py MODEL [QUANTIZATION]

The first start packs the weights into an empty cache. The later ones find them in the page cache.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 7
CHILD = """
import json, resource, sys, time
from forerun import LLM, SamplingParams
llm = LLM(sys.argv[1], quantization=sys.argv[2])
stream = llm.stream({"prompt_token_ids": [11, 22, 33, 44, 55]}, SamplingParams(ignore_eos=True))
next(stream)
first_token = time.time()
list(stream)
runner = llm._parts.engine.runner
page = runner.pages.page_size * runner.backend.position_bytes(runner.model.graph.cache)
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
print(json.dumps([first_token, peak, runner.packed.size, runner.pages.num_touched * page]))
"""


def start(model: str, quantization: str, cache: str) -> list[float]:
    """Seconds to the first token; then the bytes of the peak, the weights and the pages in use."""
    began = time.time()
    command = [sys.executable, "-c", CHILD, model, quantization]
    output = subprocess.check_output(command, env=os.environ | {"FORERUN_CACHE": cache})
    first_token, *sizes = json.loads(output)
    return [first_token - began, *sizes]


def main(model: str, quantization: str = "none") -> None:
    with tempfile.TemporaryDirectory() as cache:
        seconds, peak, weights, pages = start(model, quantization, cache)
        later = [start(model, quantization, cache) for _ in range(ROUNDS)]
    times = [run[0] for run in later]
    print(f"packed weights {weights / 1e6:.0f} MB, cache pages in use {pages / 1e6:.0f} MB")
    print(f"first start  {seconds:.1f} s, peak {peak / 1e6:.0f} MB")
    print(
        f"later starts {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}), "
        f"peak {max(run[1] for run in later) / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
