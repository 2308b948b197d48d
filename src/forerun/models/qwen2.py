"""Builds Qwen2 and 2.5, with biases on Q, K and V, and an optional window in the later layers."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.family import Family
from forerun.models.keys import DECODER
from forerun.models.rope import rotary_angles

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
WINDOW_KEYS = Keys(read="use_sliding_window sliding_window max_window_layers layer_types")
KEYS = Keys(
    DECODER,
    WINDOW_KEYS,
    harmless="attention_bias qkv_bias",  # It always has biases.
)


def graph_of(model: Decoder, config: ModelConfig) -> Graph:
    windows = []
    if config.flag("use_sliding_window", False):
        first = config.size("max_window_layers", least=0)
        windows = layer_windows(config, [layer >= first for layer in range(model.num_layers)])
    angles = rotary_angles(config, model.head_dim)
    return model.head(model.layers(model.embed(), angles, windows))


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    return graph_of(replace(Decoder.read(config, tensors), qkv_bias=True), config)


GGUF = {"qwen2": gguf.Architecture(("qwen2",))}

FAMILY = Family({"Qwen2ForCausalLM": "qwen2"}, build, KEYS, DEFAULTS, in_gguf=GGUF)
