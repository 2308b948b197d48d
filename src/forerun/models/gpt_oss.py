"""Builds gpt-oss: experts with a clamped gate, attention sinks, and a window in even layers."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.models import llama
from forerun.models.blocks import layer_windows
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.models.rope import rotary_angles
from forerun.settings import Keys, ModelConfig

DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
KEYS = Keys(
    llama.BIASED,
    EXPERT_KEYS,
    read="sliding_window layer_types swiglu_limit",
    harmless="experts_per_token",  # It repeats num_experts_per_tok.
    only={"swiglu_alpha": [1.702]},
)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = replace(llama.decoder(config, tensors), has_sinks=True)
    experts = Experts.read(config, 128, "intermediate_size")
    experts = replace(experts, has_bias=True, limit=config.number("swiglu_limit", 7))
    angles = rotary_angles(config, model.head_dim)
    windows = layer_windows(config, [layer % 2 == 0 for layer in range(model.num_layers)])
    return model.head(model.layers(model.embed(), angles, windows, mlp=experts))
