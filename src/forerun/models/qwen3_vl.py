"""Builds Qwen3-VL's text model, which is Qwen3 without windows, and with RoPE on three axes."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.graph.images import NUM_AXES
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, llama
from forerun.models.blocks import Sublayer, require_full_attention
from forerun.models.family import Family
from forerun.models.keys import WITH_IMAGES
from forerun.models.rope import rotary_angles
from forerun.models.vision.qwen3_5 import mrope_sections
from forerun.models.vision.qwen3_vl import DEEP_KEY, deep_blocks

SHARED_DEFAULTS = {
    "max_position_embeddings": 128000,
    "rope_theta": 500000.0,
    "ignores_mrope": True,  # For text, the three axes all have the token's position.
    "mrope_section": [24, 20, 20],
}
DEFAULTS = SHARED_DEFAULTS | {"head_dim": 128, "num_key_value_heads": 32}
KEYS = Keys(
    llama.BIASED,
    WITH_IMAGES,
    read="layer_types mrope_section vision_start_token_id vision_end_token_id",
    harmless="use_qk_norm",  # It always has those norms.
)
SECTIONS, DEEP_COUNT = "rope.dimension_sections", "n_deepstack_layers"


def build(config: ModelConfig, tensors: Collection[str], mlp: Sublayer | None = None) -> Graph:
    model = replace(llama.decoder(config, tensors), qk_norm="head")
    config.refuse(["use_sliding_window"])
    require_full_attention(config, model.num_layers)
    angles = rotary_angles(config, model.head_dim)
    return model.head(model.layers(model.embed(), angles, mlp=mlp))


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    """Ollama's first files state neither the sections nor the number of deep features."""
    own, values = file.own, gguf.Values()
    if (sections := own.get(SECTIONS)) is not None:
        if not isinstance(sections, list) or any(sections[NUM_AXES:]):
            raise own.error(f"{own.prefix}{SECTIONS}={sections!r:.80} is not supported")
        values["mrope_section"] = sections[:NUM_AXES]
    listed = own.get(f"vision.{DEEP_KEY}")
    count = len(listed) if isinstance(listed, list) else 0
    return values | {DEEP_COUNT: own.size(DEEP_COUNT, count, least=0)}


def _to_gguf(model: gguf.Built) -> gguf.Values:
    """llama.cpp needs both keys to take a projector's rows."""
    config = model.config
    count = config.get(DEEP_COUNT, len(deep_blocks(config.section("vision_config"))))
    return {SECTIONS: [*mrope_sections(config), 0], DEEP_COUNT: count}


GGUF = gguf.Architecture(
    ("qwen3_vl",),
    fixed={"rope.mrope_interleaved": (True,)},
    read=_from_gguf,
    read_keys=f"{SECTIONS} {DEEP_COUNT}",
    write=_to_gguf,
)

FAMILY = Family(
    {"Qwen3VLForConditionalGeneration": "qwen3_vl"},
    build,
    KEYS,
    DEFAULTS,
    in_gguf={"qwen3vl": GGUF},
)
