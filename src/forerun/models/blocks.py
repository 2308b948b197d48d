"""The parts that decoder models share, under Hugging Face's tensor names."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from forerun.graph.ops import (
    Activate,
    Attention,
    CacheShape,
    Embed,
    Linear,
    Multiply,
    Op,
    RmsNorm,
    Rope,
    Select,
    Weight,
)
from forerun.layout import MAX_HEAD_DIM, Activation
from forerun.models.settings import Settings

ACTIVATIONS = {"silu": Activation.SILU, "swish": Activation.SILU}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def linear(x: Op, name: str, channels: int, bias: bool = False) -> Op:
    offsets = Weight(f"{name}.bias", (channels,)) if bias else None
    return Linear(x, Weight(f"{name}.weight", (channels, x.width)), offsets)


@dataclass(frozen=True)
class Decoder:
    """A decoder's sizes, and its blocks."""

    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    cache: CacheShape
    epsilon: float
    activation: Activation
    embedding_name: str
    head_name: str

    @classmethod
    def read(cls, config: Settings, tensors: Collection[str]) -> "Decoder":
        width, heads = config.size("hidden_size"), config.size("num_attention_heads", most=4096)
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error(f"{heads} attention heads do not divide among {kv_heads} KV heads")
        # A head that is in the checkpoint is used whatever the flag says. Tied, either name serves.
        tied = config.flag("tie_word_embeddings", False)
        head_name = EMBEDDING if tied and HEAD not in tensors else HEAD
        return cls(
            vocabulary=config.size("vocab_size"),
            width=width,
            mlp_width=config.size("intermediate_size"),
            heads=heads,
            cache=CacheShape(
                layers=config.size("num_hidden_layers", most=4096),
                heads=kv_heads,
                head_dim=config.size("head_dim", width // heads, most=MAX_HEAD_DIM),
            ),
            epsilon=config.number("rms_norm_eps", 1e-6),
            activation=ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "silu")],
            embedding_name=head_name if tied and EMBEDDING not in tensors else EMBEDDING,
            head_name=head_name,
        )

    def embed(self) -> Op:
        return Embed(Weight(self.embedding_name, (self.vocabulary, self.width)))

    def norm(self, x: Op, name: str) -> Op:
        return RmsNorm(x, Weight(f"{name}.weight", (x.width,)), self.epsilon)

    def attention(self, x: Op, name: str, layer: int, angles: Op, bias: bool) -> Op:
        _, kv_heads, head_dim = self.cache
        queries = linear(x, f"{name}.q_proj", self.heads * head_dim, bias)
        keys = linear(x, f"{name}.k_proj", kv_heads * head_dim, bias)
        values = linear(x, f"{name}.v_proj", kv_heads * head_dim, bias)
        mixed = Attention(
            Rope(queries, angles), Rope(keys, angles), values, layer, 1 / math.sqrt(head_dim)
        )
        return linear(mixed, f"{name}.o_proj", self.width, bias)

    def gated_mlp(self, x: Op, name: str, bias: bool) -> Op:
        gate = Activate(linear(x, f"{name}.gate_proj", self.mlp_width, bias), self.activation)
        up = linear(x, f"{name}.up_proj", self.mlp_width, bias)
        return linear(Multiply(gate, up), f"{name}.down_proj", self.width, bias)

    def head(self, x: Op) -> Op:
        hidden = self.norm(Select(x), "model.norm")
        return Linear(hidden, Weight(self.head_name, (self.vocabulary, self.width)))
