"""Builds Gemma 4's text model: the small ones, the dense ones and the one with experts."""

import math
from collections.abc import Collection
from dataclasses import replace

from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.graph.ops.elementwise import Activate, Add, Multiply, ScaleByWeight, Slice
from forerun.graph.ops.norm import Normalize, RmsNorm
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import Embed
from forerun.graph.weights import Weight
from forerun.models.blocks import (
    FULL,
    SLIDING,
    Decoder,
    layer_windows,
    linear,
    scaled,
)
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.models.keys import DECODER, WITH_IMAGES
from forerun.models.rope import rope_of_kind, rotary_angles
from forerun.settings import ANY_KEY, Keys, ModelConfig

DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "context_includes_scaling": True,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
KEYS = Keys(
    DECODER,
    WITH_IMAGES,
    EXPERT_KEYS,
    read="""hidden_activation sliding_window layer_types per_layer_config global_head_dim
    attention_k_eq_v num_global_key_value_heads num_kv_shared_layers use_double_wide_mlp
    hidden_size_per_layer_input enable_moe_block top_k_experts moe_intermediate_size
    final_logit_softcapping boi_token_id eoi_token_id""",
    # The first two repeat what the tensors' shapes say.
    harmless="vocab_size_per_layer_input expert_intermediate_size boa_token_id eoa_token_index",
    only={"use_bidirectional_attention": ["vision"]},
    unsupported="attention_bias",
)
LAYER_KEYS = Keys(read="head_dim num_attention_heads num_key_value_heads intermediate_size")


def layer_settings(config: ModelConfig, layer: int, kind: str) -> ModelConfig:
    """Returns the config as one layer sees it. Global layers have heads of their own size."""
    own = {"rope_parameters": rope_of_kind(config, kind)}
    if config.get("per_layer_config") is not None:
        layers = config.section("per_layer_config")
        key = next(
            (each for each in layers.values if str(each).lstrip("0") == str(layer or "")), ""
        )
        LAYER_KEYS.check(layers.section(key), ANY_KEY)
        own |= layers.section(key).values
    elif kind == FULL:
        own["head_dim"] = config.size("global_head_dim", 512)
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return config.changed(**own)


def store(model: Decoder, x: Op, cache: KvCache, angles: Op, has_values: bool) -> StoreKv:
    name, size = f"model.layers.{cache.layer}.self_attn", cache.head_dim
    keys = values = linear(x, f"{name}.k_proj", cache.heads * size)
    if has_values:
        values = linear(x, f"{name}.v_proj", cache.heads * size)
    keys = Rope(model.norm(keys, f"{name}.k_norm", size), angles, size)
    return StoreKv(keys, Normalize(values, model.epsilon, 1.0, size), cache)


def attention(model: Decoder, x: Op, name: str, stored: StoreKv, angles: Op) -> Op:
    queries = linear(x, f"{name}.q_proj", model.heads * model.head_dim)
    queries = Rope(model.norm(queries, f"{name}.q_norm", model.head_dim), angles, model.head_dim)
    return linear(Attend(queries, stored, 1.0), f"{name}.o_proj", x.width, row_parallel=True)


def feed_forward(model: Decoder, config: ModelConfig, x: Op, layer: int) -> Op:
    name = f"model.layers.{layer}"
    dense = model.mlp(model.norm(x, f"{name}.pre_feedforward_layernorm"), layer)
    if not config.flag("enable_moe_block", False):
        return dense
    if (chosen := config.size("top_k_experts")) > config.size("num_experts", 128):
        raise config.error(f"top_k_experts is {chosen}, which is more than num_experts")
    config = config.changed(num_experts_per_tok=chosen)
    experts = replace(Experts.read(config, 128, "moe_intermediate_size"), has_expert_factors=True)
    routed = RmsNorm(x, Weight(f"{name}.mlp.gate.scale", (x.width,)), model.epsilon)
    routes = experts.routes(routed, f"{name}.mlp", 1 / math.sqrt(x.width))
    normed = model.norm(x, f"{name}.pre_feedforward_layernorm_2")
    return Add(
        model.norm(dense, f"{name}.post_feedforward_layernorm_1"),
        model.norm(
            experts.mixed(model, normed, routes, f"{name}.mlp"),
            f"{name}.post_feedforward_layernorm_2",
        ),
    )


def layer_inputs(model: Decoder, embedded: Op, size: int) -> Op:
    """Returns the small models' further embedding, which has `size` columns for each layer."""
    width = model.num_layers * size
    table = Embed(Weight("model.embed_tokens_per_layer.weight", (model.vocabulary, width)))
    projected = scaled(
        linear(embedded, "model.per_layer_model_projection", width), 1 / math.sqrt(model.width)
    )
    normed = model.norm(projected, "model.per_layer_projection_norm", size)
    return scaled(Add(normed, scaled(table, math.sqrt(size))), math.sqrt(0.5))


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    config.size("sliding_window")  # Without one, local layers could not be told from the others.
    whole = Decoder.read(layer_settings(config, 0, SLIDING), tensors, "hidden_activation")
    windows = layer_windows(config, [(layer + 1) % 6 > 0 for layer in range(whole.num_layers)])
    windows[-1] = 0
    first_shared = whole.num_layers - config.size("num_kv_shared_layers", 0, least=0)
    usual_size = 0 if "unified" in config.text("model_type", "") else 256
    size = config.size("hidden_size_per_layer_input", usual_size, least=0)
    x = scaled(whole.embed(), math.sqrt(whole.width))
    extra = layer_inputs(whole, x, size) if size else None
    stores: dict[int, StoreKv] = {}
    angles: dict[int, Op] = {}
    residuals = [x]
    for layer, window in enumerate(windows):
        name, own = (
            f"model.layers.{layer}",
            layer_settings(config, layer, SLIDING if window else FULL),
        )
        model = Decoder.read(own, tensors, "hidden_activation")
        angles[window] = angles.get(window) or rotary_angles(own, model.head_dim)
        normed = model.norm(x, f"{name}.input_layernorm")
        if layer < first_shared:
            cache = KvCache(layer, model.kv_heads, model.head_dim, window)
            has_values = bool(window) or not config.flag("attention_k_eq_v", False)
            stores[window] = store(model, normed, cache, angles[window], has_values)
        elif window not in stores:
            raise config.error(f"num_kv_shared_layers leaves layer {layer} no cache to share")
        elif config.flag("use_double_wide_mlp", False):
            model = replace(model, mlp_width=2 * model.mlp_width)
        attended = attention(model, normed, f"{name}.self_attn", stores[window], angles[window])
        x = Add(x, model.norm(attended, f"{name}.post_attention_layernorm"))
        x = Add(
            x,
            model.norm(feed_forward(model, config, x, layer), f"{name}.post_feedforward_layernorm"),
        )
        if extra:
            gate = Activate(linear(x, f"{name}.per_layer_input_gate", size), model.activation)
            gated = Multiply(gate, Slice(extra, layer * size, size))
            added = linear(gated, f"{name}.per_layer_projection", x.width)
            x = Add(x, model.norm(added, f"{name}.post_per_layer_input_norm"))
        x = ScaleByWeight(x, Weight(f"{name}.layer_scalar", (1,)))
        residuals.append(x)
    cap = config.get("final_logit_softcapping") and config.number("final_logit_softcapping")
    return whole.head(residuals, cap=cap)
