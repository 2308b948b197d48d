"""Builds Qwen3.5's text model, dense or with experts, in which most layers are recurrent."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.models import llama
from forerun.models.blocks import FULL, Decoder, layer_kinds
from forerun.models.experts import Experts
from forerun.models.recurrent import RECURRENT, GatedDeltaNet, ScanSizes
from forerun.models.rope import rotary_angles
from forerun.settings import ModelConfig

DEFAULTS = {
    "max_position_embeddings": 32768,
    "ignores_mrope": True,  # For text, the three axes of its RoPE all have the token's position.
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SCAN_KEYS = """linear_num_value_heads linear_num_key_heads linear_value_head_dim linear_key_head_dim
linear_conv_kernel_dim"""


def decoder(config: ModelConfig, tensors: Collection[str]) -> tuple[Decoder, Op, Experts | None]:
    """Returns the decoder, its rotary angles and any experts, which its MTP layer has too."""
    experts = None
    if config.get("num_experts"):
        width = config.size("shared_expert_intermediate_size")
        experts = Experts.read(config, 256, "moe_intermediate_size")
        experts = replace(experts, shared_width=width, gates_shared=True)
        config = config.changed(intermediate_size=width)
    config.choice("attn_output_gate", [True], True)
    model = llama.decoder(config, tensors)
    model = replace(model, norms_heads=True, zero_centered_norms=True, gates_attention=True)
    return model, rotary_angles(config, model.head_dim, may_be_partial=True), experts


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model, angles, experts = decoder(config, tensors)
    period = config.size("full_attention_interval", 4)
    usual = [RECURRENT if (layer + 1) % period else FULL for layer in range(model.num_layers)]
    kinds = layer_kinds(config, {RECURRENT: RECURRENT, FULL: FULL}, usual)
    mixer = GatedDeltaNet(ScanSizes.read(config, SCAN_KEYS), config.flag("heads_take_turns", False))
    mixers = {layer: mixer for layer, kind in enumerate(kinds) if kind == RECURRENT}
    return model.head(model.layers(model.embed(), angles, mlp=experts, mixers=mixers))
