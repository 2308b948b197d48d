"""Times the host's share of a decoding step on the cuda backend: host_share.py [DEVICE]

No kernel is launched, so all that is left is the engine, the step's tables and their two copies.
The model has Qwen3.5's vocabulary and few, narrow layers, whose sizes cost the host nothing.
"""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from unittest.mock import patch

from random_shapes import MTP, random_deployment

from forerun import SamplingParams
from forerun.backends.cuda import backend
from forerun.backends.cuda.platform import device_named
from forerun.engine.engine import Engine
from forerun.engine.loading import load, place

STEPS = 300
DRAWN: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
REQUESTS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k and top-p": DRAWN,
    "with a presence penalty": DRAWN | {"presence_penalty": 1.5},
}


def step_seconds(engine: Engine, context: int, steps: int, **sampling: Any) -> float:
    """Returns the median time of the engine's step, for one sequence that has so many tokens."""
    prompt = engine.inputs.prompt({"prompt_token_ids": [3] * context})
    params = SamplingParams(seed=1, max_tokens=None, ignore_eos=True, **sampling)
    engine.add_requests([request := engine.inputs.request(prompt, params)])
    while request.metrics.num_generation_tokens < 2:
        engine.step()
    times = []
    for _ in range(steps):
        began = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - began)
    engine.abort([request])
    engine.flush()
    return statistics.median(times)


def host_shares(device: str) -> Iterator[dict[str, Any]]:
    sizes = {"vocab_size": 248320, "max_position_embeddings": 40960}
    for name, config in ("one token", None), ("three MTP drafts, verified", MTP):
        settings = {"device": device, "hf_overrides": sizes, "speculative_config": config}
        deployment = random_deployment("tiny-hybrid", "q4_k_m", **settings)
        with (
            closing(load(deployment, place(deployment, 4 << 30))) as engine,
            patch.object(device_named(device), "launch", lambda *_: None),
            patch.object(backend, "MULTI_STEP_SECONDS", 0),
        ):
            for context in (256, 32000):
                for request, sampling in REQUESTS.items():
                    microseconds = round(1e6 * step_seconds(engine, context, STEPS, **sampling))
                    yield {"step": name, "context": context, "request": request, "us": microseconds}


if __name__ == "__main__":
    for result in host_shares(*sys.argv[1:] or ["emulated"]):
        print(json.dumps(result))
