"""Reads what some of GGUF's architectures say in their own way, or leave to the reader."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from forerun.checkpoints.gguf import naming
from forerun.settings import ModelConfig

Values = dict[str, Any]  # of a config
GEMMA_27B_LAYERS = 62
FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
HEADS, KV_HEADS, MLP_WIDTH = (
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
)


def size_of_layers(own: ModelConfig, key: str, default: int | None = None) -> int:
    """Returns a size, which a file may give layer by layer. Then it is the first that is not 0."""
    sizes = own.get(key)
    if isinstance(sizes, list):
        if key == HEADS and len({str(each) for each in sizes if each}) > 1:
            raise own.error(
                f"{own.prefix}{key} differs from layer to layer, which is not supported"
            )
        own = own.changed(**{own.prefix + key: next(filter(None, sizes), None)})
    return own.size(key, default)


class Stored(NamedTuple):
    """Holds what a file says, and the config that its usual keys make."""

    own: ModelConfig  # the keys of its architecture
    tensors: Collection[str]
    divisors: Mapping[str, list[float]]
    config: Values

    def by_layer(self, key: str) -> list[Any]:
        count, values = self.config["num_hidden_layers"], self.own.get(key)
        if not isinstance(values, list):
            return [values] * min(count, len(self.tensors))
        if len(values) < count:
            raise self.own.error(f"{self.own.prefix}{key} has {len(values)} of {count} layers")
        return values[:count]

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    @property
    def value_dim(self) -> int:
        return self.own.size("ssm.inner_size") // self.own.size("ssm.time_step_rank")


def _bert(file: Stored) -> Values:
    values = {"layer_norm_eps": file.config["rms_norm_eps"]}
    values["type_vocab_size"] = file.own.values.get("tokenizer.ggml.token_type_count")
    head = {"cls.weight", "cls.output.weight"}
    if head.isdisjoint(file.tensors):
        return values
    if not head.issubset(file.tensors):
        raise file.own.error(
            "it lacks one of the two matrices of a reranker's head, so its scores would be wrong. "
            "llama.cpp's converter leaves out BERT's pooler; use the original model."
        )
    labels = file.own.get("classifier.output_labels")
    values["num_labels"] = len(labels) if isinstance(labels, list) else 1
    return values | {"architectures": ["BertForSequenceClassification"]}


def _granite(file: Stored) -> Values:
    file.own.choice("rope.scaling.finetuned", [True], True)  # Here, False means no RoPE at all.
    return _granite_scale(file)


def _granite_scale(file: Stored) -> Values:
    return {"attention_multiplier": 1 / math.sqrt(file.config["head_dim"])} | file.config


def _granite_hybrid(file: Stored) -> Values:
    has_rope, experts = file.own.flag("rope.scaling.finetuned", True), file.own.get("expert_count")
    usual_width = 0 if experts else file.config["intermediate_size"]
    return _granite_scale(file) | {
        "layer_types": [FULL if heads else RECURRENT for heads in file.by_layer(KV_HEADS)],
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": experts or 0,
        "shared_intermediate_size": file.own.size(naming.SHARED_WIDTH, usual_width, least=0),
        "mamba_d_head": file.value_dim,
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
    }


def _gemma3(file: Stored) -> Values:
    config, values = file.config, {}
    if not config["sliding_window"]:  # Then no layer slides, but the family wants a window.
        values = {"sliding_window": config["max_position_embeddings"], "sliding_window_pattern": 1}
    # The file does not hold the scale, and llama.cpp tells it from the model's depth.
    is_large = config["num_hidden_layers"] == GEMMA_27B_LAYERS
    width = config["hidden_size"] // config["num_attention_heads"]
    return values | {
        "query_pre_attn_scalar": width if is_large else config["head_dim"],
        "rope_local_base_freq": file.own.number("rope.freq_base_swa", 1e4),
    }


def _gemma4(file: Stored) -> Values:
    own, slides = file.own, file.by_layer("attention.sliding_window_pattern")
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
    divisors = file.divisors.get(naming.FREQUENCIES, [1.0])
    turned = divisors.count(1)
    if not all(each > 1e20 for each in divisors[turned:]):
        raise own.error(f"{naming.FREQUENCIES} must be ones, and then 1e30 for the resting pairs")
    widths, rope = file.by_layer(MLP_WIDTH), {"rope_theta": own.number("rope.freq_base", 1e6)}
    rope |= {"partial_rotary_factor": turned / len(divisors)}
    per_layer = own.size("embedding_length_per_layer_input", 0, least=0)
    return {
        "head_dim": local_size,
        "global_head_dim": file.config["head_dim"],
        "num_global_key_value_heads": file.by_layer(KV_HEADS)[first_global],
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


def _gpt_oss(file: Stored) -> Values:
    """Its older files do not say that YaRN's ramp is not rounded."""
    base = file.config["rope_theta"]
    file.own.choice("rope.freq_base_swa", [base], base)
    return {"rope_scaling": {"truncate": False, **(file.config["rope_scaling"] or {})}}


def _qwen35(file: Stored) -> Values:
    values: Values = {"linear_value_head_dim": file.value_dim}
    if isinstance(sections := file.own.get("rope.dimension_sections"), list):
        values["mrope_section"] = sections[:3]
    if file.own.get(key := "attention.recurrent_layers") is None:
        return values | {"full_attention_interval": file.own.size("full_attention_interval", 4)}
    return values | {"layer_types": [RECURRENT if each else FULL for each in file.by_layer(key)]}


def _lfm2(file: Stored) -> Values:
    file.own.refuse(["attention.sliding_window"])
    return {
        "layer_types": [FULL if heads else "conv" for heads in file.by_layer(KV_HEADS)],
        "norm_eps": file.config["rms_norm_eps"],
        "num_dense_layers": file.own.size("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": file.own.get("expert_weights_scale") or 1.0,
    }


def _nemotron_h(file: Stored) -> Values:
    own, layers = file.own, zip(file.by_layer(KV_HEADS), file.by_layer(MLP_WIDTH), strict=False)
    mlp = "E" if own.get("expert_count") else "-"
    return {
        "hybrid_override_pattern": "".join(
            mlp if w else "*" if heads else "M" for heads, w in layers
        ),
        "layer_norm_epsilon": file.config["rms_norm_eps"],
        "mamba_head_dim": file.value_dim,
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "n_routed_experts": own.get("expert_count"),
        "norm_topk_prob": own.flag("expert_weights_norm", False),
    }


DIALECTS: dict[str, Callable[[Stored], Values]] = {
    "bert": _bert,
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite_hybrid,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
}
