"""The share of a decode step that speculation's bookkeeping takes at 8,000 tokens of context:
proposers.py MODEL TEXT_FILE [QUANTIZATION]

"proposer" is its calls, the first included, which reads the whole context. "all" adds the
controller. Drafts are made at full length and then not run, so each step is a plain one.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forerun import LLM, SamplingParams
from forerun.llm import engine_of

CONTEXT, STEPS = 8000, 180


def measure(llm: LLM, prompt: list[int]) -> tuple[float, float, float]:
    """The seconds of a step, and the shares of the proposer and of all speculation."""
    engine, spent = engine_of(llm), defaultdict[str, float](float)
    assert engine._speculation
    drafter = engine._speculation.coordinator

    def time_calls(owner: Any, name: str, account: str) -> None:
        call: Callable[..., Any] = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = call(*arguments)
            spent[account] += time.perf_counter() - began
            return result

        setattr(owner, name, timed)

    lengths = drafter.controller.lengths
    drafter.controller.lengths = lambda *given: [0 for _ in lengths(*given)]  # type: ignore[method-assign]
    params = SamplingParams(seed=0, max_tokens=STEPS + 1, ignore_eos=True)
    stream = llm.stream({"prompt_token_ids": prompt}, params)
    next(stream)
    time_calls(engine.runner.backend, "run", "step")
    time_calls(drafter.sources[0].proposer, "propose", "proposer")
    time_calls(engine._speculation, "drafts", "all")
    time_calls(engine._speculation, "settle", "all")
    list(stream)
    return spent["step"] / STEPS, spent["proposer"] / spent["step"], spent["all"] / spent["step"]


def main(model: str, text_file: str, quantization: str | None = None) -> None:
    for method in ("ngram", "suffix", "lookahead"):
        config = {"method": method, "adaptive": False}
        llm = LLM(model, quantization=quantization, speculative_config=config)
        prompt = llm.get_tokenizer().encode(Path(text_file).read_text("utf-8"))[:CONTEXT]
        if len(prompt) < CONTEXT:
            sys.exit(f"{text_file} has fewer than {CONTEXT} tokens")
        step, proposer, everything = measure(llm, prompt)
        print(
            f"{method:<10} step {1e3 * step:.1f} ms, proposer {proposer:.2%}, all {everything:.2%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
