"""Times the embedding of a corpus, beside sentence-transformers and llama.cpp.

The corpus is the paragraphs of a text file, and as many of their sentences. The contenders take
turns, with the same threads, and each is given all texts in one call.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from forerun import LLM
from forerun.machine import usable_cores

PEER = "sentence-transformers"


def corpus(path: Path, count: int) -> list[str]:
    paragraphs = [line.strip() for line in path.read_text().splitlines() if len(line) > 80]
    sentences = [each for line in paragraphs for each in line.split(". ") if each]
    rng = random.Random(0)
    texts = rng.sample(paragraphs, count // 2) + rng.sample(sentences, count // 2)
    return rng.sample(texts, len(texts))


def ours(llm: LLM, texts: list[str]) -> Any:
    results = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    return [each.outputs.embedding for each in results]


def llama_cpp(file: Path, threads: int, length: int) -> Callable[[list[str]], Any]:
    """Its batch is as long as the longest text, which is its fastest, and cuts the longer ones."""
    from llama_cpp import Llama

    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), length)
    cores = dict.fromkeys(("n_threads", "n_threads_batch"), threads)
    return partial(Llama(str(file), embedding=True, verbose=False, **sizes, **cores).embed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--gguf", type=Path, help="the same model at Q8_0, for llama.cpp")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    args, threads = parser.parse_args(), usable_cores()
    torch.set_num_threads(threads)
    texts, peer = corpus(args.text, args.texts), SentenceTransformer(args.model, device="cpu")
    contenders: dict[str, Callable[[list[str]], Any]] = {
        PEER: peer.encode,
        f"{PEER}, batches of 8": partial(peer.encode, batch_size=8),
        "lossless": partial(ours, LLM(args.model)),
        "q8_0": partial(ours, LLM(args.model, quantization="q8_0")),
    }
    if args.gguf:
        contenders["llama.cpp Q8_0"] = llama_cpp(args.gguf, threads, peer.max_seq_length or 512)
    vectors = {name: np.array(embed(texts)) for name, embed in contenders.items()}
    units = {name: each / np.linalg.norm(each, axis=1)[:, None] for name, each in vectors.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, embed in contenders.items():
            began = time.perf_counter()
            embed(texts)
            seconds[name].append(time.perf_counter() - began)
    for name, own in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(seconds[PEER], own, strict=True))
        cosines = (units[name] * units[PEER]).sum(axis=1)
        print(
            f"{name:<36}{len(texts) / statistics.median(own):7.1f} texts/s {ratio:5.2f}x   cosine: "
            f"median {np.median(cosines):.5f}, least {cosines.min():.5f}"
        )


if __name__ == "__main__":
    main()
