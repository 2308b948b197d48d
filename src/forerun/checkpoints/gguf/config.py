"""From GGUF's metadata to the config that the same model has on Hugging Face."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from forerun.checkpoints.gguf import naming
from forerun.checkpoints.gguf.naming import ARCHITECTURES
from forerun.settings import Settings

UNSUPPORTED = (
    "expert_count",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_parallel_residual",
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "attention.temperature_scale",
    "rope.dimension_sections",
    "rope.scaling.yarn_log_multiplier",
)
GEMMA_27B_LAYERS = 62


def _size_of_all_layers(own: Settings, key: str, default: int | None = None) -> int:
    """A file may give it layer by layer."""
    sizes = own.get(key)
    if isinstance(sizes, list) and sizes and sizes.count(sizes[0]) == len(sizes):
        own = Settings({own.prefix + key: sizes[0]}, own.source, own.prefix)
    return own.size(key, default)


def config_of(
    metadata: Settings,
    tensors: Collection[str],
    vocabulary: int,
    divisors: Mapping[str, list[float]],
) -> Settings:
    """`divisors` has the values of those frequency tensors that the file holds."""
    name = metadata.choice("general.architecture", ARCHITECTURES, None)
    architecture, own = ARCHITECTURES[name], metadata.prefixed(f"{name}.")
    own.refuse(UNSUPPORTED)
    own.choice("attention.causal", [True], True)
    width, heads = own.size("embedding_length"), _size_of_all_layers(own, "attention.head_count")
    head_dim = own.size("attention.key_length", width // heads)
    own.choice("attention.value_length", [head_dim], head_dim)
    layers, window = own.size("block_count"), own.size("attention.sliding_window", 0, least=0)
    config = {
        "model_type": architecture.model_types[-1 if window else 0],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": _size_of_all_layers(own, "feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": _size_of_all_layers(own, "attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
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
    if name == "granite":
        own.choice("rope.scaling.finetuned", [True], True)  # Here, False means no RoPE at all.
        config["attention_multiplier"] = 1 / math.sqrt(head_dim)
    if name == "gemma3":
        if not window:  # Then no layer slides, but the family wants to be told of a window.
            config |= {
                "sliding_window": config["max_position_embeddings"],
                "sliding_window_pattern": 1,
            }
        # The file does not hold this, and llama.cpp tells it from the model's depth.
        config["query_pre_attn_scalar"] = width // heads if layers == GEMMA_27B_LAYERS else head_dim
        config["rope_local_base_freq"] = own.number("rope.freq_base_swa", 1e4)
    config |= {to: own.number(key) for key, to in architecture.numbers.items() if own.get(key)}
    return Settings(config, metadata.source)


def _rope_scaling(own: Settings, divisors: Mapping[str, list[float]]) -> dict[str, Any] | None:
    rope, context = own.prefixed("rope.scaling."), own.size("context_length")
    kind = rope.choice("type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = 1 if kind == "none" else rope.number("factor", own.get("rope.scale_linear") or 1)
    trained = {"original_max_position_embeddings": rope.size("original_context_length", context)}
    amplitude = rope.number("attn_factor", 1)
    if divisors or kind == "longrope":
        short, long = (
            divisors.get(naming.FREQUENCIES, divisors.get(name))
            for name in (naming.SHORT_FREQUENCIES, naming.LONG_FREQUENCIES)
        )
        if short is None or long is None:
            raise own.error("longrope needs the tensors rope_factors_short and rope_factors_long")
        if factor != 1 and kind != "longrope":
            raise own.error(f"{kind} scaling together with a tensor of divisors is not supported")
        lists = {"short_factor": short, "long_factor": long}
        return {"rope_type": "longrope", "attention_factor": amplitude, **lists, **trained}
    if kind == "yarn":
        extras = {key: rope.get(f"yarn_{key}") for key in ("beta_fast", "beta_slow")}
        extras["attention_factor"] = rope.get("yarn_attn_factor")
        return {"rope_type": kind, "factor": factor, "attn_factor": amplitude, **extras, **trained}
    rope.choice("attn_factor", [1], 1)
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def ending_tokens(metadata: Settings) -> list[int]:
    keyed = [metadata.get(f"tokenizer.ggml.{key}") for key in naming.ENDING_KEYS]
    tokens = metadata.get("tokenizer.ggml.tokens")
    texts = tokens if isinstance(tokens, list) else ()
    named = [token for token, text in enumerate(texts) if text in naming.ENDING_TOKENS]
    return list(dict.fromkeys(token for token in keyed + named if isinstance(token, int)))


def generation_config_of(metadata: Settings) -> dict[str, Any]:
    stored = {
        to: metadata.get(f"general.sampling.{key}") for key, to in naming.SAMPLING_KEYS.items()
    }
    # A float32 such as 0.699999988 stands for the 0.7 of the model's own config.
    return {k: float(f"{v:.6g}") if isinstance(v, float) else v for k, v in stored.items()}
