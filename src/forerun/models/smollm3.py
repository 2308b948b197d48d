"""Builds SmolLM3, which is Llama with no position embedding in every fourth layer."""

from collections.abc import Collection

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, llama
from forerun.models.blocks import layer_windows
from forerun.models.family import Family
from forerun.models.rope import rotary_angles

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
KEYS = Keys(
    llama.BIASED,
    read="no_rope_layers no_rope_layer_interval use_sliding_window sliding_window layer_types",
)


def rotating_layers(config: ModelConfig, count: int) -> list[bool]:
    """Says of each layer whether it has RoPE. In no_rope_layers, a 1 means that it has."""
    period = config.size("no_rope_layer_interval", 4)
    flags = config.get("no_rope_layers", [(layer + 1) % period > 0 for layer in range(count)])
    if not isinstance(flags, list) or len(flags) < count or any(f not in (0, 1) for f in flags):
        raise config.error(f"no_rope_layers must have a 0 or a 1 for each of {count} layers")
    return list(map(bool, flags[:count]))


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = llama.decoder(config, tensors)
    rotates, slides = rotating_layers(config, model.num_layers), config.get("use_sliding_window")
    windows = layer_windows(config, [bool(slides) and not each for each in rotates])
    angles = rotary_angles(config, model.head_dim)
    by_layer = [angles if each else None for each in rotates]
    return model.head(model.layers(model.embed(), by_layer, windows))


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    """llama.cpp leaves RoPE out of every fourth layer, and has no windows for this family."""
    file.own.refuse(["attention.sliding_window"])
    return {}


GGUF = {"smollm3": gguf.Architecture(("smollm3",), interleaves=True, read=_from_gguf)}

FAMILY = Family({"SmolLM3ForCausalLM": "smollm3"}, build, KEYS, DEFAULTS, in_gguf=GGUF)
