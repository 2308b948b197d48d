"""Builds the text models of Mistral Small 3, Ministral 3 and Devstral 2.

Each is Mistral. The last two also make queries larger each time the original context is used up.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, mistral, rope
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.family import Family
from forerun.models.keys import WITH_IMAGES

GROWTH = "llama_4_scaling_beta"
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    GROWTH: 0.1,
}
# The defaults go by the text model's type. One that names none has the wrapper's, and is Mistral.
DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "mistral": mistral.DEFAULTS,
    "mistral3": mistral.DEFAULTS,
    "ministral3": {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
    },
}
KEYS = Keys(
    mistral.KEYS,
    WITH_IMAGES,
    harmless="""image_token_index projector_hidden_act vision_feature_layer spatial_merge_size
    multimodal_projector_bias""",
)


def _completed(config: ModelConfig) -> tuple[ModelConfig, float]:
    """Returns the config with its defaults, and the queries' growth, which is taken out of it."""
    kind = config.choice("model_type", DEFAULTS, "ministral3")
    config = ModelConfig({**DEFAULTS[kind], **config.values}, config.source)
    if config.get("text_config"):  # The wrapper ties the head, unless the checkpoint has one.
        config = config.changed(tie_word_embeddings=True)
    if kind != "ministral3":
        return config, 0
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    own = config.over({key: MINISTRAL_ROPE}).section(key)
    others = {name: value for name, value in own.values.items() if name != GROWTH}
    return config.changed(**{key: others}), own.number(GROWTH) if own.get(GROWTH) else 0


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    config, growth = _completed(config)
    model = Decoder.read(config, tensors)
    angles = rope.rotary_angles(config, model.head_dim)
    if growth:
        period = rope.Rotary.read(config).trained
        model = replace(model, query_angles=replace(angles, growth=growth, growth_period=period))
    windows = layer_windows(config, [True] * model.num_layers)
    return model.head(model.layers(model.embed(), angles, windows))


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    own, scaling = file.own, dict(file.config["rope_scaling"] or {"rope_type": "default"})
    if own.get(key := "rope.scaling.yarn_log_multiplier"):
        scaling |= {"mscale": 1.0, "mscale_all_dim": own.number(key)}
    if own.get(key := "attention.temperature_scale"):
        period = own.size("rope.scaling.original_context_length", own.size("context_length"))
        scaling |= {GROWTH: own.number(key), "original_max_position_embeddings": period}
    return {"model_type": "ministral3", "rope_scaling": scaling}


def _to_gguf(model: gguf.Built) -> gguf.Values:
    config, growth = _completed(model.config)
    if not growth:
        return {}
    period = rope.Rotary.read(config).trained
    return {"attention.temperature_scale": growth, "rope.scaling.original_context_length": period}


def _is_ollamas(file: gguf.Header) -> bool:
    """Knows its files by their keys, or by a byte-level tokenizer that has no known name."""
    keys = r"mistral3\.rope\.scaling(_beta|\.beta_fast|\.mscale_all_dim)"
    tokenizer = file.metadata.get("tokenizer.ggml.model"), file.metadata.get(gguf.PRE)
    return tokenizer == ("gpt2", "default") or gguf.has(f"{gguf.OLLAMA_MARKS}|{keys}")(file)


GGUF = gguf.Architecture(
    ("mistral3", "ministral3"),
    interleaves=True,
    has_frequency_tensors=True,
    fixed={"rope.scaling.mscale": (0, 1)},
    read=_from_gguf,
    read_keys="attention.temperature_scale rope.scaling.yarn_log_multiplier",
    write=_to_gguf,
    global_rope=lambda config: _completed(config)[0],
)
OLLAMA = gguf.Dialect(
    "mistral3",
    _is_ollamas,
    keys={
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
        "image_token_index": None,
        "spatial_merge_size": None,
    },
    values={
        gguf.PRE: gguf.instead_of("default", "tekken"),
        # It writes these as empty or 0 for a model that has no scaling.
        "rope.scaling.type": lambda kind: None if kind in ("", "default") else kind,
        "rope.scaling.factor": lambda factor: factor or None,
    },
    defaults={gguf.PRE: "tekken"},
)

FAMILY = Family(
    {"Mistral3ForConditionalGeneration": "mistral3", "Ministral3ForCausalLM": "ministral3"},
    build,
    KEYS,
    {},
    in_gguf={"mistral3": GGUF},
    in_ollama=[OLLAMA],
    context_length=lambda config: rope.context_length(_completed(config)[0]),
)
