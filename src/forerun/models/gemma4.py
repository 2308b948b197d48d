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
from forerun.model_config import ANY_KEY, Keys, ModelConfig
from forerun.models import answers, gemma3, gguf
from forerun.models.blocks import FULL, SLIDING, Decoder, layer_windows, linear, scaled
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.models.family import Family, Naming
from forerun.models.keys import DECODER, WITH_IMAGES
from forerun.models.rope import rope_of_kind, rotary_angles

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
        keys = (each for each in layers.values if str(each).lstrip("0") == str(layer or ""))
        key = next(keys, "")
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
    mixed = experts.mixed(model, normed, routes, f"{name}.mlp")
    dense = model.norm(dense, f"{name}.post_feedforward_layernorm_1")
    return Add(dense, model.norm(mixed, f"{name}.post_feedforward_layernorm_2"))


def layer_inputs(model: Decoder, embedded: Op, size: int) -> Op:
    """Returns the small models' further embedding, which has `size` columns for each layer."""
    width = model.num_layers * size
    table = Embed(Weight("model.embed_tokens_per_layer.weight", (model.vocabulary, width)))
    projected = linear(embedded, "model.per_layer_model_projection", width)
    projected = scaled(projected, 1 / math.sqrt(model.width))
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
        name = f"model.layers.{layer}"
        own = layer_settings(config, layer, SLIDING if window else FULL)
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
        fed = feed_forward(model, config, x, layer)
        x = Add(x, model.norm(fed, f"{name}.post_feedforward_layernorm"))
        if extra:
            gate = Activate(linear(x, f"{name}.per_layer_input_gate", size), model.activation)
            gated = Multiply(gate, Slice(extra, layer * size, size))
            added = linear(gated, f"{name}.per_layer_projection", x.width)
            x = Add(x, model.norm(added, f"{name}.post_per_layer_input_norm"))
        x = ScaleByWeight(x, Weight(f"{name}.layer_scalar", (1,)))
        residuals.append(x)
    cap = config.get("final_logit_softcapping") and config.number("final_logit_softcapping")
    return whole.head(residuals, cap=cap)


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    own, slides = file.own, file.by_layer(gguf.WINDOW_PATTERN)
    local_size = own.size("attention.key_length_swa")
    implied = {
        "attention.value_length_swa": local_size,
        "rope.dimension_count_swa": local_size,
        "rope.dimension_count": file.config["head_dim"],
        "rope.scaling.factor": 1,
        "rope.scale_linear": 1,
    }
    for key, value in implied.items():
        own.choice(key, [value], value)
    first_global = next((layer for layer, each in enumerate(slides) if not each), 0)
    divisors = file.divisors.get(gguf.FREQUENCIES, [1.0])
    turned = divisors.count(1)
    if not all(each > 1e20 for each in divisors[turned:]):
        raise own.error(f"{gguf.FREQUENCIES} must be ones, and then 1e30 for the resting pairs")
    widths, rope = file.by_layer(gguf.MLP_WIDTH), {"rope_theta": own.number("rope.freq_base", 1e6)}
    rope |= {"partial_rotary_factor": turned / len(divisors)}
    per_layer = own.size("embedding_length_per_layer_input", 0, least=0)
    return {
        "head_dim": local_size,
        "global_head_dim": file.config["head_dim"],
        "num_global_key_value_heads": file.by_layer(gguf.KV_HEADS)[first_global],
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in file.tensors,
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": file.config["vocab_size"],
        # The file does not say it. Only the small models, which have those inputs, go without.
        "use_bidirectional_attention": None if per_layer else "vision",
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": bool(own.get("expert_count")),
        "top_k_experts": own.get("expert_used_count"),
        "partial_rotary_factor": None,
        "rope_scaling": None,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": own.number("rope.freq_base_swa", 1e4)},
            FULL: {"rope_type": "proportional", **rope},
        },
    }


def _to_gguf(model: gguf.Built) -> gguf.Values:
    config, caches = model.config, model.caches
    table = next((w for w in model.graph.weights if "embed_tokens_per_layer" in w.name), None)
    return {
        gguf.KV_HEADS: model.kv_heads,
        gguf.MLP_WIDTH: model.mlp_widths,
        gguf.WINDOW_PATTERN: [cache.window > 0 for cache in caches],
        "embedding_length_per_layer_input": table.shape[1] // len(caches) if table else 0,
        "final_logit_softcapping": float(config.get("final_logit_softcapping", 0)),
        **dict.fromkeys(("attention.key_length", "attention.value_length"), caches[-1].head_dim),
        **dict.fromkeys(LOCAL_SIZE_KEYS.split(), config.size("head_dim")),
    } | gemma3.to_gguf(model)


LOCAL_SIZE_KEYS = "attention.key_length_swa attention.value_length_swa rope.dimension_count_swa"
GGUF_TENSORS = {
    **gemma3.GGUF.tensors,
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "mlp.gate.per_expert_scale": "ffn_down_exps.scale",
}
GGUF = gguf.Architecture(
    ("gemma4", "gemma4_unified", "gemma4_unified_text", "gemma4_text"),
    "gemma4_text",
    merges_by_rank=True,
    tensors=GGUF_TENSORS,
    has_frequency_tensors=True,
    numbers={"final_logit_softcapping": "final_logit_softcapping"},
    sizes={"attention.shared_kv_layers": "num_kv_shared_layers"},
    expert_sizes={gguf.EXPERT_WIDTH: "moe_intermediate_size"},
    read=_from_gguf,
    read_keys=f"{LOCAL_SIZE_KEYS} rope.freq_base_swa embedding_length_per_layer_input",
    write=_to_gguf,
    global_rope=gemma3.GGUF.global_rope,
)
OLLAMA = [
    gguf.Dialect(
        "gemma4",
        keys={"attention.global_head_count_kv": None},  # The tensors' shapes hold it too.
        values={"tokenizer.ggml.model": gguf.instead_of("llama", "gemma4")},
        widths={"expert_feed_forward_length": r"ffn_down_exps\.weight"},
        tensors={r"ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale"},
    ),
    gguf.Dialect(
        "gemma4", gguf.has(r"rope_freqs\.weight"), keys={"rope.partial_rotary_factor": None}
    ),
]
RENAMINGS = {
    r"(layers\.\d+)\.experts(\.switch_glu)?\.": r"\1.mlp.experts.",  # MLX has the longer name.
    r"(layers\.\d+)\.router(\.proj)?\.": r"\1.mlp.gate.",
}
QUOTE = '<|"|>'
_CALL = answers.CallRegion(
    rf"<\|tool_call>call:{answers.NAME}", answers.JsonArguments(((QUOTE, QUOTE),)), r"<tool_call\|>"
)
_SYNTAX = answers.CallSyntax(
    answers.trigger_of("<|tool_call>"),
    ("<|tool_call>call:NAME{",),
    "}<tool_call|>",
    "",
    pairs=answers.Pairs("KEY:", "", ",", QUOTE),
)
ANSWERS = answers.AnswerFormat(
    (_CALL,),
    (_SYNTAX,),
    answers.Reasoning("<|channel>thought", "<channel|>"),
    endings=("<|tool_response>", "<turn|>"),
)

FAMILY = Family(
    {
        "Gemma4ForCausalLM": "gemma4_text",
        "Gemma4ForConditionalGeneration": "gemma4",
        "Gemma4UnifiedForCausalLM": "gemma4_unified_text",
        "Gemma4UnifiedForConditionalGeneration": "gemma4_unified",
    },
    build,
    KEYS,
    DEFAULTS,
    Naming(RENAMINGS),
    answer_formats={"<|tool_call>": ANSWERS},
    in_gguf={"gemma4": GGUF},
    in_ollama=OLLAMA,
)
