"""Builds Granite: Llama with multipliers on the embedding, attention, residuals and logits."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, llama
from forerun.models.answers import listed_calls
from forerun.models.blocks import Sublayer, require_full_attention, scaled
from forerun.models.family import Family
from forerun.models.rope import rotary_angles

DEFAULTS = llama.DEFAULTS
KEYS = Keys(
    llama.BIASED,
    read="layer_types attention_multiplier embedding_multiplier residual_multiplier logits_scaling",
    unsupported="attention_sinks layer_rope_theta",
)


def build(
    config: ModelConfig,
    tensors: Collection[str],
    mlp: Sublayer | None = None,
    mixers: Mapping[int, Sublayer] | None = None,
    has_rope: bool = True,
) -> Graph:
    model = replace(
        llama.decoder(config, tensors),
        attention_scale=config.number("attention_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
    )
    if mixers is None:
        require_full_attention(config, model.num_layers)
    x = scaled(model.embed(), config.number("embedding_multiplier", 1))
    angles = rotary_angles(config, model.head_dim) if has_rope else None
    residuals = model.layers(x, angles, mlp=mlp, mixers=mixers)
    return model.head(residuals, 1 / config.number("logits_scaling", 1))


def attention_scale(file: gguf.Stored) -> gguf.Values:
    """Returns the scale that llama.cpp takes for a file that states none."""
    return {"attention_multiplier": 1 / math.sqrt(file.config["head_dim"])} | file.config


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    file.own.choice("rope.scaling.finetuned", [True], True)  # Here, False means no RoPE at all.
    return attention_scale(file)


GGUF = llama.GGUF._replace(
    model_types=("granite",),
    expert_type=None,
    numbers={
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
    read=_from_gguf,
)

FAMILY = Family(
    {"GraniteForCausalLM": "granite"},
    build,
    KEYS,
    DEFAULTS,
    answer_formats={"<|tool_call|>": listed_calls("<|tool_call|>")},
    in_gguf={"granite": GGUF},
)
