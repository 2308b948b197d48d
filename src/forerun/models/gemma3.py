"""Builds Gemma 3's text model, with norms after blocks too, and local layers among global ones."""

import math
from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.graph.ops.elementwise import Add
from forerun.models.blocks import FULL, SLIDING, Decoder, layer_windows, scaled, zero_centered_norm
from forerun.models.keys import DECODER, WITH_IMAGES
from forerun.models.rope import rope_of_kind, rotary_angles
from forerun.settings import Keys, ModelConfig

# The multimodal checkpoints' configs leave out even sizes.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "context_includes_scaling": True,
}
KEYS = Keys(
    DECODER,
    WITH_IMAGES,
    read="""attention_bias hidden_activation query_pre_attn_scalar sliding_window layer_types
    sliding_window_pattern rope_local_base_freq""",
    harmless="mm_tokens_per_image boi_token_index eoi_token_index image_token_index",
)


def rope_settings(config: ModelConfig, kind: str) -> ModelConfig:
    """Returns the config as the layers of one kind see it."""
    values = {**config.values, "rope_parameters": rope_of_kind(config, kind)}
    if kind == SLIDING:
        values |= {"rope_scaling": None, "rope_theta": config.number("rope_local_base_freq", 1e4)}
    return ModelConfig(values, config.source)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    bias = config.flag("attention_bias", False)
    model = replace(
        Decoder.read(config, tensors, "hidden_activation"),
        attention_scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
        qkv_bias=bias,
        output_bias=bias,
        norms_heads=True,
        normalization=zero_centered_norm,
    )
    local, wide = (
        rotary_angles(rope_settings(config, kind), model.head_dim) for kind in (SLIDING, FULL)
    )
    period = config.size("sliding_window_pattern", 6)
    slides = [(layer + 1) % period > 0 for layer in range(model.num_layers)]
    config.size("sliding_window")  # Without one, local layers could not be told from the others.
    x = scaled(model.embed(), math.sqrt(model.width))
    residuals = [x]
    for layer, window in enumerate(layer_windows(config, slides)):
        name = f"model.layers.{layer}"
        normed = model.norm(x, f"{name}.input_layernorm")
        attended = model.attention(normed, layer, local if window else wide, window)
        x = Add(x, model.norm(attended, f"{name}.post_attention_layernorm"))
        mixed = model.mlp(model.norm(x, f"{name}.pre_feedforward_layernorm"), layer)
        x = Add(x, model.norm(mixed, f"{name}.post_feedforward_layernorm"))
        residuals.append(x)
    return model.head(residuals)
