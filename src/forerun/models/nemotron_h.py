"""Builds Nemotron-H, in which a layer is just one of Mamba-2, attention, an MLP and experts."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.graph.ops.experts import Route
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf
from forerun.models.answers import listed_calls
from forerun.models.blocks import FULL, Decoder, Sublayer, layer_kinds
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.models.family import Family, MtpLayer, Naming
from forerun.models.keys import DECODER
from forerun.models.recurrent import (
    RECURRENT,
    Mamba2,
    ScanSizes,
    gguf_sizes,
    gguf_tensors,
    step_limits,
)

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


def sublayer_of(config: ModelConfig, kind: str) -> Sublayer:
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
    return Decoder.mlp if kind == "-" else lambda model, x, n: model.attention(x, n, None, 0)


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
        sublayer = sublayer_of(config, kind)
        residuals.append(model.added(residuals[-1], layer, sublayer, model.mixer_norms))
    return model.head(residuals)


def _mtp_layer(config: ModelConfig, tensors: Collection[str]) -> MtpLayer:
    config.choice("mtp_hybrid_override_pattern", ["*E"], "*E")
    kinds = layer_kinds(config, KINDS, [FULL, "moe"], "mtp_layers_block_type")
    if kinds != ["*", "E"]:
        raise config.error("mtp_layers_block_type must list attention and then moe")
    return decoder(config, tensors), None, sublayer_of(config, "E")


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    own, widths = file.own, file.by_layer(gguf.MLP_WIDTH)
    layers = zip(file.by_layer(gguf.KV_HEADS), widths, strict=False)
    mlp = "E" if own.get("expert_count") else "-"
    return {
        "hybrid_override_pattern": "".join(
            mlp if w else "*" if heads else "M" for heads, w in layers
        ),
        "layer_norm_epsilon": file.config["rms_norm_eps"],
        "mamba_head_dim": file.value_dim,
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "n_routed_experts": own.get("expert_count"),
        "norm_topk_prob": own.flag("expert_weights_norm", False),
    }


def _to_gguf(model: gguf.Built) -> gguf.Values:
    route = next((op for op in model.graph.ops if isinstance(op, Route)), None)
    return {
        gguf.KV_HEADS: model.kv_heads,
        gguf.MLP_WIDTH: model.mlp_widths,
        "attention.layer_norm_epsilon": model.config.number("layer_norm_epsilon", 1e-5),
        **({"expert_weights_norm": route.normalizes, "expert_shared_count": 1} if route else {}),
    }


_LATENT = {"mlp.fc1_latent_proj": "ffn_latent_down", "mlp.fc2_latent_proj": "ffn_latent_up"}
GGUF = gguf.Architecture(
    ("nemotron_h",),
    tensors=gguf.LATE_NORM | gguf_tensors("mamba") | _LATENT,
    interleaves=True,
    sizes=gguf_sizes(SCAN_KEYS),
    fixed={"expert_gating_func": (gguf.SIGMOID_GATING,)},
    read=_from_gguf,
    read_keys="ssm.inner_size expert_weights_norm",
    write=_to_gguf,
)
GGUF_WITH_EXPERTS = GGUF._replace(
    expert_type="nemotron_h",
    numbers={"expert_weights_scale": "routed_scaling_factor"},
    expert_sizes={
        gguf.EXPERT_WIDTH: "moe_intermediate_size",
        gguf.SHARED_WIDTH: "moe_shared_expert_intermediate_size",
        "moe_latent_size": "moe_latent_size",
    },
)
OLLAMA = [
    gguf.Dialect(
        "nemotron_h_omni", gguf.has(r".+_exps\.weight"), usual_architecture="nemotron_h_moe"
    ),
    gguf.Dialect("nemotron_h_omni", usual_architecture="nemotron_h"),
    gguf.Dialect(
        "nemotron_h(_moe)?",
        widths={"moe_latent_size": r"ffn_latent_out\.weight"},
        tensors={
            r"ffn_latent_in\.(.+)": r"ffn_latent_down.\1",
            r"ffn_latent_out\.(.+)": r"ffn_latent_up.\1",
            r"mtp\..+": None,
        },
    ),
]
RENAMINGS = {
    r"^backbone\.": "model.",
    r"^model\.embeddings\.": "model.embed_tokens.",
    r"^model\.norm_f\.": "model.norm.",
    r"(layers\.\d+)\.norm\.": r"\1.input_layernorm.",
    r"\.mixer\.([qkvo]_proj)": r".self_attn.\1",
    r"\.mixer\.(in_proj|conv1d|dt_bias|A_log|D|norm|out_proj)": r".mamba.\1",
    r"\.mixer\.": ".mlp.",
    r"\.shared_experts\.": ".shared_expert.",
    r"\.switch_mlp\.fc1\.": ".experts.up_proj.",  # These two are MLX's.
    r"\.switch_mlp\.fc2\.": ".experts.down_proj.",
}

FAMILY = Family(
    {"NemotronHForCausalLM": "nemotron_h"},
    build,
    KEYS,
    DEFAULTS,
    Naming(RENAMINGS),
    answer_formats={"<TOOLCALL>": listed_calls("<TOOLCALL>", "</TOOLCALL>")},
    in_gguf={"nemotron_h": GGUF, "nemotron_h_moe": GGUF_WITH_EXPERTS},
    gguf_name=lambda graph: "nemotron_h_moe" if graph.has(Route) else None,
    in_ollama=OLLAMA,
    mtp_layer=_mtp_layer,
)
