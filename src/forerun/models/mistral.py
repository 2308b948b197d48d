"""Builds Mistral, which is Llama with a sliding window."""

from collections.abc import Collection

from forerun.graph.graph import Graph
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.keys import DECODER
from forerun.models.rope import rotary_angles
from forerun.settings import Keys, ModelConfig

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
KEYS = Keys(
    DECODER,
    read="sliding_window layer_types",
    unsupported="attention_bias mlp_bias bias qkv_bias llama_4_scaling ada_rms_norm_t_cond",
)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = Decoder.read(config, tensors)
    angles = rotary_angles(config, model.head_dim)
    windows = layer_windows(config, [True] * model.num_layers)
    return model.head(model.layers(model.embed(), angles, windows))
