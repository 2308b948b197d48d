"""The parts that decoder models share, under Hugging Face's tensor names."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from forerun.graph.ops import (
    Activate,
    Add,
    Attention,
    CacheShape,
    Embed,
    Graph,
    Linear,
    Multiply,
    Op,
    RmsNorm,
    Rope,
    Scale,
    Select,
    Weight,
)
from forerun.layout import MAX_HEAD_DIM, Activation
from forerun.settings import Settings

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Keys with which relatives of these families ask for what none of them has here.
UNSUPPORTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "num_local_experts",
    "num_experts",
    "clip_qkv",
    "alibi",
    "rope_interleaved",
    "use_mrope",
    "use_qk_norm",
    "no_rope_layers",
    "dual_chunk_attention_config",
)
SLIDING, FULL = "sliding_attention", "full_attention"


def linear(x: Op, name: str, channels: int, bias: bool = False) -> Op:
    offsets = Weight(f"{name}.bias", (channels,)) if bias else None
    return Linear(x, Weight(f"{name}.weight", (channels, x.width)), offsets)


def stacked_linears(x: Op, name: str, channels: Sequence[int]) -> list[Op]:
    """Several matrices that the checkpoint stores as one, each below the last."""
    return [
        Linear(x, Weight(f"{name}.weight", (count, x.width), end - count, sum(channels)))
        for count, end in zip(channels, accumulate(channels), strict=True)
    ]


def scaled(x: Op, factor: float) -> Op:
    return x if factor == 1 else Scale(x, factor)


def layer_windows(config: Settings, slides: Sequence[bool]) -> list[int]:
    """Each layer's window, or 0. `slides` says which have one, unless `layer_types` does."""
    kinds = config.get("layer_types")
    if kinds is not None:
        if not isinstance(kinds, list) or len(kinds) != len(slides):
            raise config.error(f"layer_types must be a list of {len(slides)} names")
        if others := [kind for kind in kinds if kind not in (SLIDING, FULL)]:
            raise config.error(f"layer_types has {others[0]!r}, which is not supported")
        slides = [kind == SLIDING for kind in kinds]
    window = config.size("sliding_window") if config.get("sliding_window") else 0
    return [window if each else 0 for each in slides]


@dataclass(frozen=True)
class Decoder:
    """A decoder's sizes and options, and its blocks."""

    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    cache: CacheShape
    epsilon: float
    activation: Activation
    embedding_name: str
    head_name: str
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    norms_heads: bool = False  # each head's query and key, before they are rotated
    is_stacked: bool = False  # Q, K and V are one tensor, and gate and up another
    gains_less_one: bool = False

    @classmethod
    def read(
        cls, config: Settings, tensors: Collection[str], activation_key: str = "hidden_act"
    ) -> "Decoder":
        config.refuse(UNSUPPORTED)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads", most=4096)
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error(f"{heads} attention heads do not divide among {kv_heads} KV heads")
        head_dim = config.size("head_dim", width // heads, most=MAX_HEAD_DIM)
        # A head that is in the checkpoint is used whatever the flag says. Tied, either name serves.
        tied = config.flag("tie_word_embeddings", False)
        head_name = EMBEDDING if tied and HEAD not in tensors else HEAD
        return cls(
            vocabulary=config.size("vocab_size"),
            width=width,
            mlp_width=config.size("intermediate_size"),
            heads=heads,
            cache=CacheShape(config.size("num_hidden_layers", most=4096), kv_heads, head_dim),
            epsilon=config.number("rms_norm_eps", 1e-6),
            activation=ACTIVATIONS[config.choice(activation_key, ACTIVATIONS, "silu")],
            embedding_name=head_name if tied and EMBEDDING not in tensors else EMBEDDING,
            head_name=head_name,
            attention_scale=1 / math.sqrt(head_dim),
        )

    def embed(self) -> Op:
        return Embed(Weight(self.embedding_name, (self.vocabulary, self.width)))

    def norm(self, x: Op, name: str, size: int | None = None) -> Op:
        gains = Weight(f"{name}.weight", (size or x.width,), less_one=self.gains_less_one)
        return RmsNorm(x, gains, self.epsilon)

    def attention(self, x: Op, layer: int, angles: Op, window: int) -> Op:
        name, (_, kv_heads, head_dim) = f"model.layers.{layer}.self_attn", self.cache
        widths = [self.heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
        if self.is_stacked:
            queries, keys, values = stacked_linears(x, f"{name}.qkv_proj", widths)
        else:
            queries, keys, values = (
                linear(x, f"{name}.{part}_proj", width, self.qkv_bias)
                for part, width in zip("qkv", widths, strict=True)
            )
        if self.norms_heads:
            queries = self.norm(queries, f"{name}.q_norm", head_dim)
            keys = self.norm(keys, f"{name}.k_norm", head_dim)
        queries, keys = Rope(queries, angles), Rope(keys, angles)
        mixed = Attention(queries, keys, values, layer, self.attention_scale, window)
        return linear(mixed, f"{name}.o_proj", self.width, self.output_bias)

    def gated_mlp(self, x: Op, layer: int) -> Op:
        name = f"model.layers.{layer}.mlp"
        if self.is_stacked:
            gate, up = stacked_linears(x, f"{name}.gate_up_proj", [self.mlp_width] * 2)
        else:
            gate = linear(x, f"{name}.gate_proj", self.mlp_width, self.mlp_bias)
            up = linear(x, f"{name}.up_proj", self.mlp_width, self.mlp_bias)
        gated = Multiply(Activate(gate, self.activation), up)
        return linear(gated, f"{name}.down_proj", self.width, self.mlp_bias)

    def layers(
        self, x: Op, angles: Op, windows: Sequence[int] = (), residual_scale: float = 1
    ) -> Op:
        """All of them, of the usual kind: a norm before attention, and one before the MLP."""
        for layer in range(self.cache.layers):
            name = f"model.layers.{layer}"
            normed = self.norm(x, f"{name}.input_layernorm")
            attended = self.attention(normed, layer, angles, windows[layer] if windows else 0)
            x = Add(x, scaled(attended, residual_scale))
            normed = self.norm(x, f"{name}.post_attention_layernorm")
            x = Add(x, scaled(self.gated_mlp(normed, layer), residual_scale))
        return x

    def head(self, x: Op, logit_scale: float = 1) -> Graph:
        hidden = self.norm(Select(x), "model.norm")
        logits = Linear(hidden, Weight(self.head_name, (self.vocabulary, self.width)))
        return Graph(scaled(logits, logit_scale), self.cache, (hidden,))
