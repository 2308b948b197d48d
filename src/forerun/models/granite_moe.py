"""Builds Granite with a mixture of experts, and any shared one, in place of each MLP."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, granite
from forerun.models.experts import EXPERT_KEYS, MLX_NAMES, Experts
from forerun.models.family import Family, Naming

DEFAULTS = granite.DEFAULTS | {"num_experts_per_tok": 2}
KEYS = Keys(granite.KEYS, EXPERT_KEYS, read="shared_intermediate_size")


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    shared_width = config.size("shared_intermediate_size", 0, least=0)
    experts = replace(Experts.read(config, 8, "intermediate_size"), shared_width=shared_width)
    return granite.build(config, tensors, experts)


RENAMINGS = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",
    r"\.mlp\.input_linear\.weight(?=$|_)": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight(?=$|_)": ".mlp.experts.down_proj",
    r"\.shared_mlp\.input_linear\.": ".mlp.shared_expert.gate_up_proj.",
    r"\.shared_mlp\.output_linear\.": ".mlp.shared_expert.down_proj.",
} | MLX_NAMES
GGUF = granite.GGUF._replace(
    model_types=("granitemoe",),
    expert_type="granitemoeshared",
    expert_sizes={gguf.SHARED_WIDTH: "shared_intermediate_size"},
)

FAMILY = Family(
    {"GraniteMoeForCausalLM": "granitemoe", "GraniteMoeSharedForCausalLM": "granitemoeshared"},
    build,
    KEYS,
    DEFAULTS,
    Naming(RENAMINGS),
    in_gguf={"granitemoe": GGUF},
)
