"""Builds Qwen3.5's text model, dense or with experts, in which most layers are recurrent."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.layout import Activation
from forerun.models import llama
from forerun.models.blocks import FULL, Decoder, layer_kinds, zero_centered_norm
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.models.keys import WITH_IMAGES
from forerun.models.recurrent import RECURRENT, GatedDeltaNet, ScanSizes
from forerun.models.rope import rotary_angles
from forerun.settings import Keys, ModelConfig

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
KEYS = Keys(
    llama.BIASED,
    WITH_IMAGES,
    EXPERT_KEYS,
    read=f"""{SCAN_KEYS} layer_types full_attention_interval output_gate_type moe_intermediate_size
    shared_expert_intermediate_size mrope_section vision_start_token_id vision_end_token_id
    mtp_use_dedicated_embeddings""",
    harmless="mtp_num_hidden_layers mamba_ssm_dtype use_qk_norm",
    only={"attn_output_gate": [True], "norm_topk_prob": [True], "decoder_sparse_step": [1]},
    unsupported="layer_scale linear_allow_neg_eigval mlp_only_layers",
)
GATES = {"silu": Activation.SILU, "swish": Activation.SILU, "sigmoid": Activation.SIGMOID}


def decoder(config: ModelConfig, tensors: Collection[str]) -> tuple[Decoder, Op, Experts | None]:
    """Returns the decoder, its rotary angles and any experts, which its MTP layer has too."""
    experts = None
    if config.get("num_experts"):
        width = config.size("shared_expert_intermediate_size")
        experts = Experts.read(config, 256, "moe_intermediate_size")
        experts = replace(experts, shared_width=width, gates_shared=True)
        config = config.changed(intermediate_size=width)
    model = llama.decoder(config, tensors)
    model = replace(model, norms_heads=True, normalization=zero_centered_norm, gates_attention=True)
    return model, rotary_angles(config, model.head_dim, may_be_partial=True), experts


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model, angles, experts = decoder(config, tensors)
    period = config.size("full_attention_interval", 4)
    usual = [RECURRENT if (layer + 1) % period else FULL for layer in range(model.num_layers)]
    kinds = layer_kinds(config, {RECURRENT: RECURRENT, FULL: FULL}, usual)
    mixer = GatedDeltaNet(
        ScanSizes.read(config, SCAN_KEYS),
        config.flag("heads_take_turns", False),
        GATES[config.choice("output_gate_type", GATES, "silu")],
    )
    mixers = {layer: mixer for layer, kind in enumerate(kinds) if kind == RECURRENT}
    return model.head(model.layers(model.embed(), angles, mlp=experts, mixers=mixers))
