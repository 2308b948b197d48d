"""Defines the parts that decoder models share, under Hugging Face's tensor names."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple

from forerun.graph.caches import KvCache
from forerun.graph.graph import HIDDEN_STATE, LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, ChooseBlocks, StoreKv
from forerun.graph.ops.elementwise import Activate, Add, Multiply, Scale, Slice
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.norm import LayerNorm, RmsNorm
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import Embed, Select
from forerun.graph.weights import Weight
from forerun.layout import MAX_HEAD_DIM, Activation
from forerun.model_config import ModelConfig

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SLIDING, FULL = "sliding_attention", "full_attention"
Norm = Callable[[Op, Weight, float], Op]  # It takes a weight and an epsilon.
Sublayer = Callable[["Decoder", Op, int], Op]  # It builds a part of a layer, on its normed input.


def linear(
    x: Op, name: str, channels: int, bias: bool = False, *, row_parallel: bool = False
) -> Op:
    offsets = Weight(f"{name}.bias", (channels,)) if bias else None
    return Linear(x, Weight(f"{name}.weight", (channels, x.width)), offsets, row_parallel)


def sensitive_linear(x: Op, name: str, channels: int, bias: bool = False) -> Op:
    """Applies a small matrix that routes or gates, and is never quantized."""
    weight = Weight(f"{name}.weight", (channels, x.width), is_sensitive=True)
    return Linear(x, weight, Weight(f"{name}.bias", (channels,)) if bias else None)


def stacked_linears(x: Op, name: str, channels: Sequence[int], bias: bool = False) -> list[Op]:
    """Applies several matrices that the checkpoint stores as one, each below the last."""
    weights = stacked_weights(f"{name}.weight", channels, x.width)
    biases = [each._replace(name=f"{name}.bias", shape=each.shape[:1]) for each in weights]
    return [Linear(x, w, b if bias else None) for w, b in zip(weights, biases, strict=True)]


def stacked_weights(name: str, sizes: Sequence[int], *columns: int) -> list[Weight]:
    """Returns the parts of one tensor, each below the last."""
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [Weight(name, (size, *columns), end - size, sum(sizes)) for size, end in ends]


def rms_norm(x: Op, weight: Weight, epsilon: float) -> Op:
    return RmsNorm(x, weight, epsilon)


def zero_centered_norm(x: Op, weight: Weight, epsilon: float) -> Op:
    """Applies RMSNorm with a weight that is stored with 1 taken off."""
    return RmsNorm(x, weight._replace(zero_centered=True), epsilon)


def layer_norm(x: Op, weight: Weight, epsilon: float) -> Op:
    bias = weight._replace(name=weight.name.removesuffix("weight") + "bias")
    return LayerNorm(x, weight, bias, epsilon)


def scaled(x: Op, factor: float) -> Op:
    return x if factor == 1 else Scale(x, factor)


def soft_capped(x: Op, factor: float, cap: float | None) -> Op:
    """Scales `x`, and keeps the result softly within any `cap`."""
    x = scaled(x, factor / (cap or 1))
    return Scale(Activate(x, Activation.TANH), cap) if cap else x


def layer_kinds(
    config: ModelConfig, kinds: Mapping[str, str], default: Sequence[str], key: str = "layer_types"
) -> list[str]:
    """Returns each layer's kind. `kinds` has the one that each of the config's names means."""
    names = config.get(key, list(default))
    if not isinstance(names, list) or len(names) != len(default):
        raise config.error(f"{key} must be a list of {len(default)} names")
    if others := [name for name in names if name not in list(kinds)]:
        raise config.error(f"{key} has {others[0]!r}, which is not supported")
    return [kinds[name] for name in names]


def require_full_attention(config: ModelConfig, num_layers: int) -> None:
    """Raises if a family without windows has a config that gives some layers one."""
    layer_kinds(config, {FULL: FULL, "attention": FULL}, [FULL] * num_layers)


def layer_windows(config: ModelConfig, slides: Sequence[bool]) -> list[int]:
    """Returns each layer's window, or 0. `slides` says which have one, unless the config does."""
    default = [SLIDING if each else FULL for each in slides]
    kinds = layer_kinds(config, {SLIDING: SLIDING, FULL: FULL}, default)
    window = config.size("sliding_window") if config.get("sliding_window") else 0
    return [window if kind == SLIDING else 0 for kind in kinds]


class Norms(NamedTuple):
    """Names the norm before a part of a layer, and the one after it. Either may be absent."""

    before: str | None
    after: str | None = None


@dataclass(frozen=True)
class Decoder:
    """Holds a decoder's sizes and options, and builds its blocks."""

    vocabulary: int
    width: int
    mlp_width: int
    num_layers: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    activation: Activation
    embedding_name: str
    head_name: str
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    # Before they are rotated, queries and keys may be normed: each head alone, or all as one.
    qk_norm: Literal["head", "whole"] | None = None
    is_stacked: bool = False  # Q, K and V are one tensor, and gate and up another
    normalization: Norm = rms_norm
    mixer_norms: Norms = Norms("input_layernorm")  # noqa: RUF009
    mlp_norms: Norms = Norms("post_attention_layernorm")  # noqa: RUF009
    residual_scale: float = 1
    has_sinks: bool = False
    score_cap: float = 0.0
    gates_attention: bool = False  # Each head's query is followed by a gate for its output.
    is_mlp_gated: bool = True
    query_angles: Op | None = None  # Queries turn by these, if not by the same as the keys.

    @classmethod
    def read(
        cls, config: ModelConfig, tensors: Collection[str], activation_key: str = "hidden_act"
    ) -> "Decoder":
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
            num_layers=config.size("num_hidden_layers", most=4096),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            epsilon=config.number("rms_norm_eps", 1e-6),
            activation=ACTIVATIONS[config.choice(activation_key, ACTIVATIONS, "silu")],
            embedding_name=head_name if tied and EMBEDDING not in tensors else EMBEDDING,
            head_name=head_name,
            attention_scale=1 / math.sqrt(head_dim),
        )

    def embed(self) -> Op:
        return Embed(Weight(self.embedding_name, (self.vocabulary, self.width)))

    def norm(self, x: Op, name: str, size: int | None = None) -> Op:
        return self.normalization(x, Weight(f"{name}.weight", (size or x.width,)), self.epsilon)

    def attention(
        self,
        x: Op,
        layer: int,
        angles: Op | None,
        window: int,
        is_causal: bool = True,
        chosen: ChooseBlocks | None = None,
    ) -> Op:
        name, kv_heads, head_dim = f"model.layers.{layer}.self_attn", self.kv_heads, self.head_dim
        widths = [self.heads * head_dim * (1 + self.gates_attention), *[kv_heads * head_dim] * 2]
        if self.is_stacked:
            queries, keys, values = stacked_linears(x, f"{name}.qkv_proj", widths)
        else:
            queries = linear(x, f"{name}.q_proj", widths[0], self.qkv_bias)
            keys, values = self.keys_and_values(x, layer)
        if self.gates_attention:
            queries, gate = (Slice(queries, at, head_dim, 2 * head_dim) for at in (0, head_dim))
        queries = self._positioned(queries, f"{name}.q_norm", self.query_angles or angles)
        stored = self.stored(keys, values, layer, angles, window)
        sinks = Weight(f"{name}.sinks.weight", (self.heads,)) if self.has_sinks else None
        attention = Attend(
            queries, stored, self.attention_scale, None, sinks, is_causal, cap=self.score_cap
        )
        mixed: Op = attention.within(chosen) if chosen else attention
        if self.gates_attention:
            mixed = Multiply(mixed, Activate(gate, Activation.SIGMOID))
        return linear(mixed, f"{name}.o_proj", self.width, self.output_bias, row_parallel=True)

    def keys_and_values(self, x: Op, layer: int) -> tuple[Op, Op]:
        name, width = f"model.layers.{layer}.self_attn", self.kv_heads * self.head_dim
        keys = linear(x, f"{name}.k_proj", width, self.qkv_bias)
        return keys, linear(x, f"{name}.v_proj", width, self.qkv_bias)

    def stored(self, keys: Op, values: Op, layer: int, angles: Op | None, window: int) -> StoreKv:
        keys = self._positioned(keys, f"model.layers.{layer}.self_attn.k_norm", angles)
        return StoreKv(keys, values, KvCache(layer, self.kv_heads, self.head_dim, window))

    def _positioned(self, x: Op, norm_name: str, angles: Op | None) -> Op:
        if self.qk_norm:
            x = self.norm(x, norm_name, self.head_dim if self.qk_norm == "head" else None)
        return Rope(x, angles, self.head_dim) if angles else x

    def mlp(self, x: Op, layer: int, module: str = "mlp") -> Op:
        name = f"model.layers.{layer}.{module}"
        if self.is_stacked:
            gate, up = stacked_linears(x, f"{name}.gate_up_proj", [self.mlp_width] * 2)
        else:
            gate = linear(x, f"{name}.gate_proj", self.mlp_width, self.mlp_bias)
            up = linear(x, f"{name}.up_proj", self.mlp_width, self.mlp_bias)
        inner = self.activated(gate, up)
        return linear(inner, f"{name}.down_proj", self.width, self.mlp_bias, row_parallel=True)

    def activated(self, gate: Op, up: Op) -> Op:
        if self.is_mlp_gated:
            return Multiply(Activate(gate, self.activation), up)
        return Activate(up, self.activation)

    def added(self, x: Op, layer: int, sublayer: Sublayer, norms: Norms) -> Op:
        """Returns the residual after one part of a layer."""
        name = f"model.layers.{layer}"
        y = sublayer(self, self.norm(x, f"{name}.{norms.before}") if norms.before else x, layer)
        y = self.norm(y, f"{name}.{norms.after}") if norms.after else y
        return Add(x, scaled(y, self.residual_scale))

    def layers(
        self,
        x: Op,
        angles: Op | Sequence[Op | None] | None,
        windows: Sequence[int] = (),
        mlp: Sublayer | None = None,
        mixers: Mapping[int, Sublayer] | None = None,
        first: int = 0,
    ) -> list[Op]:
        """Applies the usual layers, and returns each one's input and then the last one's output.

        `angles` is for all layers, or a list by layer. `mlp` takes the place of each MLP, and
        `mixers` that of some layers' attention.
        """
        residuals = [x]
        for layer in range(first, self.num_layers):
            own = angles[layer] if isinstance(angles, Sequence) else angles
            usual = partial(Decoder.attention, angles=own, window=windows[layer] if windows else 0)
            x = self.added(residuals[-1], layer, (mixers or {}).get(layer, usual), self.mixer_norms)
            residuals.append(self.added(x, layer, mlp or Decoder.mlp, self.mlp_norms))
        return residuals

    def head(
        self,
        residuals: Sequence[Op],
        logit_scale: float = 1,
        cap: float | None = None,
        final: Callable[[Op], Op] | None = None,
    ) -> Graph:
        """Returns the graph that ends in the logits, which any `cap` softly keeps within itself.

        `final` takes the place of the last norm.
        """
        last = Select(residuals[-1])
        hidden = final(last) if final else self.norm(last, "model.norm")
        head = Weight(self.head_name, (self.vocabulary, self.width))
        logits = soft_capped(Linear(hidden, head), logit_scale, cap)
        return Graph({LOGITS: logits, HIDDEN_STATE: hidden}, head, tuple(residuals))
