"""Builds Granite: Llama with multipliers on the embedding, attention, residuals and logits."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.models import llama
from forerun.models.blocks import Block, require_full_attention, scaled
from forerun.models.rope import rotary_angles
from forerun.settings import Keys, ModelConfig

DEFAULTS = llama.DEFAULTS
KEYS = Keys(
    llama.BIASED,
    read="layer_types attention_multiplier embedding_multiplier residual_multiplier logits_scaling",
    unsupported="attention_sinks layer_rope_theta",
)


def build(
    config: ModelConfig,
    tensors: Collection[str],
    mlp: Block | None = None,
    mixers: Mapping[int, Block] | None = None,
    has_rope: bool = True,
) -> Graph:
    attention_scale = config.number("attention_multiplier", 1)
    model = replace(llama.decoder(config, tensors), attention_scale=attention_scale)
    if mixers is None:
        require_full_attention(config, model.num_layers)
    x = scaled(model.embed(), config.number("embedding_multiplier", 1))
    angles = rotary_angles(config, model.head_dim) if has_rope else None
    residuals = model.layers(x, angles, (), config.number("residual_multiplier", 1), mlp, mixers)
    return model.head(residuals, 1 / config.number("logits_scaling", 1))
