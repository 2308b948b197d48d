"""Builds Llama 1 to 3, and the models of that architecture, such as SmolLM2 and TinyLlama."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.models.blocks import Decoder, require_full_attention
from forerun.models.keys import DECODER, WITH_IMAGES
from forerun.models.rope import rotary_angles
from forerun.settings import Keys, ModelConfig

DEFAULTS = {"max_position_embeddings": 2048}
BIASED = Keys(
    DECODER,
    read="attention_bias mlp_bias bias qkv_bias",  # those of `decoder`
)
KEYS = Keys(
    BIASED,
    WITH_IMAGES,
    read="layer_types scale_factor",  # SmolVLM has the last.
)


def decoder(config: ModelConfig, tensors: Collection[str]) -> Decoder:
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    config.refuse([] if bias else ["bias", "qkv_bias"])  # vLLM has these for InternLM.
    return replace(
        Decoder.read(config, tensors), qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias
    )


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = decoder(config, tensors)
    require_full_attention(config, model.num_layers)
    return model.head(model.layers(model.embed(), rotary_angles(config, model.head_dim)))
