"""A batch of prompts, then a streamed chat."""

from forerun import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8_0")

prompts = ["The capital of France is", "Water boils at"]
for result in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=16)):
    print(f"{result.prompt!r} -> {result.outputs[0].text!r}")

conversation = [{"role": "user", "content": "Suggest a name for a lighthouse keeper's cat."}]
for piece in llm.stream(conversation, SamplingParams(temperature=0.7, seed=1, max_tokens=60)):
    print(piece.outputs[0].text, end="", flush=True)
print()
