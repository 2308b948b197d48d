"""Builds OPT, which has learned positions, LayerNorm and an MLP without a gate."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import POSITIONS, Graph
from forerun.graph.ops.elementwise import Add
from forerun.graph.ops.rows import Input, Lookup
from forerun.model_config import Keys, ModelConfig
from forerun.models.blocks import Decoder, layer_norm
from forerun.models.encoder import table
from forerun.models.family import Family, Naming
from forerun.models.keys import ANY_MODEL

DEFAULTS = {
    "max_position_embeddings": 2048,
    "activation_function": "relu",
    "tie_word_embeddings": True,
}
KEYS = Keys(
    ANY_MODEL,
    read="ffn_dim activation_function enable_bias word_embed_proj_dim",
    harmless="dropout activation_dropout layerdrop init_std prefix",
    only={"do_layer_norm_before": [True], "layer_norm_elementwise_affine": [True]},
    unsupported="_remove_final_layer_norm",
)
UNUSED_POSITIONS = 2  # Its table begins with two rows for padding.


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    width, bias = config.size("hidden_size"), config.flag("enable_bias", True)
    config.choice("word_embed_proj_dim", [width], width)
    usual = config.changed(
        intermediate_size=config.size("ffn_dim"),
        rms_norm_eps=1e-5,
        num_key_value_heads=None,
        head_dim=None,
    )
    model = replace(
        Decoder.read(usual, tensors, "activation_function"),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=bias,
        normalization=layer_norm,
        is_mlp_gated=False,
    )
    rows = UNUSED_POSITIONS + config.size("max_position_embeddings")
    positions = table("model.embed_positions.weight", rows, width)
    x = Add(model.embed(), Lookup(positions, Input(POSITIONS, 1), first=UNUSED_POSITIONS))
    return model.head(model.layers(x, None))


RENAMINGS = {
    r"^(model\.)?decoder\.": "model.",
    r"^model\.final_layer_norm\.": "model.norm.",
    r"\.self_attn_layer_norm\.": ".input_layernorm.",
    r"\.final_layer_norm\.": ".post_attention_layernorm.",
    r"\.out_proj\.": ".o_proj.",
    r"\.fc1\.": ".mlp.up_proj.",
    r"\.fc2\.": ".mlp.down_proj.",
}

FAMILY = Family({"OPTForCausalLM": "opt"}, build, KEYS, DEFAULTS, Naming(RENAMINGS))
