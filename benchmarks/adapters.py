"""What a LoRA adapter on every matrix of the layers costs: adapters.py MODEL [RANK]"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from forerun import LLM, LoRARequest, SamplingParams
from forerun.evaluation.speed import Spread
from forerun.llm import engine_of

ROUNDS, STEPS, PROMPT_TOKENS = 9, 16, 128


def write_adapter(llm: LLM, rank: int, folder: Path) -> None:
    rng, tensors = np.random.default_rng(0), {}
    for weight in engine_of(llm).model.layout.formats:
        if ".layers." in weight.name:
            module, (outputs, inputs) = weight.name.removesuffix(".weight"), weight.shape
            for half, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = rng.normal(0, 0.01, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{half}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))


def main(model: str, rank: str = "16") -> None:
    llm = LLM(model, enable_lora=True, enable_prefix_caching=False)
    prompt = {"prompt_token_ids": list(range(100, 100 + PROMPT_TOKENS))}
    params = SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True)

    def seconds(request: LoRARequest | None) -> tuple[float, float]:
        times = llm.generate(prompt, params, use_tqdm=False, lora_request=request)[0].metrics
        return times.first_token_latency, times.last_token_ts - times.first_token_ts

    with tempfile.TemporaryDirectory() as folder:
        write_adapter(llm, int(rank), Path(folder))
        both, shares = [None, LoRARequest("random", 1, folder)], []
        for number in range(ROUNDS + 1):  # The first builds the plans.
            taken = {request: seconds(request) for request in both[:: (-1) ** number]}
            shares.append(np.divide(taken[both[0]], taken[both[1]]))
    for name, each in zip(("prefill", "decode"), np.transpose(shares[1:]), strict=True):
        print(name, "keeps {:.1%} ({:.1%} to {:.1%}) of its speed".format(*Spread.of(list(each))))


if __name__ == "__main__":
    main(*sys.argv[1:])
