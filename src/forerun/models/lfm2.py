"""Builds LFM2, dense or with experts, in which most layers are short convolutions."""

from collections.abc import Collection
from dataclasses import replace
from re import escape

from forerun.graph.graph import Graph
from forerun.graph.ops.experts import Route
from forerun.layout import MAX_TAPS
from forerun.model_config import Keys, ModelConfig
from forerun.models import answers, gguf
from forerun.models.blocks import FULL, Decoder, layer_kinds
from forerun.models.experts import EXPERT_KEYS, MLX_NAMES, NUMBERED_NAMES, Experts
from forerun.models.family import Family, Naming
from forerun.models.keys import DECODER
from forerun.models.recurrent import RECURRENT, ShortConvolution
from forerun.models.rope import rotary_angles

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
    model = replace(Decoder.read(usual, tensors), qk_norm="head")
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


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    file.own.refuse(["attention.sliding_window"])
    return {
        "layer_types": [FULL if heads else "conv" for heads in file.by_layer(gguf.KV_HEADS)],
        "norm_eps": file.config["rms_norm_eps"],
        "num_dense_layers": file.own.size("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": file.own.get("expert_weights_scale") or 1.0,
    }


def _to_gguf(model: gguf.Built) -> gguf.Values:
    config = model.config
    keys = {gguf.KV_HEADS: model.kv_heads, "shortconv.l_cache": config.size("conv_L_cache", 3)}
    if model.graph.has(Route):
        keys[gguf.MLP_WIDTH] = model.mlp_widths[0]
        keys["leading_dense_block_count"] = config.size("num_dense_layers", 2, least=0)
        keys["expert_gating_func"] = gguf.SIGMOID_GATING
    return keys


GGUF = gguf.Architecture(
    ("lfm2",),
    tensors={"model.norm": "token_embd_norm"}
    | {f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    sizes={"shortconv.l_cache": "conv_L_cache"},
    settings={"block_auto_adjust_ff_dim": False},
    fixed={"expert_gating_func": (gguf.SIGMOID_GATING,)},
    read=_from_gguf,
    read_keys="leading_dense_block_count expert_weights_scale",
    write=_to_gguf,
)
GGUF_WITH_EXPERTS = GGUF._replace(
    model_types=("lfm2_moe",),
    expert_type="lfm2_moe",
    expert_sizes={gguf.EXPERT_WIDTH: "moe_intermediate_size"},
)
OLLAMA = gguf.Dialect(
    "lfm2",
    gguf.has(r"output_norm\.weight"),
    values={gguf.PRE: lambda _: "lfm2"},
    widths={"feed_forward_length": r"ffn_down\.weight"},
    tensors={r"output_norm\.weight": "token_embd_norm.weight"},
)
RENAMINGS = {
    r"^model\.embedding_norm\.": "model.norm.",
    r"\.operator_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.([qk])_layernorm\.": r".\1_norm.",
    r"\.expert_bias$": ".gate.e_score_correction_bias",
    r"\.feed_forward\.": ".mlp.",
}
_START, _END = "<|tool_call_start|>", "<|tool_call_end|>"
_SYNTAX = answers.CallSyntax(
    answers.trigger_of(_START),
    ("NAME(",),
    ")",
    ", ",
    f"{_START}[",
    f"]{_END}",
    answers.Pairs("KEY=", "", ", ", None),
)
ANSWERS = answers.AnswerFormat(
    (answers.CallRegion(escape(_START), answers.PythonCalls(), escape(_END)),), (_SYNTAX,)
)

FAMILY = Family(
    {"Lfm2ForCausalLM": "lfm2", "Lfm2MoeForCausalLM": "lfm2_moe"},
    build,
    KEYS,
    DEFAULTS,
    Naming(RENAMINGS | NUMBERED_NAMES | MLX_NAMES),
    answer_formats={_START: ANSWERS, "<|tool_list_start|>": ANSWERS},
    in_gguf={"lfm2": GGUF, "lfm2moe": GGUF_WITH_EXPERTS},
    in_ollama=[OLLAMA],
)
