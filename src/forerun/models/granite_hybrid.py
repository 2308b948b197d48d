"""Builds Granite 4, in which most layers may be Mamba-2, and experts may join each MLP."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.graph.ops.experts import Route
from forerun.graph.ops.recurrent import Scan
from forerun.graph.ops.rope import RopeCosSin
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, granite, granite_moe
from forerun.models.blocks import FULL, layer_kinds
from forerun.models.experts import Experts
from forerun.models.family import Family
from forerun.models.recurrent import (
    RECURRENT,
    Mamba2,
    ScanSizes,
    gguf_sizes,
    gguf_tensors,
    step_limits,
)

DEFAULTS = granite.DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
}
KINDS = {"mamba": RECURRENT, RECURRENT: RECURRENT, "attention": FULL, FULL: FULL}
SCAN_KEYS = "mamba_n_heads mamba_n_groups mamba_d_head mamba_d_state mamba_d_conv"
KEYS = Keys(
    granite_moe.KEYS,
    read=f"""{SCAN_KEYS} mamba_expand mamba_proj_bias mamba_conv_bias time_step_limit
    position_embedding_type layers_block_type""",
    harmless="mamba_chunk_size",
    only={"normalization_function": ["rmsnorm"]},
)


def mamba(config: ModelConfig) -> Mamba2:
    config.choice("hidden_act", ["silu"], "silu")
    if config.get("mamba_d_head", "auto") == "auto":
        width = int(config.number("mamba_expand", 2) * config.size("hidden_size"))
        config = config.changed(mamba_d_head=width // config.size("mamba_n_heads"))
    biases = config.flag("mamba_proj_bias", False), config.flag("mamba_conv_bias", True)
    return Mamba2(ScanSizes.read(config, SCAN_KEYS), *biases, step_limits(config))


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    key = "layers_block_type" if config.get("layers_block_type") else "layer_types"
    usual = [RECURRENT] * config.size("num_hidden_layers", most=4096)
    kinds = layer_kinds(config, KINDS, usual, key)
    mixers = {layer: mamba(config) for layer, kind in enumerate(kinds) if kind == RECURRENT}
    width, experts = config.size("shared_intermediate_size", least=0), None
    if config.get("num_local_experts"):
        experts = replace(Experts.read(config, 8, "intermediate_size"), shared_width=width)
    else:
        config = config.changed(intermediate_size=width)
    has_rope = config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    return granite.build(config, tensors, experts, mixers, has_rope)


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    has_rope, experts = file.own.flag("rope.scaling.finetuned", True), file.own.get("expert_count")
    usual_width = 0 if experts else file.config["intermediate_size"]
    return granite.attention_scale(file) | {
        "layer_types": [FULL if heads else RECURRENT for heads in file.by_layer(gguf.KV_HEADS)],
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": experts or 0,
        "shared_intermediate_size": file.own.size(gguf.SHARED_WIDTH, usual_width, least=0),
        "mamba_d_head": file.value_dim,
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
    }


def _to_gguf(model: gguf.Built) -> gguf.Values:
    return {gguf.KV_HEADS: model.kv_heads, "rope.scaling.finetuned": model.graph.has(RopeCosSin)}


def _gguf_name(graph: Graph) -> str | None:
    """As llama.cpp's converter does, it writes a model without recurrent layers as Granite 3."""
    if graph.has(Scan) or not graph.has(RopeCosSin):
        return None
    return "granitemoe" if graph.has(Route) else "granite"


GGUF = granite_moe.GGUF._replace(
    model_types=("granitemoehybrid",),
    expert_type="granitemoehybrid",
    tensors=gguf_tensors("mamba"),
    sizes=gguf_sizes(SCAN_KEYS),
    read=_from_gguf,
    read_keys="ssm.inner_size",
    write=_to_gguf,
)

FAMILY = Family(
    {"GraniteMoeHybridForCausalLM": "granitemoehybrid"},
    build,
    KEYS,
    DEFAULTS,
    granite_moe.FAMILY.naming,
    in_gguf={"granitehybrid": GGUF},
    gguf_name=_gguf_name,
)
