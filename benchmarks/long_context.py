"""Times a step after 32,000 tokens over one after 4,000, at q4_0: long_context.py SHAPE

The weights are random. Both prompts are read once, and then the two take turns.
"""

import random
import statistics
import sys

from forerun import LLM
from forerun.evaluation.contenders import Forerun

SHORT, LONG, STEPS, ROUNDS = 4000, 32000, 16, 9


def main(shape: str) -> None:
    llm = LLM(shape, load_format="dummy", quantization="q4_0", max_model_len=LONG + 4 * STEPS)
    engine, tokens = Forerun(llm, {}), random.Random(0)
    prompts = [tokens.choices(range(1000), k=length) for length in (SHORT, LONG)]
    _, *rounds = ([engine.decode([each], STEPS) for each in prompts] for _ in range(1 + ROUNDS))
    ratios = [long / short for short, long in rounds]
    print(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
