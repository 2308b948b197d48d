"""From a prompt file to a faster model: train_speculator.py PROMPTS [MINUTES]"""

import subprocess
import sys

from forerun import LLM, SamplingParams

MODEL, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "speculator"
prompts, minutes = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "20"

command = [
    "train-speculator",
    MODEL,
    "--kind=eagle3",
    "--prompts",
    prompts,
    "--output",
    FOLDER,
    "--minutes",
    minutes,
]
subprocess.run([sys.executable, "-m", "forerun", *command], check=True)

messages = [{"role": "user", "content": "Give me three tips for a job interview."}]
for config in (None, {"model": FOLDER, "enable_suffix_decoding": True}):
    with LLM(MODEL, speculative_config=config) as llm:
        result = llm.chat(messages, SamplingParams(temperature=0, max_tokens=200))[0]
    times = result.metrics
    speed = (times.num_generation_tokens - 1) / (times.last_token_ts - times.first_token_ts)
    print(f"{'speculating' if config else 'plain'}: {speed:.0f} tokens/s")
print(result.outputs[0].text)
