"""Builds a model's own MTP layer, which counts as one more layer after its last."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import HIDDEN_STATE, LAYER_STATES, Graph
from forerun.graph.op import Op
from forerun.graph.ops.rows import Input
from forerun.models import Definition, nemotron_h, qwen3_5
from forerun.models.blocks import FULL, Block, Decoder, concatenated, layer_kinds, linear
from forerun.models.drafters.parts import SHARED, DrafterGraphs, Target, chain_step
from forerun.settings import ModelConfig

Layer = tuple[Decoder, Op | None, Block | None]  # with its angles, and what stands for its MLP


def _nemotron(config: ModelConfig, tensors: Collection[str]) -> Layer:
    config.choice("mtp_hybrid_override_pattern", ["*E"], "*E")
    kinds = layer_kinds(config, nemotron_h.KINDS, [FULL, "moe"], "mtp_layers_block_type")
    if kinds != ["*", "E"]:
        raise config.error("mtp_layers_block_type must list attention and then moe")
    return nemotron_h.decoder(config, tensors), None, nemotron_h.block_of(config, "E")


LAYERS = {qwen3_5.__name__: qwen3_5.decoder, nemotron_h.__name__: _nemotron}


def is_supported(family: Definition) -> bool:
    return family.build.__module__ in LAYERS


def build(family: Definition, config: ModelConfig, target: Target) -> DrafterGraphs:
    config.refuse(["mtp_use_dedicated_embeddings"])
    model, angles, mlp = LAYERS[family.build.__module__](config, ())
    last, name = target.num_layers, f"model.layers.{target.num_layers}"
    model = replace(model, num_layers=last + 1, embedding_name=SHARED + target.embedding.name)

    def step(state: Op) -> Graph:
        both = model.norm(model.embed(), f"{name}.enorm"), model.norm(state, f"{name}.hnorm")
        x = linear(concatenated(*both), f"{name}.eh_proj", model.width)
        x = model.norm(model.layers(x, angles, mlp=mlp, first=last)[-1], f"{name}.shared_head.norm")
        return chain_step(x, x, target.head._replace(name=SHARED + target.head.name))

    final = model.norm(Input(LAYER_STATES, model.width), f"{SHARED}model.norm")
    return DrafterGraphs((last,), step(final), step(Input(HIDDEN_STATE, model.width)))
