"""Times the first token of an answer about one image, beside transformers.

Each time runs from the image in memory to the token, with the same threads and with empty caches.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image

from forerun import LLM, SamplingParams
from forerun.machine import usable_cores

PEER = "transformers, float32"


def ours(llm: LLM, messages: list[Any]) -> int:
    llm.reset_prefix_cache()
    params = SamplingParams(temperature=0, max_tokens=1)
    return llm.chat(messages, params, use_tqdm=False)[0].outputs[0].token_ids[0]


def theirs(model: Any, processor: Any, messages: list[Any]) -> int:
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return int(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("--whole", action="store_true", help="do not cut the image into tiles")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(usable_cores())
    settings = {"do_image_splitting": False} if args.whole else {}
    model = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(args.model, **settings)
    contenders: dict[str, Callable[[list[Any]], int]] = {
        PEER: partial(theirs, model, processor),
        "lossless": partial(ours, LLM(args.model, mm_processor_kwargs=settings)),
        "q8_0": partial(ours, LLM(args.model, quantization="q8_0", mm_processor_kwargs=settings)),
    }
    image = {"type": "image", "image": Image.open(args.image).convert("RGB")}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]
    tokens = {name: answer(messages) for name, answer in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, answer in contenders.items():
            began = time.perf_counter()
            answer(messages)
            seconds[name].append(time.perf_counter() - began)
    for name, own in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(seconds[PEER], own, strict=True))
        print(f"{name:<24}{statistics.median(own):7.2f} s {ratio:5.2f}x   token {tokens[name]}")


if __name__ == "__main__":
    main()
