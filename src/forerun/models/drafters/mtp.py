"""Builds a model's own MTP layer, which counts as one more layer after its last."""

from dataclasses import replace

from forerun.errors import ModelError
from forerun.graph.graph import HIDDEN_STATE, LAYER_STATES, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import concatenated
from forerun.graph.ops.rows import Input
from forerun.model_config import ModelConfig
from forerun.models.blocks import linear
from forerun.models.drafters.parts import SHARED, DrafterGraphs, Target, chain_step
from forerun.models.family import Family


def build(family: Family, config: ModelConfig, target: Target) -> DrafterGraphs:
    if not family.mtp_layer:
        raise ModelError(
            f"{target.name} is a {family.architecture}, for which no MTP layer is supported"
        )
    config.refuse(["mtp_use_dedicated_embeddings"])
    model, angles, mlp = family.mtp_layer(config, ())
    last, name = target.num_layers, f"model.layers.{target.num_layers}"
    model = replace(model, num_layers=last + 1, embedding_name=SHARED + target.embedding.name)

    def step(state: Op) -> Graph:
        both = model.norm(model.embed(), f"{name}.enorm"), model.norm(state, f"{name}.hnorm")
        x = linear(concatenated(*both), f"{name}.eh_proj", model.width)
        x = model.norm(model.layers(x, angles, mlp=mlp, first=last)[-1], f"{name}.shared_head.norm")
        return chain_step(x, x, target.head._replace(name=SHARED + target.head.name))

    final = model.norm(Input(LAYER_STATES, model.width), f"{SHARED}model.norm")
    return DrafterGraphs((last,), step(final), step(Input(HIDDEN_STATE, model.width)))
