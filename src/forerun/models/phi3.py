"""Builds Phi-3 and Phi-4, with stacked projections, partial rotary embeddings and a window."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.keys import DECODER
from forerun.models.rope import rotary_angles
from forerun.settings import Keys, ModelConfig

DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
KEYS = Keys(
    DECODER,
    read="sliding_window layer_types",
    harmless="resid_pdrop embd_pdrop",
    only={"full_attn_mod": [1], "interpolate_factor": [1]},
    unsupported="attention_bias mlp_bias lm_head_bias",
)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = replace(Decoder.read(config, tensors), is_stacked=True)
    angles = rotary_angles(config, model.head_dim, may_be_partial=True)
    windows = layer_windows(config, [True] * model.num_layers)
    return model.head(model.layers(model.embed(), angles, windows))
