"""Builds the recurrent blocks that take the place of attention in a hybrid model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Multiply
from forerun.graph.ops.norm import GroupRmsNorm, RmsNorm
from forerun.graph.ops.recurrent import Convolve, Scan
from forerun.graph.weights import Weight
from forerun.layout import MAX_STATE_DIM, MAX_TAPS, Activation
from forerun.model_config import ModelConfig
from forerun.models import blocks

RECURRENT = "linear_attention"  # as a kind of layer


def gguf_tensors(module: str) -> dict[str, str]:
    """Returns GGUF's names for the tensors that Mamba-2 and the delta net share."""
    names = {"in_proj": "in", "conv1d": "conv1d", "norm": "norm", "out_proj": "out"}
    names |= {"A_log": "a", "D": "d", "dt_bias": "dt.bias"}
    return {f"{module}.{ours}": f"ssm_{theirs}" for ours, theirs in names.items()}


def gguf_sizes(keys: str) -> dict[str, str]:
    """Maps GGUF's keys to a config's, which `keys` lists as for `ScanSizes.read`."""
    heads, key_heads, _, key_dim, taps = keys.split()
    sizes = {"time_step_rank": heads, "group_count": key_heads, "state_size": key_dim}
    return {f"ssm.{name}": key for name, key in (sizes | {"conv_kernel": taps}).items()}


def convolved(
    parts: Sequence[Op], name: str, taps: int, bias: bool, activation: Activation | None
) -> list[Op]:
    """Applies one convolution to several values that lie side by side in the checkpoint."""
    weights = blocks.stacked_weights(f"{name}.weight", [part.width * taps for part in parts])
    biases = blocks.stacked_weights(f"{name}.bias", [part.width for part in parts])
    return [
        Convolve(part, weight._replace(run=taps), offsets if bias else None, activation)
        for part, weight, offsets in zip(parts, weights, biases, strict=True)
    ]


@dataclass(frozen=True)
class ScanSizes:
    """Holds the sizes of a recurrent layer whose state is a matrix for each head."""

    heads: int
    key_heads: int
    value_dim: int
    key_dim: int
    taps: int

    @classmethod
    def read(cls, config: ModelConfig, keys: str) -> "ScanSizes":
        """Reads the sizes, in their order, from the config's keys that `keys` lists."""
        limits = 4096, 4096, MAX_STATE_DIM, MAX_STATE_DIM, MAX_TAPS
        sizes = cls(*(config.size(k, most=n) for k, n in zip(keys.split(), limits, strict=True)))
        if sizes.heads % sizes.key_heads:
            raise config.error(
                f"{sizes.heads} recurrent heads do not divide into {sizes.key_heads}"
            )
        return sizes

    @property
    def widths(self) -> tuple[int, int]:
        """Returns the widths of all heads' values, and of their keys."""
        return self.heads * self.value_dim, self.key_heads * self.key_dim

    def key_head_of(self, takes_turns: bool = False) -> tuple[int, ...]:
        group = 1 if takes_turns else self.heads // self.key_heads
        return tuple(head // group % self.key_heads for head in range(self.heads))


@dataclass(frozen=True)
class GatedDeltaNet:
    """Builds Qwen3.5's linear attention."""

    sizes: ScanSizes
    heads_take_turns: bool  # in their keys, as GGUF files order them. If not, neighbours share one.
    gate: Activation

    def features(self, x: Op, name: str) -> list[Op]:
        """Returns the queries, the keys, the values and the output's gate."""
        value_width, key_width = self.sizes.widths
        widths = [key_width, key_width, value_width]
        parts = blocks.stacked_linears(x, f"{name}.in_proj_qkv", widths)
        return [*parts, blocks.linear(x, f"{name}.in_proj_z", value_width)]

    def rates(self, x: Op, name: str) -> list[Op]:
        """Returns each head's strength of writing, and its step."""
        heads = self.sizes.heads
        return [blocks.sensitive_linear(x, f"{name}.in_proj_{part}", heads) for part in "ba"]

    def __call__(self, model: blocks.Decoder, x: Op, layer: int) -> Op:
        name, sizes = f"model.layers.{layer}.linear_attn", self.sizes
        (*parts, gate), (strengths, steps) = self.features(x, name), self.rates(x, name)
        queries, keys, values = convolved(
            parts, f"{name}.conv1d", sizes.taps, False, model.activation
        )
        mixed = Scan(
            values,
            queries,
            keys,
            steps,
            sizes.key_dim,
            sizes.key_head_of(self.heads_take_turns),
            Weight(f"{name}.A_log", (sizes.heads,), is_rate=True),
            Weight(f"{name}.dt_bias", (sizes.heads,)),
            strengths=strengths,
        )
        normed = RmsNorm(mixed, Weight(f"{name}.norm.weight", (sizes.value_dim,)), model.epsilon)
        gate = Activate(gate, self.gate)
        return blocks.linear(Multiply(normed, gate), f"{name}.out_proj", x.width, row_parallel=True)


@dataclass(frozen=True)
class Mamba2:
    """Builds a Mamba-2 mixer. Its B is a key, and its C a query."""

    sizes: ScanSizes
    has_bias: bool
    has_convolution_bias: bool
    step_limits: tuple[float, float]

    def __call__(self, model: blocks.Decoder, x: Op, layer: int) -> Op:
        name, sizes = f"model.layers.{layer}.mamba", self.sizes
        width, key_width = sizes.widths
        widths = [width, width, key_width, key_width, sizes.heads]
        gate, *parts, steps = blocks.stacked_linears(x, f"{name}.in_proj", widths, self.has_bias)
        bias = self.has_convolution_bias
        values, keys, queries = convolved(
            parts, f"{name}.conv1d", sizes.taps, bias, Activation.SILU
        )
        mixed = Scan(
            values,
            queries,
            keys,
            steps,
            sizes.key_dim,
            sizes.key_head_of(),
            Weight(f"{name}.A_log", (sizes.heads,), is_rate=True, run=1),
            Weight(f"{name}.dt_bias", (sizes.heads,)),
            Weight(f"{name}.D", (sizes.heads,), run=1),
            self.step_limits,
        )
        size, gated = width // sizes.key_heads, Multiply(mixed, Activate(gate, Activation.SILU))
        weight = Weight(f"{name}.norm.weight", (width,), run=size)
        normed = GroupRmsNorm(gated, weight, model.epsilon, size)
        return blocks.linear(normed, f"{name}.out_proj", x.width, self.has_bias, row_parallel=True)


def step_limits(config: ModelConfig) -> tuple[float, float]:
    """Reads time_step_limit, in which transformers writes infinity as {"__float__": "Infinity"}."""
    limits = config.get("time_step_limit", [0, math.inf])
    match limits:
        case [int() | float() as least, {"__float__": "Infinity"}]:
            return least, math.inf
        case [int() | float() as least, int() | float() as most] if least <= most:
            return least, most
    raise config.error(f"time_step_limit must be two rising numbers, got {limits!r:.80}")


@dataclass(frozen=True)
class ShortConvolution:
    """Builds LFM2's convolution, which has a gate before it and one after."""

    taps: int
    has_bias: bool

    def __call__(self, model: blocks.Decoder, x: Op, layer: int) -> Op:
        name, bias = f"model.layers.{layer}.conv", self.has_bias
        before, after, values = blocks.stacked_linears(x, f"{name}.in_proj", [x.width] * 3, bias)
        (mixed,) = convolved([Multiply(before, values)], f"{name}.conv", self.taps, bias, None)
        return blocks.linear(
            Multiply(after, mixed), f"{name}.out_proj", x.width, bias, row_parallel=True
        )
