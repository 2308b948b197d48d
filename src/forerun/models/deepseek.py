"""Builds the models with latent attention: DeepSeek V2 and V3, and GLM-4.7-Flash.

A position is cached as one latent and one rotated key, which all heads share. Each head takes its
query into the latent's space, and its result back out. Expanding the latents would round otherwise,
so prompts take this form too.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.graph.ops.elementwise import Gather, Join, Slice
from forerun.graph.ops.experts import Route
from forerun.graph.ops.linear import HeadLinear
from forerun.graph.ops.norm import RmsNorm
from forerun.graph.ops.rope import Rope
from forerun.graph.weights import Cut, Weight
from forerun.layout import BLOCK_VALUES, MAX_CACHED_DIM, MAX_EXPERTS, MAX_HEAD_DIM
from forerun.model_config import Keys, ModelConfig
from forerun.models import blocks, gguf, rope
from forerun.models.blocks import Decoder, linear
from forerun.models.experts import EXPERT_KEYS, MLX_NAMES, Experts
from forerun.models.family import Family, Naming
from forerun.models.keys import DECODER

V2, V3, GLM = "deepseek_v2", "deepseek_v3", "glm4_moe_lite"
ARCHITECTURES = {
    "DeepseekV2ForCausalLM": V2,
    "DeepseekV3ForCausalLM": V3,
    "Glm4MoeLiteForCausalLM": GLM,
}
# These are transformers' defaults for V2, V3 and GLM.
DEFAULTS = {
    "max_position_embeddings": (2048, 4096, 202752),
    "rms_norm_eps": (1e-6, 1e-6, 1e-5),
    "q_lora_rank": (1536, 1536, 768),
    "kv_lora_rank": (512, 512, 512),
    "qk_rope_head_dim": (64, 64, 64),
    "qk_nope_head_dim": (128, 128, 192),
    "v_head_dim": (128, 128, 256),
    "first_k_dense_replace": (0, 3, 1),
    "moe_intermediate_size": (1407, 2048, 1536),
    "n_routed_experts": (64, 256, 64),
    "n_shared_experts": (2, 1, 1),
    "num_experts_per_tok": (None, 8, 4),
    "n_group": (1, 8, 1),
    "topk_group": (1, 4, 1),
    "routed_scaling_factor": (1, 2.5, 1.8),
}
KEYS = Keys(
    DECODER,
    EXPERT_KEYS,
    read=f"""{" ".join(DEFAULTS)} attention_bias mlp_bias rope_interleave mlp_layer_types
    scoring_func topk_method norm_topk_prob""",
    harmless="qk_head_dim num_nextn_predict_layers num_mtp_layers ep_size aux_loss_alpha seq_aux",
    only={"moe_layer_freq": [1]},
    unsupported="index_topk llama_4_scaling",
)
INNER_EPSILON = 1e-6  # The norms of the two latents have it, whatever the config says.
GLM_VOCABULARY, GLM_LAYERS = 154880, 47


def _kind(config: ModelConfig) -> str:
    named = (ARCHITECTURES.get(name) for name in config.architectures)
    return next(filter(None, named), None) or config.choice("model_type", [V2, V3, GLM], None)


def _completed(config: ModelConfig) -> ModelConfig:
    """Returns the config with its kind's defaults. A key that is there and null stays off."""
    column = [V2, V3, GLM].index(_kind(config))
    absent = {key: each[column] for key, each in DEFAULTS.items() if key not in config.values}
    return config.changed(**absent)


class LatentAttention:
    """Builds a layer's attention over a latent cache."""

    def __init__(self, config: ModelConfig) -> None:
        self._turned = config.size("qk_rope_head_dim", most=MAX_HEAD_DIM)
        self._rank = self._whole_blocks(config, "kv_lora_rank", MAX_CACHED_DIM - self._turned)
        self._key_dim = self._whole_blocks(config, "qk_nope_head_dim", MAX_HEAD_DIM)
        self._value_dim = self._whole_blocks(config, "v_head_dim", MAX_HEAD_DIM)
        self._query_rank = config.size("q_lora_rank", 0, least=0)
        self._has_bias = config.flag("attention_bias", False)
        self._is_interleaved = config.flag("rope_interleave", True)
        self._is_cut = not config.flag("heads_are_apart", False)
        self._angles, rotary = rope.rotary_angles(config, self._turned), rope.Rotary.read(config)
        self._scale = 1 / math.sqrt(self._key_dim + self._turned)
        if rotary.kind != "default" and rotary.scaling.get("mscale_all_dim"):
            gain = rotary.gain(rotary.scaling.number("mscale_all_dim"))
            self._scale *= gain * gain

    @staticmethod
    def _whole_blocks(config: ModelConfig, key: str, most: int) -> int:
        if (size := config.size(key, most=most)) % BLOCK_VALUES:
            raise config.error(
                f"{key}={size} is not supported, since it is no multiple of {BLOCK_VALUES}"
            )
        return size

    def __call__(self, model: Decoder, x: Op, layer: int) -> Op:
        name, heads, rank = f"model.layers.{layer}.self_attn", model.heads, self._rank
        widths = [rank, self._turned]
        latent, key = blocks.stacked_linears(
            x, f"{name}.kv_a_proj_with_mqa", widths, self._has_bias
        )
        latent = self._normed(latent, f"{name}.kv_a_layernorm")
        cache = KvCache(layer, 1, sum(widths), latent_dim=rank)
        stored = StoreKv(Join(latent, self._rotated(key)), latent, cache)

        size = self._key_dim + self._turned
        if self._query_rank:
            low = linear(x, f"{name}.q_a_proj", self._query_rank, self._has_bias)
            both = linear(
                self._normed(low, f"{name}.q_a_layernorm"), f"{name}.q_b_proj", heads * size
            )
        else:
            both = linear(x, f"{name}.q_proj", heads * size)
        to_latent, from_latent = self._by_head(name, heads)
        absorbed = HeadLinear(Slice(both, 0, self._key_dim, size), to_latent)
        turned = self._rotated(Slice(both, self._key_dim, self._turned, size))
        mixed = HeadLinear(Attend(Join(absorbed, turned, heads), stored, self._scale), from_latent)
        return linear(mixed, f"{name}.o_proj", x.width, self._has_bias, row_parallel=True)

    def _by_head(self, name: str, heads: int) -> tuple[Weight, Weight]:
        """Returns the two halves of kv_b_proj, of which the keys' is transposed."""
        rank, keys, values = self._rank, self._key_dim, self._value_dim
        whole = f"{name}.kv_b_proj.weight", (heads * (keys + values), rank)
        cuts = (Cut(*whole, 0, True), Cut(*whole, keys)) if self._is_cut else (None, None)
        return (
            Weight(f"{name}.k_b_proj.weight", (rank, keys), experts=heads, cut=cuts[0]),
            Weight(f"{name}.v_b_proj.weight", (values, rank), experts=heads, cut=cuts[1]),
        )

    @staticmethod
    def _normed(x: Op, name: str) -> Op:
        return RmsNorm(x, Weight(f"{name}.weight", (x.width,)), INNER_EPSILON)

    def _rotated(self, x: Op) -> Op:
        """Turns each head. Pairs that are neighbours become halves, in queries and keys alike."""
        size = self._turned
        if self._is_interleaved:
            halves = [*range(0, size, 2), *range(1, size, 2)]
            x = Gather(x, tuple(head + i for head in range(0, x.width, size) for i in halves))
        return Rope(x, self._angles, size)


def _dense_layers(config: ModelConfig, count: int) -> frozenset[int]:
    first = config.size("first_k_dense_replace", 0, least=0)
    usual = ["dense" if layer < first else "sparse" for layer in range(count)]
    kinds = blocks.layer_kinds(
        config, {k: k for k in ("dense", "sparse")}, usual, "mlp_layer_types"
    )
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "dense")


def _experts(config: ModelConfig, num_layers: int) -> Experts:
    experts = Experts.read(config, 0, "moe_intermediate_size")
    if _kind(config) == V2:
        config.choice("scoring_func", ["softmax"], "softmax")
        config.refuse(["norm_topk_prob"])  # transformers and DeepSeek's own code differ in it.
        is_grouped = (
            config.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy") != "greedy"
        )
        experts = replace(experts, normalizes=False, factor=config.number("routed_scaling_factor"))
    else:
        config.choice("scoring_func", ["sigmoid"], "sigmoid")
        is_grouped = bool(config.choice("topk_method", ["noaux_tc"], "noaux_tc"))
        experts = experts.with_sigmoids(config.changed(n_group=1), 1e-20, has_correction=True)
    groups = config.size("n_group", 1) if is_grouped else 1
    kept = config.size("topk_group", 1, most=groups) if groups > 1 else 1
    size, rest = divmod(experts.count, groups)
    if kept < groups and (rest or size < 2 or kept * size < experts.choices):
        raise config.error(
            f"n_group={groups} with topk_group={kept} does not fit {experts.count} experts"
        )
    return replace(
        experts,
        shared_width=experts.width * config.size("n_shared_experts", 0, least=0),
        dense_layers=_dense_layers(config, num_layers),
        groups=groups if kept < groups else 0,
        kept_groups=kept if kept < groups else 0,
    )


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    config = _completed(config)
    config.size("num_attention_heads", most=MAX_EXPERTS)
    model = Decoder.read(config.changed(head_dim=1, num_key_value_heads=1), tensors)
    model = replace(model, mlp_bias=config.flag("mlp_bias", False))
    experts = _experts(config, model.num_layers) if config.get("n_routed_experts") else None
    mixers = dict.fromkeys(range(model.num_layers), LatentAttention(config))
    return model.head(model.layers(model.embed(), None, mlp=experts, mixers=mixers))


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    own, config, turned = file.own, file.config, file.own.size("rope.dimension_count")
    # Early files of GLM do not say that they route by sigmoids.
    is_glm = (config["vocab_size"], config["num_hidden_layers"]) == (GLM_VOCABULARY, GLM_LAYERS)
    gating = own.choice("expert_gating_func", [0, 1, gguf.SIGMOID_GATING], 0)
    is_sigmoid = gating == gguf.SIGMOID_GATING or (is_glm and not gating)
    key_dim, value_dim = (
        own.size(f"attention.{part}_length_mla", own.get(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    scaling = config["rope_scaling"]
    if scaling and own.get(key := "rope.scaling.yarn_log_multiplier"):
        scaling = scaling | dict.fromkeys(("mscale", "mscale_all_dim"), 10 * own.number(key))
    return {
        "model_type": V3 if is_sigmoid else V2,
        "topk_method": "noaux_tc" if is_sigmoid else "group_limited_greedy",
        "n_group": own.size("expert_group_count", 0, least=0) or 1,
        "topk_group": own.size("expert_group_used_count", 0, least=0) or 1,
        "n_routed_experts": config.get("num_experts"),
        "n_shared_experts": own.size("expert_shared_count", 0, least=0),
        "norm_topk_prob": own.flag("expert_weights_norm", False),
        "routed_scaling_factor": own.get("expert_weights_scale") or 1,
        "first_k_dense_replace": own.size("leading_dense_block_count", 0, least=0),
        "q_lora_rank": own.size("attention.q_lora_rank", 0, least=0),
        "kv_lora_rank": own.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key_dim - turned,
        "v_head_dim": value_dim,
        "heads_are_apart": file.has(".attn_k_b.weight"),
        "attention_bias": file.has(".attn_kv_a_mqa.bias"),
        "partial_rotary_factor": 1,
        "rope_scaling": scaling,
    }


def _to_gguf(model: gguf.Built) -> gguf.Values:
    config = _completed(model.config)
    if not config.flag("rope_interleave", True):
        raise config.error("GGUF's deepseek2 cannot hold rope_interleave=False")
    turned, layers = config.size("qk_rope_head_dim"), model.graph.layers
    routes = [op for op in model.graph.ops if isinstance(op, Route)]
    values: gguf.Values = {
        "attention.kv_lora_rank": config.size("kv_lora_rank"),
        "attention.q_lora_rank": config.size("q_lora_rank", 0, least=0),
        "attention.value_length": config.size("kv_lora_rank"),
        "attention.key_length_mla": config.size("qk_nope_head_dim") + turned,
        "attention.value_length_mla": config.size("v_head_dim"),
        "rope.dimension_count": turned,
        "leading_dense_block_count": len(layers) - len(routes),
        "expert_shared_count": config.size("n_shared_experts", 0, least=0),
        gguf.EXPERT_WIDTH: config.size("moe_intermediate_size"),
    }
    for route in routes[:1]:
        values |= {
            "expert_gating_func": gguf.SIGMOID_GATING if route.is_sigmoid else 1,
            "expert_weights_norm": route.normalizes,
            "expert_weights_scale": float(route.factor),
            "expert_group_count": route.groups or 1,
            "expert_group_used_count": route.kept_groups or 1,
        }
    if (scaling := rope.Rotary.read(config).scaling).get("mscale_all_dim"):
        values["rope.scaling.yarn_log_multiplier"] = 0.1 * scaling.number("mscale_all_dim")
        values["rope.scaling.attn_factor"] = None  # The multiplier implies it.
    return values


_PARTS = {"q_a_proj": "q_a", "q_a_layernorm": "q_a_norm", "kv_a_layernorm": "kv_a_norm"}
_PARTS |= {f"{part}_b_proj": f"{part}_b" for part in ("q", "k", "v", "kv")}
GGUF = gguf.Architecture(
    (V2, V3, GLM),
    V3,
    tensors={f"self_attn.{ours}": f"attn_{theirs}" for ours, theirs in _PARTS.items()}
    | {"self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa"},
    expert_sizes={gguf.EXPERT_WIDTH: "moe_intermediate_size"},
    read=_from_gguf,
    read_keys="""attention.q_lora_rank attention.kv_lora_rank attention.value_length
    attention.key_length_mla attention.value_length_mla leading_dense_block_count expert_gating_func
    expert_weights_norm expert_weights_scale expert_group_count expert_group_used_count
    rope.scaling.yarn_log_multiplier""",
    write=_to_gguf,
    global_rope=_completed,
)
OLLAMA = [
    # There the keys that end in `mla` have the latent's sizes, and the plain ones a head's.
    gguf.Dialect(
        "glm4moelite",
        usual_architecture="deepseek2",
        keys=dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla"]),
        values={gguf.PRE: lambda _: "glm4"},
    ),
    # Its converter writes these as empty or 0 for a model that has no scaling.
    gguf.Dialect(
        "deepseek2",
        values={
            f"rope.scaling.{key}": lambda value: value or None
            for key in ("type", "factor", "original_context_length")
        },
    ),
]

FAMILY = Family(
    ARCHITECTURES,
    build,
    KEYS,
    {},
    Naming({r"\.shared_experts\.": ".shared_expert."} | MLX_NAMES),
    in_gguf={"deepseek2": GGUF},
    in_ollama=OLLAMA,
    context_length=lambda config: rope.context_length(_completed(config)),
)
