"""A large model assisted by a small one. The text is what the large one alone would give."""

from forerun import LLM, SamplingParams

llm = LLM(
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    speculative_config={"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
)
params = SamplingParams(temperature=0.5, seed=7, min_tokens=64, max_tokens=64)
result = llm.generate("Tides rise and fall because", params)[0]
output, times = result.outputs[0], result.metrics
print(output.text)
rate = (len(output.token_ids) - 1) / (times.last_token_ts - times.first_token_ts)
print(f"{rate:.1f} tokens/s; {output.spec_decode_metrics}")
