"""GGUF files made with the `gguf` package alone, by llama.cpp's conventions."""

import json

import gguf
import numpy as np
import quantized
import tiny
from gguf import GGMLQuantizationType as Type

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"granitemoeshared": "granitemoe", "gpt_oss": "gpt-oss"}
# Where each block keeps its float16 scales.
SCALE_BYTES = {"q4_1": (0, 2), "q5_1": (0, 2), "q4_k": (0, 2), "q5_k": (0, 2), "q6_k": (208,)}
SCALE_BYTES |= {"q2_k": (80, 82), "q3_k": (108,), "tq2_0": (64,)}
# The `gguf` package cannot decode these. Each has its number, and the weight of each of its codes.
LOW_BIT_TYPES = {"q1_0": (41, [-1, 1]), "q2_0": (42, [-1, 0, 1, 2])}
BLOCK_SIZES = gguf.GGML_QUANT_SIZES | {42: (64, 18)}


def type_of(name):
    return LOW_BIT_TYPES[name][0] if name in LOW_BIT_TYPES else Type[name.upper()]


def dequantize(data, name):
    if name not in LOW_BIT_TYPES:
        return gguf.dequantize(data, type_of(name))
    blocks, levels = data.reshape(-1, 18), np.float32(LOW_BIT_TYPES[name][1])
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    codes = bits if name == "q1_0" else bits[:, ::2] + 2 * bits[:, 1::2]
    return (levels[codes] * blocks[:, :2].copy().view(np.float16)).reshape(*data.shape[:-1], -1)


def set_iq1_m_scales(blocks, halves):
    """Its scale is the top nibbles of its last four pairs of bytes."""
    nibbles = halves.view(np.uint16) >> np.uint16([0, 4, 8, 12]) & 15
    blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4


def random_blocks(name, shape, seed=0, is_uniform=False):
    """Every code and factor at random, with scales that keep a product near 1: [row, byte].

    If it `is_uniform`, each row repeats the byte that is its number.
    """
    (values, size), rng = BLOCK_SIZES[type_of(name)], np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (shape[0], shape[1] // values, size), np.uint8)
    if is_uniform:
        blocks[:] = np.arange(shape[0])[:, None, None] % 256
    if name == "mxfp4":
        blocks[..., 0] = 126 - np.log2(shape[1]) // 2 - blocks[..., 0] % 3
        return blocks.reshape(shape[0], -1)
    if name == "nvfp4":
        blocks[..., :4] %= 16
        return blocks.reshape(shape[0], -1)
    scales = rng.uniform(-1, 1, (2, *blocks.shape[:2], 1))

    def with_scales(gain):
        if name == "iq1_m":
            set_iq1_m_scales(blocks, (scales[0] * gain).astype(np.float16))
            return blocks.reshape(shape[0], -1)
        for first, each in zip(SCALE_BYTES.get(name, (0,)), scales * gain, strict=False):
            blocks[..., first : first + 2] = each.astype(np.float16).view(np.uint8)
        return blocks.reshape(shape[0], -1)

    return with_scales(1 / dequantize(with_scales(1), name).std() / shape[1] ** 0.5)


def add_tokenizer(writer, folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3, 3] + [1] * (len(tokens) - 2))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(tiny.BOS)
    writer.add_eos_token_id(tiny.EOS)
    writer.add_add_bos_token(True)
    writer.add_chat_template(tiny.TEMPLATE)


def rename_last_token(writer, text, kind=gguf.TokenType.NORMAL):
    tokens, kinds, merges = (
        writer.kv_data[0][f"tokenizer.ggml.{key}"].value
        for key in ("tokens", "token_type", "merges")
    )
    merges[:] = [merge for merge in merges if merge.replace(" ", "") != tokens[-1]]
    tokens[-1], kinds[-1] = text, int(kind)


def add_rope(writer, model, rope):
    config, kind = model.config, rope["rope_type"]
    width = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(width)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, width, 2) / width)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for regime in ("long", "short"):
            divisors = np.array(rope[f"{regime}_factor"], np.float32)
            writer.add_tensor(f"rope_factors_{regime}.weight", divisors)


def add_settings(writer, model):
    config = model.config
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    add_rope(writer, model, config.rope_parameters.get("full_attention", config.rope_parameters))
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
        if writer.arch.startswith("qwen"):
            writer.add_sliding_window_pattern(["sliding" in kind for kind in config.layer_types])
    if getattr(config, "num_experts_per_tok", None):
        writer.add_expert_count(getattr(config, "num_local_experts", None) or config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        width = getattr(config, "moe_intermediate_size", config.intermediate_size)
        writer.add_expert_feed_forward_length(width)
    for key in ("shared_intermediate_size", "shared_expert_intermediate_size"):
        if getattr(config, key, None):
            writer.add_expert_shared_feed_forward_length(getattr(config, key))
    if writer.arch.startswith("granite"):
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def tensors_of(model, arch):
    """Yields each tensor under GGUF's name, with gate and up apart."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    for theirs, parameter in model.named_parameters():
        values, layer = parameter.detach().numpy(), f"blk.{[*theirs.split('.'), ''][2]}"
        ending = "bias" if theirs.endswith("bias") else "weight"
        if ".experts." in theirs or "shared_mlp" in theirs:
            group = "exps" if ".experts." in theirs else "shexp"
            if arch == "gpt-oss":
                values = values.swapaxes(1, 2) if values.ndim == 3 else values
                halves = values[:, ::2], values[:, 1::2]
            else:
                halves = np.array_split(values, 2, axis=-2)
            is_down = "down" in theirs or "output" in theirs
            for part, own in (
                [("down", values)] if is_down else zip(("gate", "up"), halves, strict=True)
            ):
                yield f"{layer}.ffn_{part}_{group}.{ending}", np.ascontiguousarray(own)
        elif ".router." in theirs or "mlp.gate." in theirs:
            yield f"{layer}.ffn_gate_inp.{ending}", values
        elif theirs.endswith("sinks"):
            yield f"{layer}.attn_sinks.weight", values
        elif arch == "qwen3moe" and ".mlp." in theirs:  # llama.cpp has no dense layers there.
            yield f"{layer}.ffn_{theirs.split('.')[-2].removesuffix('_proj')}.weight", values
        else:
            yield names.get_name(theirs, (".weight", ".bias")), values


def convert(folder, path, encode=None, edit=None, arch=None, interleaves=False, **splitting):
    """`encode(name, matrix)` gives (data, type). `edit(writer)` sees it before it is written."""
    model = tiny.reference_model(folder)
    config = model.config
    arch = arch or ARCHITECTURES.get(config.model_type, config.model_type.replace("_", ""))
    interleaves |= arch.startswith(("llama", "granite"))
    writer = gguf.GGUFWriter(path, arch, **splitting)
    add_settings(writer, model)
    add_tokenizer(writer, folder)
    for name, values in tensors_of(model, arch):
        if interleaves and ("attn_q" in name or "attn_k" in name):
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if arch in ("gemma2", "gemma3") and "norm" in name:
            values = values + 1
        data, kind = values, None
        if encode and values.ndim > 1 and name.endswith("weight") and "gate_inp" not in name:
            data, kind = encode(name, values.reshape(-1, values.shape[-1]))
            data = data.reshape(*values.shape[:-1], -1)
        _add_tensor(writer, name, data, kind)
    if edit:
        edit(writer)
    return _written(writer, path)


def _add_tensor(writer, name, data, kind):
    if kind not in (41, 42):
        return writer.add_tensor(name, data, raw_dtype=kind)
    # The writer would work out the shape of unsigned bytes by itself, and lacks these types.
    values, size = BLOCK_SIZES[kind]
    shape = *data.shape[:-1], data.shape[-1] // size * values
    return writer.add_tensor(name, data.view(np.int8), shape, kind)


def _written(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents(path):
    """A float file's keys and tensors."""
    reader = gguf.GGUFReader(path)
    keys = {k: field.contents() for k, field in reader.fields.items() if not k.startswith("GGUF.")}
    return keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def write(path, keys, tensors):
    """A key whose value is None is left out. A tensor may be a pair of data and its type."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            is_wide = key.endswith("layer_multipliers")
            of_items = gguf.GGUFValueType.UINT64 if is_wide else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), of_items)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        _add_tensor(writer, name, data, kind)
    return _written(writer, path)


def with_random_blocks(folder, name, **settings):
    def encode(tensor, matrix):
        return random_blocks(name, matrix.shape, sum(tensor.encode())), type_of(name)

    if name == "uint4":  # GGUF has no such type.
        quantized.awq(tiny.make_checkpoint(folder / "awq", **tiny.ROUND_SIZES | settings))
        return folder / "awq"
    tiny.make_checkpoint(folder, **tiny.ROUND_SIZES | settings)
    return convert(folder, folder / "model.gguf", encode)
