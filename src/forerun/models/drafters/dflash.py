"""Builds DFlash, which drafts a block in one pass, and DSpark, which adds a Markov head to that."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from forerun.graph.graph import HIDDEN_STATE, LAYER_STATES, LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, concatenated
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.rows import Embed, Input, Select
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.model_config import ModelConfig
from forerun.models import blocks
from forerun.models.blocks import Decoder
from forerun.models.drafters import parts
from forerun.models.drafters.parts import CONFIDENCE, BlockShape, DrafterGraphs, Target
from forerun.models.rope import rotary_angles

LARGEST_BLOCK = 256


def _kind(config: ModelConfig) -> str:
    projector = config.section("dflash_config").get("projector_type")
    names = config.get("speculators_model_type"), config.get("architectures"), projector
    return " ".join(map(str, names)).lower()


def is_dflash(config: ModelConfig) -> bool:
    return "dflash" in _kind(config) or "dspark" in _kind(config)


def _layers(config: ModelConfig, count: int, target: Target) -> list[int]:
    """Returns the layers that it reads. By default they are spread evenly, one for each own."""
    whole = target.num_layers
    target.require_fit(config, "depth", config.size("num_target_layers", whole), whole)
    spread = [round(1 + index * (whole - 4) / max(1, count - 1)) + 1 for index in range(count)]
    usual = spread if count > 1 else [whole // 2 + 1]
    if config.get("aux_hidden_state_layer_ids"):
        return target.layers(config, "aux_hidden_state_layer_ids", usual)
    return target.layers(config, "target_layer_ids", usual, add=1)


def _markov(config: ModelConfig, tensors: Collection[str], model: Decoder, head: Weight) -> Graph:
    config.choice("markov_head_type", ["vanilla"], "vanilla")
    rank = config.size("markov_rank", 256)
    previous = Select(Embed(Weight("markov_head.markov_w1.weight", (model.vocabulary, rank))))
    second = Weight("markov_head.markov_w2.weight", (head.shape[0], rank))
    outputs: dict[str, Op] = {LOGITS: Linear(previous, second)}
    if "confidence_head.proj.weight" in tensors:
        row: Op = Select(Input(HIDDEN_STATE, model.width))
        if config.flag("confidence_head_with_markov", True):
            row = concatenated(row, previous)
        score = blocks.sensitive_linear(row, "confidence_head.proj", 1, bias=True)
        outputs[CONFIDENCE] = Activate(score, Activation.SIGMOID)
    return Graph(outputs, second)


def build(config: ModelConfig, tensors: Collection[str], target: Target) -> DrafterGraphs:
    is_dspark = "dspark" in _kind(config)
    config = parts.layer_settings(config.changed(**config.section("dflash_config").values))
    config.refuse(["conv_kernel_size", "selector_rank", "use_swa"])
    config.choice("attention_mode", ["gqa"], "gqa")
    config.choice("projector_type", ["dspark"], "dspark")
    has_sinks = "model.layers.0.self_attn.sinks.weight" in tensors
    model = replace(parts.decoder_of(config, tensors, target), qk_norm="head", has_sinks=has_sinks)
    layers = _layers(config, model.num_layers, target)
    angles = rotary_angles(config, model.head_dim)
    windows = blocks.layer_windows(config, [False] * model.num_layers)

    states = Input(LAYER_STATES, len(layers) * target.head.shape[1])
    context = model.norm(blocks.linear(states, "fc", model.width), "hidden_norm")
    stores = {
        f"cache {layer}": model.stored(
            *model.keys_and_values(context, layer), layer, angles, window
        )
        for layer, window in enumerate(windows)
    }

    def is_causal(window: int) -> bool:
        usual = bool(window) and not config.flag("sliding_window_non_causal", False)
        return config.flag("is_causal", config.flag("causal", usual))

    mixers = {
        layer: partial(Decoder.attention, angles=angles, window=window, is_causal=is_causal(window))
        for layer, window in enumerate(windows)
    }
    x = blocks.scaled(model.embed(), config.number("input_embedding_scale", 1))
    hidden = model.norm(Select(model.layers(x, angles, mixers=mixers)[-1]), "model.norm")
    head = parts.head_of(model, config)
    cap = config.get("final_logit_softcapping") and config.number("final_logit_softcapping")
    logits = blocks.soft_capped(Linear(hidden, head), config.number("output_multiplier", 1), cap)
    has_markov = is_dspark and config.get("markov_rank") != 0
    block = BlockShape(
        config.size("block_size", 16, least=2, most=LARGEST_BLOCK),
        config.size("mask_token_id", least=0, most=model.vocabulary - 1),
        0 if config.flag("sample_from_anchor", is_dspark) else 1,
        _markov(config, tensors, model, head) if has_markov else None,
    )
    drafting = Graph({LOGITS: logits, HIDDEN_STATE: hidden}, head)
    return DrafterGraphs(tuple(layers), Graph(stores), drafting, block)
