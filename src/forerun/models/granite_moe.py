"""Builds Granite with a mixture of experts, and any shared one, in place of each MLP."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.models import granite
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.settings import Keys, ModelConfig

DEFAULTS = granite.DEFAULTS | {"num_experts_per_tok": 2}
KEYS = Keys(granite.KEYS, EXPERT_KEYS, read="shared_intermediate_size")


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    shared_width = config.size("shared_intermediate_size", 0, least=0)
    experts = replace(Experts.read(config, 8, "intermediate_size"), shared_width=shared_width)
    return granite.build(config, tensors, experts)
