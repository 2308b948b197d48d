"""Builds OLMo 3, whose norms stand after its blocks, and whose local layers have no RoPE scaling.

OLMo 2 is the same with no local layers, and its GGUF files are of the same architecture.
"""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import ANY_KEY, Keys, ModelConfig
from forerun.models import answers, gguf, rope
from forerun.models.blocks import FULL, SLIDING, Decoder, Norms, layer_windows
from forerun.models.family import Family
from forerun.models.keys import DECODER

WINDOW_PERIOD = 4
DEFAULTS = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "sliding_window": 4096,
}
KEYS = Keys(DECODER, read="attention_bias sliding_window layer_types")


def rope_settings(config: ModelConfig, kind: str = FULL) -> ModelConfig:
    """Returns the config as the layers of one kind see it.

    Older configs have one set of parameters. Its base is for all layers and its scaling for the
    global ones, as in transformers 4 and llama.cpp. transformers 5.27 drops parts of such a set.
    """
    own = config.section("rope_parameters")
    is_by_kind = FULL in own.values or SLIDING in own.values
    if is_by_kind:
        rope.KEYS_BY_KIND.check(own, ANY_KEY)
        own = own.section(kind)
    base = own.number("rope_theta", config.number("rope_theta"))
    return config.changed(
        rope_theta=base,
        rope_parameters=own.values if is_by_kind or kind == FULL else None,
        rope_scaling=config.get("rope_scaling") if kind == FULL else None,
    )


def _sliding_layers(count: int, period: int) -> list[bool]:
    return [(layer + 1) % period > 0 for layer in range(count)]


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    bias = config.flag("attention_bias", False)
    model = replace(
        Decoder.read(config, tensors),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm="whole",
        mixer_norms=Norms(None, "post_attention_layernorm"),
        mlp_norms=Norms(None, "post_feedforward_layernorm"),
    )
    local = rope.rotary_angles(rope_settings(config, SLIDING), model.head_dim)
    wide = rope.rotary_angles(rope_settings(config, FULL), model.head_dim)
    windows = layer_windows(config, _sliding_layers(model.num_layers, WINDOW_PERIOD))
    by_layer = [local if each else wide for each in windows]
    return model.head(model.layers(model.embed(), by_layer, windows))


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    """Gives the local layers their base, and turns a period of windows into the config's list."""
    base = file.own.number("rope.freq_base_swa", file.config["rope_theta"])
    values: gguf.Values = {"rope_parameters": {SLIDING: {"rope_theta": base}}}
    if period := file.config.get("sliding_window_pattern"):
        slides = _sliding_layers(len(file.by_layer(gguf.WINDOW_PATTERN)), period)
        values["layer_types"] = [SLIDING if each else FULL for each in slides]
    return values


# llama.cpp gives all layers one base, whatever rope.freq_base_swa says. So that key is never
# written, and a model that has two bases is not exported.
GGUF = gguf.Architecture(
    ("olmo3",),
    tensors=gguf.LATE_NORM | {"post_feedforward_layernorm": "post_ffw_norm"},
    window_period=WINDOW_PERIOD,
    read=_from_gguf,
    read_keys="rope.freq_base_swa",
    global_rope=rope_settings,
)
_START, _END = "<function_calls>", "</function_calls>"
_SYNTAX = answers.CallSyntax(
    answers.trigger_of(_START),
    ("NAME(",),
    ")",
    open=_START,
    close=_END,
    pairs=answers.Pairs("KEY=", separator=", ", quote=None),
)
ANSWERS = answers.AnswerFormat(
    (answers.CallRegion(_START, answers.PythonCalls(is_listed=False), _END),), (_SYNTAX,)
)

FAMILY = Family(
    {"Olmo3ForCausalLM": "olmo3"},
    build,
    KEYS,
    DEFAULTS,
    answer_formats={_START: ANSWERS},
    in_gguf={"olmo2": GGUF},
    context_length=lambda config: rope.context_length(rope_settings(config)),
)
