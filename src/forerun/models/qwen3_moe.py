"""Builds Qwen3 with a mixture of experts in place of the MLP of some or all layers."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, llama
from forerun.models.blocks import layer_windows
from forerun.models.experts import EXPERT_KEYS, MLX_NAMES, Experts
from forerun.models.family import Family, Naming
from forerun.models.rope import rotary_angles

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "sliding_window": 4096,
}
ROUTING_KEYS = Keys(
    EXPERT_KEYS, read="moe_intermediate_size decoder_sparse_step mlp_only_layers norm_topk_prob"
)
KEYS = Keys(
    llama.BIASED,
    ROUTING_KEYS,
    read="use_sliding_window sliding_window layer_types",
    harmless="use_qk_norm",  # It always has those norms.
    unsupported="shared_expert_intermediate_size",
)


def experts_of(config: ModelConfig, default_count: int) -> Experts:
    step, listed = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(listed, list) or not all(isinstance(layer, int) for layer in listed):
        raise config.error(f"mlp_only_layers must be a list of layers, got {listed!r:.80}")
    layers = range(config.size("num_hidden_layers", most=4096))
    return replace(
        Experts.read(config, default_count, "moe_intermediate_size"),
        normalizes=config.flag("norm_topk_prob", False),
        dense_layers=frozenset([*listed, *(layer for layer in layers if (layer + 1) % step)]),
    )


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = replace(llama.decoder(config, tensors), qk_norm="head")
    angles = rotary_angles(config, model.head_dim)
    windows = layer_windows(config, [config.flag("use_sliding_window", False)] * model.num_layers)
    return model.head(model.layers(model.embed(), angles, windows, mlp=experts_of(config, 128)))


EXPERT_SIZES = {
    gguf.EXPERT_WIDTH: "moe_intermediate_size",
    gguf.SHARED_WIDTH: "shared_expert_intermediate_size",
}
GGUF = gguf.Architecture(
    ("qwen3_moe",), "qwen3_moe", expert_sizes=EXPERT_SIZES, settings={"norm_topk_prob": True}
)

FAMILY = Family(
    {"Qwen3MoeForCausalLM": "qwen3_moe"},
    build,
    KEYS,
    DEFAULTS,
    Naming(MLX_NAMES),
    in_gguf={"qwen3moe": GGUF},
)
