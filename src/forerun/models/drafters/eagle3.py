"""Builds EAGLE-3, whose first layer sees a token beside a mix of three of the target's states."""

from collections.abc import Collection

from forerun.graph.graph import HIDDEN_STATE, LAYER_STATES, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Add, Slice, concatenated
from forerun.graph.ops.rows import Input
from forerun.model_config import ModelConfig
from forerun.models.blocks import layer_windows, linear
from forerun.models.drafters import parts
from forerun.models.drafters.parts import DrafterGraphs, Target
from forerun.models.rope import rotary_angles

LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


def is_eagle3(config: ModelConfig) -> bool:
    """Says whether a config is one's. The first published ones name a plain Llama."""
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    is_plain = config.get("speculators_model_type") is None
    return "eagle3" in named or (is_plain and config.get("draft_vocab_size") is not None)


def usual_layers(count: int) -> list[int]:
    return [2, count // 2, count - 3]


def build(config: ModelConfig, tensors: Collection[str], target: Target) -> DrafterGraphs:
    config = parts.layer_settings(config)
    if "fc.weight" in tensors and not any(name.startswith("model.layers.1.") for name in tensors):
        config = config.changed(num_hidden_layers=1)  # Some configs have the target's depth.
    nested, usual = config.section("eagle_config"), usual_layers(target.num_layers)
    nested.choice("use_aux_hidden_state", [True], True)
    model = parts.decoder_of(config, tensors, target)
    if nested.get(LAYERS_KEY) and not config.get(LAYERS_KEY):
        layers = target.layers(nested, LAYERS_KEY, usual, add=1)
    else:
        layers = target.layers(config, LAYERS_KEY, usual)
    angles = rotary_angles(config, model.head_dim, may_be_partial=True)
    windows = layer_windows(config, [False] * model.num_layers)

    def step(state: Op) -> Graph:
        name = "model.layers.0"
        normed = model.norm(state, f"{name}.hidden_norm")
        both = concatenated(model.norm(model.embed(), f"{name}.input_layernorm"), normed)
        residual = normed if config.flag("norm_before_residual", False) else state
        x: Op = Add(residual, model.attention(both, 0, angles, windows[0]))
        x = Add(x, model.mlp(model.norm(x, f"{name}.post_attention_layernorm"), 0))
        x = model.layers(x, angles, windows, first=1)[-1]
        normed = model.norm(x, "model.norm")
        following = normed if config.flag("norm_output", False) else x
        return parts.chain_step(following, normed, parts.head_of(model, config))

    width = target.head.shape[1]
    states: Op = Input(LAYER_STATES, len(layers) * width)
    if config.flag("norm_before_fc", nested.flag("norm_before_fc", False)):
        states = model.norm(states, "input_norm")
    if config.flag("fc_norm", False):
        pieces = (Slice(states, index * width, width) for index in range(len(layers)))
        states = concatenated(*(model.norm(x, f"fc_norm.{i}") for i, x in enumerate(pieces)))
    reading = step(linear(states, "fc", model.width))
    return DrafterGraphs(tuple(layers), reading, step(Input(HIDDEN_STATE, model.width)))
