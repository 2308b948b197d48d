"""Translates GGUF's metadata into the config that the same model has on Hugging Face."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from forerun.checkpoints.gguf import naming
from forerun.checkpoints.gguf.generation import ending_tokens
from forerun.checkpoints.gguf.keys import check_keys
from forerun.model_config import ModelConfig
from forerun.models import GGUF_ARCHITECTURES
from forerun.models.gguf import EXPERT_WIDTH, FREQUENCIES, Architecture, Stored, size_of_layers

RANKING = 4  # as a value of pooling_type


def config_of(
    metadata: ModelConfig,
    tensors: Collection[str],
    vocabulary: int,
    divisors: Mapping[str, list[float]],
) -> ModelConfig:
    """Builds the config. `divisors` has the values of the frequency tensors in the file."""
    name = metadata.choice("general.architecture", GGUF_ARCHITECTURES, None)
    architecture, own = GGUF_ARCHITECTURES[name], metadata.prefixed(f"{name}.")
    is_causal = not architecture.is_encoder
    signs = own.get("pooling_type") == RANKING, "cls.output.weight" in tensors
    has_verdicts = all(signs) and own.get("classifier.output_labels") == ["yes", "no"]
    if is_causal and any(signs) and not (has_verdicts and "score" in architecture.tensors):
        raise own.error(
            f"it is a reranker or a classifier that is built on {name}. From GGUF, only those that "
            "are built on BERT are supported, and Qwen3-Reranker with its rows for yes and no."
        )
    check_keys(metadata, name)
    own.choice("attention.causal", [is_causal], is_causal)
    width, heads = own.size("embedding_length"), size_of_layers(own, "attention.head_count")
    head_dim = own.size("attention.key_length", width // heads)
    if "attention.value_length" not in architecture.read_keys.split():
        own.choice("attention.value_length", [head_dim], head_dim)
    layers = own.size("block_count") - own.size("nextn_predict_layers", 0, least=0)
    window = own.size("attention.sliding_window", 0, least=0)
    of_layer_norm = own.get("attention.layer_norm_epsilon")
    epsilon = own.number("attention.layer_norm_rms_epsilon", of_layer_norm)
    config: dict[str, Any] = {
        "model_type": architecture.model_types[-1 if window else 0],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": size_of_layers(own, "feed_forward_length", own.get(EXPERT_WIDTH)),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": size_of_layers(own, "attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": epsilon,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(each.endswith(".attn_q.bias") for each in tensors),
        "qkv_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": any(each.endswith(".ffn_down.bias") for each in tensors),
        "sliding_window": window or None,
        "use_sliding_window": bool(window),
        "max_window_layers": 0,
        "max_position_embeddings": own.size("context_length"),
        "original_max_position_embeddings": None,
        "context_includes_scaling": True,
        "partial_rotary_factor": own.size("rope.dimension_count", head_dim) / head_dim,
        "rope_theta": own.number("rope.freq_base", 1e4),
        "rope_scaling": _rope_scaling(own, divisors),
        "eos_token_id": ending_tokens(metadata),
    }
    pattern = own.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        config["layer_types"] = ["sliding_attention" if s else "full_attention" for s in pattern]
    elif pattern is not None:
        config["sliding_window_pattern"] = own.size("attention.sliding_window_pattern")
    if own.get("expert_count"):
        config |= _experts(own, architecture, tensors)
    config |= {to: own.number(key) for key, to in architecture.numbers.items() if own.get(key)}
    config |= {to: own.size(key) for key, to in architecture.sizes.items() if own.get(key)}
    config |= architecture.read(Stored(own, tensors, divisors, config))
    return ModelConfig(config | dict(architecture.settings), metadata.source)


def _experts(
    own: ModelConfig, architecture: Architecture, tensors: Collection[str]
) -> dict[str, Any]:
    """Returns the config's values for a mixture of experts."""
    if not architecture.expert_type:
        own.refuse(["expert_count"])
    layers, sizes = range(own.size("block_count")), architecture.expert_sizes
    return {
        "model_type": architecture.expert_type,
        **dict.fromkeys(("num_experts", "num_local_experts"), own.size("expert_count")),
        "num_experts_per_tok": own.size("expert_used_count"),
        "mlp_only_layers": [layer for layer in layers if f"blk.{layer}.ffn_up.weight" in tensors],
        **{to: size_of_layers(own, key) for key, to in sizes.items() if own.get(key)},
    }


def _rope_scaling(own: ModelConfig, divisors: Mapping[str, list[float]]) -> dict[str, Any] | None:
    rope, context = own.prefixed("rope.scaling."), own.size("context_length")
    kind = rope.choice("type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = 1 if kind == "none" else rope.number("factor", own.get("rope.scale_linear") or 1)
    trained = {"original_max_position_embeddings": rope.size("original_context_length", context)}
    amplitude = rope.number("attn_factor", 1)
    if divisors or kind == "longrope":
        names = naming.SHORT_FREQUENCIES, naming.LONG_FREQUENCIES
        short, long = (divisors.get(FREQUENCIES, divisors.get(name)) for name in names)
        if short is None or long is None:
            raise own.error("longrope needs the tensors rope_factors_short and rope_factors_long")
        if factor != 1 and kind != "longrope":
            raise own.error(f"{kind} scaling together with a tensor of divisors is not supported")
        lists = {"short_factor": short, "long_factor": long}
        return {"rope_type": "longrope", "attention_factor": amplitude, **lists, **trained}
    if kind == "yarn":
        extras = {key: rope.get(f"yarn_{key}") for key in ("beta_fast", "beta_slow")}
        if rope.get("yarn_truncate") is not None:
            extras["truncate"] = rope.flag("yarn_truncate", True)
        extras["attention_factor"] = _yarn_amplitude(rope, factor)
        return {"rope_type": kind, "factor": factor, "attn_factor": amplitude, **extras, **trained}
    rope.choice("attn_factor", [1], 1)
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn_amplitude(rope: ModelConfig, factor: float) -> float | None:
    """Returns the amplitude that `yarn_attn_factor` stands for, if the file has that key.

    llama.cpp's converter stores either the amplitude or a multiplier of YaRN's own gain there.
    Configs use the multiplier to cancel that gain, so a value that does so is read as one.
    """
    if rope.get("yarn_attn_factor") is None:
        return None
    value, gain = rope.number("yarn_attn_factor"), 1 + 0.1 * math.log(max(factor, 1))
    return value * gain if math.isclose(value * gain, 1, rel_tol=0.005) else value
