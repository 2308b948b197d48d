"""Builds Phi-3 and Phi-4, with stacked projections, partial rotary embeddings and a window."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.rope import rotary_angles
from forerun.settings import ModelConfig

DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    config.refuse(["attention_bias", "mlp_bias", "lm_head_bias"])
    model = replace(Decoder.read(config, tensors), is_stacked=True)
    angles = rotary_angles(config, model.head_dim, may_be_partial=True)
    windows = layer_windows(config, [True] * model.num_layers)
    return model.head(model.layers(model.embed(), angles, windows))
