"""Builds Nomic's BERT, which has RoPE in place of a table of positions, and a gated MLP."""

from collections.abc import Collection

from forerun.graph.graph import HIDDEN_STATE, TOKEN_TYPES, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, Multiply
from forerun.graph.ops.rows import Embed, Input, Lookup, Select
from forerun.graph.weights import Weight
from forerun.model_config import Keys, ModelConfig
from forerun.models import bert, gguf
from forerun.models.blocks import linear, stacked_linears
from forerun.models.encoder import Encoder, table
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
    read="rope_parameters rope_scaling rope_theta rotary_scaling_factor "
    + " ".join(theirs for theirs, _ in SPELLINGS.values()),
    harmless="""n_positions attn_pdrop embd_pdrop resid_pdrop reorder_and_upcast_attn
    summary_activation parallel_block_tied_norm""",
    only={
        "activation_function": ["swiglu"],
        "rotary_emb_fraction": [1],
        "scale_attn_weights": [True],
        "position_embedding_type": ["absolute", "rope", "rotary"],
    },
    unsupported="""causal prenorm parallel_block use_rms_norm qkv_proj_bias mlp_fc1_bias
    mlp_fc2_bias rotary_emb_interleaved rotary_emb_scale_base rotary_head_dim num_heads_kv
    scale_attn_by_inverse_layer_idx moe_every_n_layers num_experts""",
)


def _respelled(config: ModelConfig) -> ModelConfig:
    return config.over({key: config.get(*theirs) for key, theirs in SPELLINGS.items()})


def context_length(config: ModelConfig) -> int:
    """Returns the context. It ends where version 1's scaling would begin."""
    context = _respelled(config).size("max_position_embeddings")
    if config.get("rotary_scaling_factor"):
        return min(context, config.size("max_trained_positions", 2048))
    return context


def _projected(x: Op, name: str, width: int, tensors: Collection[str]) -> list[Op]:
    """Returns the queries, keys and values. Only transformers' own form keeps them apart."""
    if f"{name}.q_proj.weight" in tensors:
        return [linear(x, f"{name}.{part}_proj", width) for part in "qkv"]
    return stacked_linears(x, f"{name}.qkv_proj", [width] * 3)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    config = _respelled(config)
    model = Encoder.read(config)
    angles = rotary_angles(config, model.head_dim)
    words = Weight("embeddings.word_embeddings.weight", (config.size("vocab_size"), model.width))
    kinds = config.size("type_vocab_size", 2)
    types = table("embeddings.token_type_embeddings.weight", kinds, model.width)
    x = model.norm(Add(Embed(words), Lookup(types, Input(TOKEN_TYPES, 1))), "embeddings.LayerNorm")
    for layer in range(model.num_layers):
        name = f"model.layers.{layer}"
        parts = _projected(x, f"{name}.self_attn", model.heads * model.head_dim, tensors)
        mixed = model.rotary_attention(parts, angles)
        x = Add(x, linear(mixed, f"{name}.self_attn.o_proj", model.width))
        x = model.norm(x, f"{name}.post_attention_layernorm")
        gate, up = (linear(x, f"{name}.mlp.{p}_proj", model.mlp_width) for p in ("gate", "up"))
        inner = Multiply(Activate(gate, model.activation), up)
        x = Add(x, linear(inner, f"{name}.mlp.down_proj", model.width))
        x = model.norm(x, f"{name}.post_mlp_layernorm")
    return Graph({HIDDEN_STATE: Select(x)})


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    return {
        "layer_norm_eps": file.config["rms_norm_eps"],
        "type_vocab_size": file.own.values.get("tokenizer.ggml.token_type_count"),
        "rope_theta": file.own.number("rope.freq_base", 1000.0),
    }


GGUF_TENSORS = bert.GGUF_TENSORS | {
    "self_attn.qkv_proj": "attn_qkv",
    "post_attention_layernorm": "attn_output_norm",
    "post_mlp_layernorm": "layer_output_norm",
}
GGUF = gguf.Architecture(
    ("nomic_bert",), is_encoder=True, tensors=GGUF_TENSORS, stacks_qkv=True, read=_from_gguf
)
# These lead from the names in Nomic's own code to transformers'.
RENAMINGS = {
    r"^(nomic_)?bert\.": "",
    r"^encoder\.layers\.": "layers.",
    r"^emb_ln\.": "embeddings.LayerNorm.",
    r"\.(self_)?attn\.Wqkv\.": ".self_attn.qkv_proj.",
    r"\.attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.fc11\.": ".up_proj.",
    r"\.fc12\.": ".gate_proj.",
    r"\.fc2\.": ".down_proj.",
    r"\.norm1\.": ".post_attention_layernorm.",
    r"\.norm2\.": ".post_mlp_layernorm.",
}

FAMILY = Family(
    {"NomicBertModel": "nomic_bert"},
    build,
    KEYS,
    DEFAULTS,
    Naming(RENAMINGS),
    in_gguf={"nomic-bert": GGUF},
    context_length=context_length,
    classify=bert.classified,
)
