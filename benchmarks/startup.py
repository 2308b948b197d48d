"""Time to the first token and peak memory of a new process: startup.py MODEL [QUANTIZATION]

The first start packs the weights into an empty cache. The later ones find them in the page cache.
"""

import os
import statistics
import sys
import tempfile

from forerun.evaluation.startup import start
from forerun.runner.model import Model

ROUNDS = 7
SCRIPT = """
from forerun import LLM, SamplingParams
llm = LLM({!r}, quantization={!r})
llm.generate({{"prompt_token_ids": PROMPT}}, SamplingParams(max_tokens=1))
"""


def main(model: str, quantization: str | None = None) -> None:
    weights = Model.to_generate(model, quantization=quantization).layout.size
    with tempfile.TemporaryDirectory() as cache:
        script, environment = (
            SCRIPT.format(model, quantization),
            os.environ | {"FORERUN_CACHE": cache},
        )
        (seconds, peak), *later = (start(script, environment) for _ in range(1 + ROUNDS))
    times = [run[0] for run in later]
    print(f"packed weights {weights / 1e6:.0f} MB")
    print(f"first start  {seconds:.1f} s, peak {peak / 1e6:.0f} MB")
    print(
        f"later starts {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f}), "
        f"peak {max(run[1] for run in later) / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
