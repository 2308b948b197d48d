"""What picking one token costs at a vocabulary of 150,000."""

import time
from typing import Any

import numpy as np

from forerun import SamplingParams
from forerun.sampling.sampler import Sampler

VOCABULARY, DRAWS = 150_000, 500
CASES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 1, "min_p": 0.05, "repetition_penalty": 1.1, "frequency_penalty": 0.2},
]

rng = np.random.default_rng(0)
logits = (3 * rng.standard_normal(VOCABULARY)).astype(np.float32)
tokens = rng.integers(VOCABULARY, size=1000).tolist()
for fields in CASES:
    sampler = Sampler(SamplingParams(**fields), seed=0, num_prompt=500)
    began = time.perf_counter()
    for index in range(DRAWS):
        sampler.pick(logits, tokens, index)
    print(f"{(time.perf_counter() - began) / DRAWS * 1e6:6.0f} us  {fields}")
