"""Mistral: Llama with a sliding window."""

from collections.abc import Collection

from forerun.graph.ops import Graph
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.rope import rotary_angles
from forerun.settings import Settings

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def build(config: Settings, tensors: Collection[str]) -> Graph:
    model = Decoder.read(config, tensors)
    angles = rotary_angles(config, model.cache.head_dim)
    windows = layer_windows(config, [True] * model.cache.layers)
    return model.head(model.layers(model.embed(), angles, windows))
