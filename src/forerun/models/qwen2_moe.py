"""Builds Qwen1.5-MoE and Qwen2-MoE, whose experts have a gated shared one beside them."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, qwen2, qwen3_moe
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.experts import MLX_NAMES
from forerun.models.family import Family, Naming
from forerun.models.rope import rotary_angles

DEFAULTS = qwen2.DEFAULTS | {
    "num_key_value_heads": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}
KEYS = Keys(qwen2.KEYS, qwen3_moe.ROUTING_KEYS, read="qkv_bias shared_expert_intermediate_size")


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = replace(Decoder.read(config, tensors), qkv_bias=config.flag("qkv_bias", True))
    shared_width = config.size("shared_expert_intermediate_size")
    experts = qwen3_moe.experts_of(config, 60)
    experts = replace(experts, shared_width=shared_width, gates_shared=True)
    slides = config.flag("use_sliding_window", False)
    end = config.size("max_window_layers", least=0) if slides else 0
    windows = layer_windows(config, [n % 2 == 0 and n < end for n in range(model.num_layers)])
    angles = rotary_angles(config, model.head_dim)
    return model.head(model.layers(model.embed(), angles, windows, mlp=experts))


GGUF = gguf.Architecture(
    ("qwen2_moe",),
    "qwen2_moe",
    expert_sizes=qwen3_moe.EXPERT_SIZES,
    fixed={"expert_weights_norm": (False,)},
)

FAMILY = Family(
    {"Qwen2MoeForCausalLM": "qwen2_moe"},
    build,
    KEYS,
    DEFAULTS,
    Naming(MLX_NAMES),
    in_gguf={"qwen2moe": GGUF},
)
