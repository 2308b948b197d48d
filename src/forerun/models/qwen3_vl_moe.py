"""Builds Qwen3-VL's text model with Qwen3-MoE's experts."""

from collections.abc import Collection

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, qwen3_moe, qwen3_vl
from forerun.models.experts import MLX_NAMES
from forerun.models.family import Family, Naming

DEFAULTS = qwen3_vl.SHARED_DEFAULTS | {
    "num_key_value_heads": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
KEYS = Keys(qwen3_vl.KEYS, qwen3_moe.ROUTING_KEYS, unsupported="shared_expert_intermediate_size")


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    config.choice("norm_topk_prob", [True], True)  # vLLM heeds it, and transformers does not.
    experts = qwen3_moe.experts_of(config.over({"norm_topk_prob": True}), 60)
    return qwen3_vl.build(config, tensors, experts)


GGUF = qwen3_vl.GGUF._replace(
    model_types=("qwen3_vl_moe",), expert_type="qwen3_vl_moe", expert_sizes=qwen3_moe.EXPERT_SIZES
)
OLLAMA = gguf.Dialect(
    "qwen3vlmoe",
    lambda file: gguf.own_keys(file).get(gguf.EXPERT_WIDTH) is None,
    widths={gguf.EXPERT_WIDTH: r"ffn_down_exps\.weight"},
)

FAMILY = Family(
    {"Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe"},
    build,
    KEYS,
    DEFAULTS,
    Naming(MLX_NAMES),
    in_gguf={"qwen3vlmoe": GGUF},
    in_ollama=[OLLAMA],
)
