"""Llama, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from collections.abc import Collection

from forerun.graph.ops import Add, Graph
from forerun.models.blocks import Decoder
from forerun.models.rope import rotary_angles
from forerun.models.settings import Settings


def build(config: Settings, tensors: Collection[str]) -> Graph:
    model = Decoder.read(config, tensors)
    angles = rotary_angles(config, model.cache.head_dim)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    x = model.embed()
    for layer in range(model.cache.layers):
        name = f"model.layers.{layer}"
        normed = model.norm(x, f"{name}.input_layernorm")
        x = Add(x, model.attention(normed, f"{name}.self_attn", layer, angles, attention_bias))
        normed = model.norm(x, f"{name}.post_attention_layernorm")
        x = Add(x, model.gated_mlp(normed, f"{name}.mlp", mlp_bias))
    return Graph(model.head(x), model.cache)
