"""Builds Granite 4, in which most layers may be Mamba-2, and experts may join each MLP."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.models import granite, granite_moe
from forerun.models.blocks import FULL, layer_kinds
from forerun.models.experts import Experts
from forerun.models.recurrent import RECURRENT, Mamba2, ScanSizes, step_limits
from forerun.settings import Keys, ModelConfig

DEFAULTS = granite.DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
}
KINDS = {"mamba": RECURRENT, RECURRENT: RECURRENT, "attention": FULL, FULL: FULL}
SCAN_KEYS = "mamba_n_heads mamba_n_groups mamba_d_head mamba_d_state mamba_d_conv"
KEYS = Keys(
    granite_moe.KEYS,
    read=f"""{SCAN_KEYS} mamba_expand mamba_proj_bias mamba_conv_bias time_step_limit
    position_embedding_type layers_block_type""",
    harmless="mamba_chunk_size",
    only={"normalization_function": ["rmsnorm"]},
)


def mamba(config: ModelConfig) -> Mamba2:
    config.choice("hidden_act", ["silu"], "silu")
    if config.get("mamba_d_head", "auto") == "auto":
        width = int(config.number("mamba_expand", 2) * config.size("hidden_size"))
        config = config.changed(mamba_d_head=width // config.size("mamba_n_heads"))
    biases = config.flag("mamba_proj_bias", False), config.flag("mamba_conv_bias", True)
    return Mamba2(ScanSizes.read(config, SCAN_KEYS), *biases, step_limits(config))


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    key = "layers_block_type" if config.get("layers_block_type") else "layer_types"
    usual = [RECURRENT] * config.size("num_hidden_layers", most=4096)
    kinds = layer_kinds(config, KINDS, usual, key)
    mixers = {layer: mamba(config) for layer, kind in enumerate(kinds) if kind == RECURRENT}
    width, experts = config.size("shared_intermediate_size", least=0), None
    if config.get("num_local_experts"):
        experts = replace(Experts.read(config, 8, "intermediate_size"), shared_width=width)
    else:
        config = config.changed(intermediate_size=width)
    has_rope = config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    return granite.build(config, tensors, experts, mixers, has_rope)
