"""Gives a shape random weights and another model's tokenizer: random_checkpoint.py SHAPE FOLDER

`forerun quantize` then makes a GGUF file of the folder, which llama.cpp can run too. A shape's
image encoder gets weights as well, and the tokenizer gets its tokens.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from forerun.config.arguments import EngineArgs
from forerun.runner.model import Model
from forerun.runner.vision import VisionModel

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(shape: str, folder: str) -> None:
    shutil.copytree(shape, folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(TOKENIZER, name), folder)
    noise = np.random.default_rng(0).standard_normal(1_000_003)  # Its length is prime.
    model, tensors = Model.to_generate(shape, load_format="dummy"), {}
    weights = [weight.source for weight in model.graph.weights]
    if encoder := VisionModel.of(model, EngineArgs(shape), lambda _, usual: usual):
        weights += encoder.layout.extents
        tokenizer = Tokenizer.from_file(path := str(Path(folder, "tokenizer.json")))
        tokenizer.add_special_tokens(list(encoder.vision.tokens.values()))
        tokenizer.save(path)
    for weight in weights:
        values = noise * 0.02 + (len(weight.shape) == 1 and not weight.zero_centered)
        tensors[weight.name] = np.resize(values.astype(np.float16), weight.stored_shape)
    save_file(tensors, Path(folder, "model.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
