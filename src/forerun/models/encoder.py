"""Defines the parts that encoders of text and of images share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from forerun.graph.caches import KvCache
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.graph.ops.elementwise import Activate
from forerun.graph.ops.rope import Rope
from forerun.graph.weights import Weight
from forerun.layout import MAX_HEAD_DIM, Activation
from forerun.model_config import ModelConfig
from forerun.models import blocks
from forerun.models.blocks import layer_norm, linear

ACTIVATIONS = blocks.ACTIVATIONS | {"gelu": Activation.GELU}


@dataclass(frozen=True)
class Encoder:
    """Holds an encoder's sizes, and builds its blocks. Each row sees the whole input."""

    width: int
    mlp_width: int
    num_layers: int
    heads: int
    head_dim: int
    epsilon: float
    activation: Activation

    @classmethod
    def read(cls, config: ModelConfig) -> Self:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads", most=4096)
        return cls(
            width,
            config.size("intermediate_size"),
            config.size("num_hidden_layers", most=4096),
            heads,
            config.size("head_dim", width // heads, most=MAX_HEAD_DIM),
            config.number("layer_norm_eps"),
            ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, None)],
        )

    def norm(self, x: Op, name: str) -> Op:
        return layer_norm(x, Weight(f"{name}.weight", (x.width,)), self.epsilon)

    def attention(self, queries: Op, keys: Op, values: Op, scale: float | None = None) -> Attend:
        """Attends both ways. No later step reads the keys, so all layers use one cache in turn."""
        stored = StoreKv(keys, values, KvCache(0, keys.width // self.head_dim, self.head_dim))
        return Attend(queries, stored, scale or 1 / math.sqrt(self.head_dim), is_causal=False)

    def rotary_attention(self, projected: Sequence[Op], angles: Op, reach: int = 0) -> Op:
        """Attends with the `projected` queries, keys and values, once the first two are turned."""
        queries, keys = (Rope(each, angles, self.head_dim) for each in projected[:2])
        return replace(self.attention(queries, keys, projected[2]), reach=reach)

    def mean(self, x: Op) -> Op:
        """Gives each row the mean of its input's rows, as attention whose scores are all 0 does."""
        return replace(self.attention(x, x, x), scale=0.0)

    def mlp(self, x: Op, up: str, down: str) -> Op:
        inner = Activate(linear(x, up, self.mlp_width, bias=True), self.activation)
        return linear(inner, down, self.width, bias=True)


def table(name: str, rows: int, width: int) -> Weight:
    """Returns a table of positions or token types, which is never quantized."""
    return Weight(name, (rows, width), is_sensitive=True)
