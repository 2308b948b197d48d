"""Time outside the native call, for each token, as the queue and the context grow.

The model is tiny. A real one's step flushes the CPU's caches, the more so at a long context, and
that would be measured too.
"""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from forerun import LLM, SamplingParams
from forerun.backends.cpu import CpuBackend
from forerun.llm import engine_of

STEPS = 200
CONFIG = {
    "model_type": "llama",
    "vocab_size": 1000,
    "max_position_embeddings": 8192,
    **dict.fromkeys(("hidden_size", "intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
}


def microseconds(llm: LLM, requests: int, context: int) -> float:
    """Over steps in which requests finish and others are admitted, if any wait."""
    engine = engine_of(llm)
    backend, tokens = engine.runner.backend, random.Random(0)
    assert isinstance(backend, CpuBackend)
    queue = [
        engine.inputs.request(
            engine.inputs.prompt({"prompt_token_ids": tokens.choices(range(1000), k=context)}),
            SamplingParams(
                temperature=0,
                ignore_eos=True,
                max_tokens=tokens.randint(20, 40) if requests > 1 else None,
            ),
        )
        for _ in range(requests)
    ]
    engine.add_requests(queue)
    while not queue[0].metrics.num_generation_tokens:
        engine.step()
    outside = []
    for _ in range(5):
        native, made = backend.native_seconds, engine.metrics()["generation_tokens"]
        began = time.perf_counter()
        for _ in range(STEPS // 5):
            engine.step()
        seconds = time.perf_counter() - began - (backend.native_seconds - native)
        outside.append(1e6 * seconds / (engine.metrics()["generation_tokens"] - made))
    engine.abort(queue)
    engine.flush()
    return statistics.median(outside)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        llm = LLM(folder, load_format="dummy", max_num_seqs=8, num_threads=1)
    for requests, context in ((100, 8), (1000, 8), (1, 800), (1, 7900)):
        cost = microseconds(llm, requests, context)
        print(f"{requests:>5} requests of {context:>5} tokens: {cost:.0f} us a token")


if __name__ == "__main__":
    main()
