"""Builds Nomic's BERT, which has RoPE in place of a table of positions.

Version 1 has a gated MLP. Version 2 has biases and no gate, and experts in every other layer.
"""

from collections.abc import Collection
from functools import partial

from forerun.graph.graph import HIDDEN_STATE, TOKEN_TYPES, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, Multiply
from forerun.graph.ops.experts import Combine, ExpertLinear
from forerun.graph.ops.rows import Embed, Input, Lookup, Select
from forerun.graph.weights import Weight
from forerun.layout import MAX_EXPERTS, Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models import bert, gguf
from forerun.models.blocks import linear, stacked_linears
from forerun.models.encoder import Encoder, table
from forerun.models.experts import Experts
from forerun.models.family import Family, Naming
from forerun.models.rope import rotary_angles

# Each of transformers' keys has its name in Nomic's own code here, and its default.
SPELLINGS = {
    "hidden_size": ("n_embd", 768),
    "intermediate_size": ("n_inner", 3072),
    "num_hidden_layers": ("n_layer", 12),
    "num_attention_heads": ("n_head", 12),
    "layer_norm_eps": ("layer_norm_epsilon", 1e-12),
    "rope_theta": ("rotary_emb_base", 1000.0),
    "max_position_embeddings": ("max_trained_positions", 2048),
}
DEFAULTS = {"vocab_size": 30528, "hidden_act": "silu"}
KEYS = Keys(
    bert.KEYS,
    read="""rope_parameters rope_scaling rope_theta rotary_scaling_factor activation_function
    qkv_proj_bias mlp_fc1_bias mlp_fc2_bias moe_every_n_layers num_experts moe_top_k """
    + " ".join(theirs for theirs, _ in SPELLINGS.values()),
    harmless="""n_positions attn_pdrop embd_pdrop resid_pdrop reorder_and_upcast_attn
    summary_activation parallel_block_tied_norm moe_impl moe_resid_pdrop router_aux_loss_coef""",
    only={
        "rotary_emb_fraction": [1],
        "scale_attn_weights": [True],
        "position_embedding_type": ["absolute", "rope", "rotary"],
        "ffn_div": [1],
    },
    unsupported="""causal prenorm parallel_block use_rms_norm rotary_emb_interleaved
    rotary_emb_scale_base rotary_head_dim num_heads_kv scale_attn_by_inverse_layer_idx
    moe_normalize_expert_weights num_shared_experts expert_choice_router""",
)


def _respelled(config: ModelConfig) -> ModelConfig:
    return config.over({key: config.get(*theirs) for key, theirs in SPELLINGS.items()})


def context_length(config: ModelConfig) -> int:
    """Returns the context. It ends where version 1's scaling would begin."""
    context = _respelled(config).size("max_position_embeddings")
    if config.get("rotary_scaling_factor"):
        return min(context, config.size("max_trained_positions", 2048))
    return context


def _projected(x: Op, name: str, width: int, bias: bool, tensors: Collection[str]) -> list[Op]:
    """Returns the queries, keys and values. Only transformers' own form keeps them apart."""
    if f"{name}.q_proj.weight" in tensors:
        return [linear(x, f"{name}.{part}_proj", width, bias) for part in "qkv"]
    return stacked_linears(x, f"{name}.qkv_proj", [width] * 3, bias)


def _mlp(model: Encoder, config: ModelConfig, x: Op, name: str) -> Op:
    up_bias, down_bias = (config.flag(f"mlp_fc{each}_bias", False) for each in (1, 2))
    up = linear(x, f"{name}.up_proj", model.mlp_width, up_bias)
    if config.choice("activation_function", ["swiglu", "gelu"], "swiglu") == "gelu":
        inner: Op = Activate(up, Activation.GELU)
    else:
        gate = linear(x, f"{name}.gate_proj", model.mlp_width, up_bias)
        inner = Multiply(Activate(gate, model.activation), up)
    return linear(inner, f"{name}.down_proj", model.width, down_bias)


def _experts(model: Encoder, config: ModelConfig, x: Op, name: str, tensors: Collection[str]) -> Op:
    """Applies version 2's experts. llama.cpp's converter drops the one bias that they share."""
    config.choice("activation_function", ["gelu"], "swiglu")
    count = config.size("num_experts", most=MAX_EXPERTS)
    choices = config.size("moe_top_k", most=count)
    routes = Experts(count, choices, model.mlp_width, normalizes=False).routes(x, name)
    # Folders have each tensor as one tall matrix, with one expert below another.
    stacked = partial(Weight, experts=count, is_reshaped=True)
    up = stacked(f"{name}.experts.up_proj.weight", (model.mlp_width, x.width))
    down = stacked(f"{name}.experts.down_proj.weight", (x.width, model.mlp_width))
    inner = Activate(ExpertLinear(x, routes, up), Activation.GELU)
    mixed = Combine(ExpertLinear(inner, routes, down, has_input_per_choice=True), routes, x.width)
    if (bias := f"{name}.experts.bias") not in tensors:
        return mixed
    # A table of one row gives that row for any index.
    return Add(mixed, Lookup(table(bias, 1, x.width), Input(TOKEN_TYPES, 1)))


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    config = _respelled(config)
    model = Encoder.read(config)
    angles = rotary_angles(config, model.head_dim)
    words = Weight("embeddings.word_embeddings.weight", (config.size("vocab_size"), model.width))
    kinds = config.size("type_vocab_size", 2)
    types = table("embeddings.token_type_embeddings.weight", kinds, model.width)
    x = model.norm(Add(Embed(words), Lookup(types, Input(TOKEN_TYPES, 1))), "embeddings.LayerNorm")
    bias = config.flag("qkv_proj_bias", False)
    period = config.size("moe_every_n_layers", 0, least=0)
    for layer in range(model.num_layers):
        name = f"model.layers.{layer}"
        parts = _projected(x, f"{name}.self_attn", model.heads * model.head_dim, bias, tensors)
        mixed = model.rotary_attention(parts, angles)
        x = Add(x, linear(mixed, f"{name}.self_attn.o_proj", model.width, bias))
        x = model.norm(x, f"{name}.post_attention_layernorm")
        if period and layer % period == 1:
            x = Add(x, _experts(model, config, x, f"{name}.mlp", tensors))
        else:
            x = Add(x, _mlp(model, config, x, f"{name}.mlp"))
        x = model.norm(x, f"{name}.post_mlp_layernorm")
    return Graph({HIDDEN_STATE: Select(x)})


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    return {
        "layer_norm_eps": file.config["rms_norm_eps"],
        "type_vocab_size": file.own.values.get("tokenizer.ggml.token_type_count"),
        "rope_theta": file.own.number("rope.freq_base", 1000.0),
        "qkv_proj_bias": file.has(".attn_qkv.bias"),
        "mlp_fc1_bias": file.has(".ffn_up.bias"),
        "mlp_fc2_bias": file.has(".ffn_down.bias"),
    }


def _experts_from_gguf(file: gguf.Stored) -> gguf.Values:
    """Refuses a file that has version 1's constants, which transformers 5 gives to any config."""
    values = _from_gguf(file)
    if values["rope_theta"] == SPELLINGS["rope_theta"][1] and values["layer_norm_eps"] < 1e-11:
        raise file.own.error(
            "its rope.freq_base and its epsilon are those of Nomic v1, so its vectors would be "
            "wrong. Use the original model, or convert that again with transformers 4."
        )
    return values | {"activation_function": "gelu"}


GGUF_TENSORS = bert.GGUF_TENSORS | {
    "self_attn.qkv_proj": "attn_qkv",
    "post_attention_layernorm": "attn_output_norm",
    "post_mlp_layernorm": "layer_output_norm",
}
GGUF = gguf.Architecture(
    ("nomic_bert",), is_encoder=True, tensors=GGUF_TENSORS, stacks_qkv=True, read=_from_gguf
)
EXPERT_GGUF = GGUF._replace(
    expert_type="nomic_bert",
    sizes={"moe_every_n_layers": "moe_every_n_layers", "expert_used_count": "moe_top_k"},
    read=_experts_from_gguf,
)
# These lead from the names in Nomic's own code to transformers'.
RENAMINGS = {
    r"^(nomic_)?bert\.": "",
    r"^encoder\.layers\.": "layers.",
    r"^emb_ln\.": "embeddings.LayerNorm.",
    r"\.(self_)?attn\.Wqkv\.": ".self_attn.qkv_proj.",
    r"\.attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.fc11?\.": ".up_proj.",
    r"\.fc12\.": ".gate_proj.",
    r"\.fc2\.": ".down_proj.",
    r"\.router\.layer\.": ".gate.",
    r"\.experts\.mlp\.w1$": ".experts.up_proj.weight",
    r"\.experts\.mlp\.w2$": ".experts.down_proj",  # As in gpt-oss, it is stored by input.
    r"\.norm1\.": ".post_attention_layernorm.",
    r"\.norm2\.": ".post_mlp_layernorm.",
}

FAMILY = Family(
    {"NomicBertModel": "nomic_bert"},
    build,
    KEYS,
    DEFAULTS,
    Naming(RENAMINGS, interleaves_experts=True),
    in_gguf={"nomic-bert": GGUF, "nomic-bert-moe": EXPERT_GGUF},
    in_ollama=[bert.OLLAMA._replace(architectures="nomic-bert-moe")],
    context_length=context_length,
    classify=bert.classified,
)
