"""Builds Mixtral, which is Mistral with a mixture of experts in place of each MLP."""

from collections.abc import Collection

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.experts import EXPERT_KEYS, MLX_NAMES, NUMBERED_NAMES, Experts
from forerun.models.family import Family, Naming
from forerun.models.keys import DECODER
from forerun.models.rope import rotary_angles

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
KEYS = Keys(DECODER, EXPERT_KEYS, read="sliding_window layer_types")


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model, experts = Decoder.read(config, tensors), Experts.read(config, 8, "intermediate_size")
    angles = rotary_angles(config, model.head_dim)
    windows = layer_windows(config, [True] * model.num_layers)
    return model.head(model.layers(model.embed(), angles, windows, mlp=experts))


NAMING = Naming({r"\.block_sparse_moe\.": ".mlp."} | NUMBERED_NAMES | MLX_NAMES)

FAMILY = Family({"MixtralForCausalLM": "mixtral"}, build, KEYS, DEFAULTS, NAMING)
