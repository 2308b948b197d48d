"""Writes what some of GGUF's architectures say in their own way."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.gguf import naming
from forerun.checkpoints.gguf.dialects import KV_HEADS, MLP_WIDTH
from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.ops.attention import Attend
from forerun.graph.ops.experts import Route
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.recurrent import Scan
from forerun.graph.ops.rope import RopeCosSin
from forerun.graph.weights import Weight
from forerun.runner.model import Model

LAYER_PART = re.compile(r"model\.layers\.(\d+)\.(.+)")


class Layers(NamedTuple):
    """Holds each layer's sizes, with 0 where it has no such part."""

    kv_heads: list[int]
    head_dims: list[int]
    windows: list[int]
    mlp_widths: list[int]  # of its dense MLP, or else of one expert

    @classmethod
    def of(cls, graph: Graph) -> "Layers":
        parts = {(int(m[1]), m[2]): w for w in graph.weights if (m := LAYER_PART.match(w.name))}
        count = 1 + max(layer for layer, _ in parts)
        attention = {
            op.weight: op.x.inputs().get("x", op.x)  # A gate may lie between the two.
            for op in graph.ops
            if isinstance(op, Linear)
        }
        rows = []
        for layer in range(count):
            op = attention.get(parts.get((layer, "self_attn.o_proj.weight"), Weight("", ())))
            downs = (parts.get((layer, f"mlp.{n}down_proj.weight")) for n in ("", "experts."))
            width = next((each.shape[1] for each in downs if each), 0)
            cache = op.cache if isinstance(op, Attend) else KvCache(0, 0, 0)
            rows.append((cache.heads, cache.head_dim, cache.window, width))
        return cls(*map(list, zip(*rows, strict=True)))


def dialect_keys(name: str, model: Model, layers: Layers) -> dict[str, Any]:
    """Returns the keys that only this architecture has, or that it gives layer by layer."""
    ops, config = model.graph.ops, model.config
    route = next((op for op in ops if isinstance(op, Route)), None)
    if name.startswith("qwen35"):
        pairs = next(op.width // 2 for op in ops if isinstance(op, RopeCosSin))
        return {
            "attention.recurrent_layers": [not heads for heads in layers.kv_heads],
            "rope.dimension_sections": [*((pairs + 2 - axis) // 3 for axis in range(3)), 0],
        }
    if name.startswith("lfm2"):
        keys: dict[str, Any] = {
            KV_HEADS: layers.kv_heads,
            "shortconv.l_cache": config.size("conv_L_cache", 3),
        }
        if route:
            keys[MLP_WIDTH] = layers.mlp_widths[0]
            keys["leading_dense_block_count"] = config.size("num_dense_layers", 2, least=0)
            keys["expert_gating_func"] = naming.SIGMOID_GATING
        return keys
    if name == "granitehybrid":
        has_rope = any(isinstance(op, RopeCosSin) for op in ops)
        return {KV_HEADS: layers.kv_heads, "rope.scaling.finetuned": has_rope}
    if name.startswith("nemotron_h"):
        return {
            KV_HEADS: layers.kv_heads,
            MLP_WIDTH: layers.mlp_widths,
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
            **(
                {"expert_weights_norm": route.normalizes, "expert_shared_count": 1} if route else {}
            ),
        }
    if name == "gemma4":
        table = next((w for w in model.graph.weights if "embed_tokens_per_layer" in w.name), None)
        local = (
            "attention.key_length_swa",
            "attention.value_length_swa",
            "rope.dimension_count_swa",
        )
        return {
            KV_HEADS: layers.kv_heads,
            MLP_WIDTH: layers.mlp_widths,
            "attention.sliding_window_pattern": [window > 0 for window in layers.windows],
            "embedding_length_per_layer_input": table.shape[1] // len(layers.windows)
            if table
            else 0,
            "final_logit_softcapping": float(config.get("final_logit_softcapping", 0)),
            **dict.fromkeys(local, config.size("head_dim")),
        }
    return {}


def head_order(model: Model, weight: Weight, to_groups: bool = False) -> NDArray[np.intp] | None:
    """Returns the order that GGUF gives the rows of a Qwen3.5 weight, or out_proj's columns.

    There, heads take turns in their keys, where in the checkpoint neighbours share one. With
    `to_groups`, it returns the way back.
    """
    if ".linear_attn." not in weight.name or ".norm." in weight.name:
        return None
    scan = next(op for op in model.graph.ops if isinstance(op, Scan))
    heads = np.argsort(scan.key_heads, kind="stable")
    heads = heads if to_groups else heads.reshape(max(scan.key_heads) + 1, -1).T
    size = weight.shape[-1 if "out_proj" in weight.name else 0]
    shared = 2 * scan.keys.width * (weight.run or 1) * bool(re.search("qkv|conv1d", weight.name))
    own = np.arange(shared, size).reshape(heads.size, -1)[heads.reshape(-1)]
    return np.concatenate([np.arange(shared), own.reshape(-1)])
