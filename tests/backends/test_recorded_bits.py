"""The logits and seeded samples keep the bits that recorded_bits.json has, on every CPU and GPU.

The weights come from a hash by integer arithmetic, since a library's random floats may vary by CPU.
A new case is recorded with FORERUN_RECORD=1. A digest that is there must never change.
"""

import hashlib
import json
import os
from pathlib import Path

import gguf
import ggufs
import numpy as np
import pytest
import quantized
import safetensors.numpy
import tiny

from forerun import LLM, SamplingParams
from forerun.quantization.formats import FLOAT_FORMATS, FORMATS, QUANTIZATIONS

RECORD = Path(__file__).with_name("recorded_bits.json")
TOKENS = [2 + index * index % 331 for index in range(300)]
SAMPLES = SamplingParams(n=2, seed=5, top_p=0.9, max_tokens=24, ignore_eos=True, logprobs=2)
# By name: the family, the format and the number of ranks.
CASES = {
    f"{family} {format}": (family, format, 1)
    for family in tiny.FAMILIES
    for format in ("float32", "q8_0", "q4_0")
}
CASES |= {f"llama3 {format}": ("llama3", format, 1) for format in FORMATS}
CASES |= {f"{family} on two ranks": (family, "q4_0", 2) for family in ("llama3", "gemma3")}
CASES |= {
    f"{family} q4_0": (family, "q4_0", 1) for family in tiny.EXPERT_FAMILIES | tiny.HYBRID_FAMILIES
}


def hashed_bytes(name, count):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8)


def hashed_values(name, shape, family):
    """Multiples of 2 ** -17 below 1/4, or that far from 1 for a norm's weight."""
    integers = hashed_bytes(name, 2 * int(np.prod(shape))).view("<i2").reshape(shape)
    return np.float32(integers / 2**17 + ("norm" in name and family != "gemma3"))


def hashed_blocks(name, shape, format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = hashed_bytes(name, shape[0] * shape[1] // values * size).reshape(-1, size).copy()
    if format == "mxfp4":
        blocks[:, 0] = blocks[:, 0] % 4 + 119
        return blocks.reshape(shape[0], -1), kind
    if format == "nvfp4":
        blocks[:, :4] %= 16
        return blocks.reshape(shape[0], -1), kind
    exponents = {"q2_k": 0x1C, "q3_k": 0x18, "iq4_nl": 0x14, "iq4_xs": 0x04}
    exponent = exponents.get(format, 0x04 if "k" in format else 0x14 if "iq" in format else 0x1C)
    for first in ggufs.SCALE_BYTES.get(format, (0,)):  # A small scale, with any sign and fraction.
        blocks[:, first + 1] = blocks[:, first + 1] & 0x83 | exponent
    return blocks.reshape(shape[0], -1), kind


def load(folder, family, format, ranks, **options):
    is_made_at_load = format in (*FLOAT_FORMATS, *QUANTIZATIONS)
    sizes = {} if is_made_at_load else tiny.ROUND_SIZES
    weights = (
        tiny.make_checkpoint(folder, **tiny.ALL_FAMILIES[family] | sizes) / "model.safetensors"
    )
    shapes = {name: each.shape for name, each in safetensors.numpy.load_file(weights).items()}
    tensors = {name: hashed_values(name, shape, family) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, weights, {"format": "pt"})
    if is_made_at_load:
        storage = {"dtype" if format in FLOAT_FORMATS else "quantization": format}
        return LLM(folder, tensor_parallel_size=ranks, **storage, **options)
    if format == "uint4":
        quantized.awq(folder)
        return LLM(folder, **options)

    def encode(name, matrix):
        return hashed_blocks(name, matrix.shape, format)

    def plain_rope(writer):  # The converter's frequencies are PyTorch's, and may vary by CPU.
        writer.tensors[0].pop("rope_freqs.weight")

    return LLM(ggufs.convert(folder, folder / "model.gguf", encode, plain_rope), **options)


def digests(llm):
    with llm:
        logits = tiny.logits_of(llm, TOKENS)
        outputs = llm.generate(tiny.ids(TOKENS[:70]), SAMPLES)[0].outputs
    assert np.isfinite(logits).all() and len(set(logits.argmax(1))) > 3
    samples = [(each.token_ids, each.cumulative_logprob.hex()) for each in outputs]
    found = {"logits": logits.tobytes(), "samples": json.dumps(samples).encode()}
    return {key: hashlib.sha256(data).hexdigest()[:24] for key, data in found.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_the_recorded_ones(name, tmp_path):
    found, recorded = digests(load(tmp_path, *CASES[name])), json.loads(RECORD.read_text())
    if os.environ.get("FORERUN_RECORD") and name not in recorded:
        recorded[name] = found
        RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    assert found == recorded[name]


@pytest.mark.parametrize("name", [n for n, (_, _, ranks) in CASES.items() if ranks == 1])
@pytest.mark.sweep("llama3", "q4_0")
def test_the_same_bits_on_the_gpu(name, tmp_path):
    assert (
        digests(load(tmp_path, *CASES[name], **tiny.ON_GPU)) == json.loads(RECORD.read_text())[name]
    )
