"""Makes the checkpoints whose bits are recorded.

The weights come from a hash by integer arithmetic, since a library's random floats may vary by CPU.
"""

import hashlib

import ggufs
import numpy as np
import quantized
import safetensors.numpy
import tiny

from forerun.quantization.formats import FLOAT_FORMATS, FORMATS, QUANTIZATIONS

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
# These have arithmetic in their kernels that no other family reaches.
RARE = {
    "gemma2": {"kind": "gemma2", "sliding_window": 19, "attn_logit_softcapping": 0.5},
    "ministral3": {
        "kind": "ministral3",
        "rope_parameters": tiny.YARN["rope_parameters"] | {"llama_4_scaling_beta": 0.4},
    },
}
CASES |= {f"{family} q8_0": (family, "q8_0", 1) for family in RARE}


def hashed_bytes(name, count):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8)


def hashed_values(name, shape, family):
    """Multiples of 2 ** -17 below 1/4, or that far from 1 for a norm's weight."""
    integers = hashed_bytes(name, 2 * int(np.prod(shape))).view("<i2").reshape(shape)
    return np.float32(integers / 2**17 + ("norm" in name and family not in ("gemma2", "gemma3")))


def hashed_blocks(name, shape, format):
    kind = ggufs.type_of(format)
    values, size = ggufs.BLOCK_SIZES[kind]
    blocks = hashed_bytes(name, shape[0] * shape[1] // values * size).reshape(-1, size).copy()
    if format == "mxfp4":
        blocks[:, 0] = blocks[:, 0] % 4 + 119
        return blocks.reshape(shape[0], -1), kind
    if format == "nvfp4":
        blocks[:, :4] %= 16
        return blocks.reshape(shape[0], -1), kind
    if format == "iq1_m":
        ggufs.set_iq1_m_scales(blocks, blocks[:, :2].copy().view("<u2") & 0x83FF | 0x1C00)
        return blocks.reshape(shape[0], -1), kind
    exponents = {"q2_k": 0x1C, "q3_k": 0x18, "iq4_nl": 0x14, "iq4_xs": 0x04}
    exponents |= {"iq1_s": 0x1C, "q1_0": 0x24, "q2_0": 0x24}
    exponent = exponents.get(format, 0x04 if "k" in format else 0x14 if "iq" in format else 0x1C)
    for first in ggufs.SCALE_BYTES.get(format, (0,)):  # A small scale, with any sign and fraction.
        blocks[:, first + 1] = blocks[:, first + 1] & 0x83 | exponent
    return blocks.reshape(shape[0], -1), kind


def make(folder, family, format, ranks):
    """Writes a case's checkpoint, and returns the arguments that load it."""
    is_made_at_load = format in (*FLOAT_FORMATS, *QUANTIZATIONS)
    sizes = {} if is_made_at_load else tiny.ROUND_SIZES
    settings = (tiny.ALL_FAMILIES | RARE)[family] | sizes
    weights = tiny.make_checkpoint(folder, **settings) / "model.safetensors"
    shapes = {name: each.shape for name, each in safetensors.numpy.load_file(weights).items()}
    tensors = {name: hashed_values(name, shape, family) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, weights, {"format": "pt"})
    if is_made_at_load:
        storage = {"dtype" if format in FLOAT_FORMATS else "quantization": format}
        return {"model": folder, "tensor_parallel_size": ranks, **storage}
    if format == "uint4":
        quantized.awq(folder)
        return {"model": folder}

    def encode(name, matrix):
        return hashed_blocks(name, matrix.shape, format)

    def plain_rope(writer):  # The converter's frequencies are PyTorch's, and may vary by CPU.
        writer.tensors[0].pop("rope_freqs.weight")

    return {"model": ggufs.convert(folder, folder / "model.gguf", encode, plain_rope)}
