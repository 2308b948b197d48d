"""Gives a shape random weights and another model's tokenizer: random_checkpoint.py SHAPE FOLDER

`forerun quantize` then makes a GGUF file of the folder, which llama.cpp can run too.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from forerun.runner.model import Model

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(shape: str, folder: str) -> None:
    shutil.copytree(shape, folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(TOKENIZER, name), folder)
    noise = np.random.default_rng(0).standard_normal(1_000_003)  # Its length is prime.
    tensors = {}
    for weight in Model.to_generate(shape, load_format="dummy").graph.weights:
        values = noise * 0.02 + (len(weight.shape) == 1 and not weight.zero_centered)
        tensors[weight.name] = np.resize(values.astype(np.float16), weight.stored_shape)
    save_file(tensors, Path(folder, "model.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
