"""Builds LFM2, dense or with experts, in which most layers are short convolutions."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.layout import MAX_TAPS
from forerun.models.blocks import (
    FULL,
    Decoder,
    layer_kinds,
)
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.models.keys import DECODER
from forerun.models.recurrent import RECURRENT, ShortConvolution
from forerun.models.rope import rotary_angles
from forerun.settings import Keys, ModelConfig

DEFAULTS = {
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1792,
}
KEYS = Keys(
    DECODER,
    EXPERT_KEYS,
    read="""norm_eps tie_embedding layer_types full_attn_idxs conv_L_cache conv_bias block_ff_dim
    block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of moe_intermediate_size
    num_dense_layers use_expert_bias norm_topk_prob routed_scaling_factor n_group""",
    harmless="block_dim conv_dim block_norm_eps",  # These repeat other keys.
    only={"block_use_swiglu": [True], "use_pos_enc": [True]},
)


def mlp_width(config: ModelConfig) -> int:
    width = config.size("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", not config.get("num_experts")):
        return width
    width = int(2 * width / 3)
    if config.values.get("block_ffn_dim_multiplier", 1) is None:
        return width
    width = int(width * config.number("block_ffn_dim_multiplier", 1))
    return width + -width % config.size("block_multiple_of", 256)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    usual = config.changed(
        intermediate_size=mlp_width(config),
        rms_norm_eps=config.number("norm_eps", 1e-5),
        tie_word_embeddings=config.get("tie_embedding", config.get("tie_word_embeddings")),
    )
    model = replace(Decoder.read(usual, tensors), norms_heads=True)
    layers, listed = range(model.num_layers), config.get("full_attn_idxs")
    default = ["conv" if isinstance(listed, list) and n not in listed else FULL for n in layers]
    kinds = layer_kinds(config, {"conv": RECURRENT, FULL: FULL}, default)
    taps = config.size("conv_L_cache", 3, most=MAX_TAPS)
    mixer = ShortConvolution(taps, config.flag("conv_bias", False))
    experts = None
    if config.get("num_experts"):
        experts = Experts.read(config, 32, "moe_intermediate_size")
        experts = experts.with_sigmoids(config, 1e-6, config.flag("use_expert_bias", True))
        dense = layers[: config.size("num_dense_layers", 2, least=0)]
        experts = replace(experts, dense_layers=frozenset(dense))
    mixers = {layer: mixer for layer, kind in enumerate(kinds) if kind == RECURRENT}
    angles = rotary_angles(config, model.head_dim)
    return model.head(model.layers(model.embed(), angles, mlp=experts, mixers=mixers))
