"""Builds Nemotron-H, in which a layer is just one of Mamba-2, attention, an MLP and experts."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.graph.ops.elementwise import Add
from forerun.models.blocks import FULL, Block, Decoder, layer_kinds
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.models.keys import DECODER
from forerun.models.recurrent import RECURRENT, Mamba2, ScanSizes, step_limits
from forerun.settings import Keys, ModelConfig

DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mlp_hidden_act": "relu2",
    "mamba_num_heads": 128,
    "n_groups": 8,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "num_experts_per_tok": 2,
}
KINDS = {"mamba": "M", RECURRENT: "M", "attention": "*", FULL: "*", "mlp": "-", "moe": "E"}
SCAN_KEYS = "mamba_num_heads n_groups mamba_head_dim ssm_state_size conv_kernel"
# As in transformers, each of these other names comes before the usual one.
ALIASES = {
    "layers_block_type": "layer_types",
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}
KEYS = Keys(
    DECODER,
    EXPERT_KEYS,
    read=f"""{SCAN_KEYS} {" ".join([*ALIASES, *ALIASES.values()])} hybrid_override_pattern
    mamba_hidden_act use_bias mlp_hidden_act mlp_bias layer_norm_epsilon attention_head_dim
    sliding_window moe_intermediate_size moe_shared_expert_intermediate_size moe_latent_size n_group
    norm_topk_prob routed_scaling_factor mtp_hybrid_override_pattern mtp_layers_block_type""",
    # These set the first weights or choose kernels, or the tensors' shapes say the same.
    harmless="""time_step_min time_step_max time_step_floor mamba_dt_min mamba_dt_max
    mamba_dt_init_floor rescale_prenorm_residual hidden_dropout residual_in_fp32 use_mamba_kernels
    chunk_size mamba_chunk_size mamba_ssm_cache_dtype moe_shared_expert_overlap num_logits_to_keep
    expand mamba_expand mamba_proj_bias n_shared_experts topk_group norm_eps
    num_nextn_predict_layers""",
    unsupported="attention_bias block_configs",
)


def _usual_names(config: ModelConfig) -> ModelConfig:
    values = {key: config.get(alias, config.get(key)) for key, alias in ALIASES.items()}
    return config.changed(**values)


def pattern_of(config: ModelConfig) -> str:
    """Returns a letter for each layer, as in hybrid_override_pattern."""
    config = _usual_names(config)
    if isinstance(names := config.get("layers_block_type"), list):
        return "".join(layer_kinds(config, KINDS, names, "layers_block_type"))
    pattern = config.text("hybrid_override_pattern")
    if others := set(pattern) - set(KINDS.values()):
        raise config.error(f"hybrid_override_pattern has {min(others)!r}, which is not supported")
    return pattern


def block_of(config: ModelConfig, kind: str) -> Block:
    if kind == "M":
        config = _usual_names(config)
        config.choice("mamba_hidden_act", ["silu"], "silu")
        biases = config.flag("use_bias", False), config.flag("use_conv_bias", True)
        return Mamba2(ScanSizes.read(config, SCAN_KEYS), *biases, step_limits(config))
    if kind == "E":
        config.refuse(["mlp_bias"])
        return replace(
            Experts.read(config, 8, "moe_intermediate_size").with_sigmoids(config, 1e-20, True),
            shared_width=config.size("moe_shared_expert_intermediate_size"),
            latent_width=config.size("moe_latent_size", 0, least=0),
        )
    return (
        Decoder.mlp if kind == "-" else lambda model, x, layer: model.attention(x, layer, None, 0)
    )


def decoder(config: ModelConfig, tensors: Collection[str]) -> Decoder:
    config.refuse(["sliding_window"])
    usual = config.changed(
        num_hidden_layers=len(pattern_of(config)),
        rms_norm_eps=config.number("layer_norm_epsilon", 1e-5),
        head_dim=config.get("attention_head_dim", config.get("head_dim")),
    )
    model = Decoder.read(usual, tensors, "mlp_hidden_act")
    return replace(model, is_mlp_gated=False, mlp_bias=config.flag("mlp_bias", False))


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = decoder(config, tensors)
    residuals = [model.embed()]
    for layer, kind in enumerate(pattern_of(config)):
        normed = model.norm(residuals[-1], f"model.layers.{layer}.input_layernorm")
        residuals.append(Add(residuals[-1], block_of(config, kind)(model, normed, layer)))
    return model.head(residuals)
