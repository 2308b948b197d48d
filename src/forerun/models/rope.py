"""Computes the frequencies of rotary position embeddings, under each scaling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any

from forerun.graph.ops.rope import RopeCosSin
from forerun.model_config import ANY_KEY, LARGEST_SIZE, Keys, ModelConfig

# Every key of these sections is about the maths, so one that is not listed is refused.
KEYS = Keys(
    read="""rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings
    low_freq_factor high_freq_factor beta_fast beta_slow truncate mscale mscale_all_dim
    attention_factor attn_factor short_factor long_factor mrope_section mrope_interleaved""",
    harmless="finetuned max_position_embeddings",
    only={"extrapolation_factor": [1], "apply_yarn_scaling": [True]},
)
KEYS_BY_KIND = Keys(
    read="full_attention sliding_attention",
    harmless="rope_theta",  # transformers leaves it beside the two, and reads it in neither.
    only={"rope_type": ["default"]},
)

# Decimal's results are the same everywhere; the C library's pow() and log() vary in the last bit.
_EXACT = Context(prec=24)


def _log(value: float) -> float:
    return float(_EXACT.ln(Decimal(value)))


@dataclass(frozen=True)
class Rotary:
    """Holds a config's RoPE settings: `rope_theta` with `rope_scaling`, or `rope_parameters`."""

    kind: str
    base: float
    share: float  # of a head's features that turn
    trained: int  # the context before any scaling
    stretch: float  # the factor, or else the one that the two contexts imply
    scaling: ModelConfig

    @classmethod
    def read(cls, config: ModelConfig) -> "Rotary":
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        rope.refuse([] if config.get("ignores_mrope") else ["mrope_section"])
        KEYS.check(rope, ANY_KEY)
        kind = rope.choice("rope_type" if rope.get("rope_type") else "type", SCALINGS, "default")
        if kind == "su" or (kind == "yarn" and rope.get("long_factor")):  # early Phi-3 configs
            kind = "longrope"
        context, key = config.size("max_position_embeddings"), "original_max_position_embeddings"
        trained = config.size(key, rope.size(key, context))
        return cls(
            kind,
            rope.number("rope_theta", config.number("rope_theta", 10000.0)),
            rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)),
            trained,
            rope.number("factor", None if kind in ("linear", "llama3") else context / trained),
            rope,
        )

    def gain(self, slope: float) -> float:
        """Returns the factor with which YaRN makes up for a longer context."""
        return 1 + 0.1 * slope * _log(max(self.stretch, 1))

    def frequencies(self, head_dim: int) -> list[float]:
        """Returns the frequency of each pair of features, before any scaling."""
        width = head_dim if self.kind == "proportional" else int(head_dim * self.share + 1e-6)
        if width % 2 or not 0 < width <= head_dim or self.base <= 1:
            raise self.scaling.error(
                f"cannot turn {width} features of {head_dim} in pairs at rope_theta {self.base:g}"
            )
        ratio = _EXACT.power(Decimal(self.base), _EXACT.divide(-2, width))
        return [float(_EXACT.power(ratio, pair)) for pair in range(width // 2)]


def _blend(rope: Rotary, frequency: float, kept: float) -> float:
    kept = min(max(kept, 0), 1)
    return frequency * (kept + (1 - kept) / rope.stretch)


def _linear(rope: Rotary, frequencies: list[float]) -> RopeCosSin:
    return RopeCosSin(tuple(frequency / rope.stretch for frequency in frequencies))


def _llama3(rope: Rotary, frequencies: list[float]) -> RopeCosSin:
    """Divides slow frequencies by the factor, keeps fast ones, and blends those between."""
    slow, fast = rope.scaling.number("low_freq_factor"), rope.scaling.number("high_freq_factor")
    if fast < slow:
        raise rope.scaling.error("high_freq_factor is below low_freq_factor")
    span = max(fast - slow, 1e-9)
    kept = [(rope.trained * each / math.tau - slow) / span for each in frequencies]
    return RopeCosSin(tuple(_blend(rope, *pair) for pair in zip(frequencies, kept, strict=True)))


def _yarn(rope: Rotary, frequencies: list[float]) -> RopeCosSin:
    """Blends as `_llama3` does, but by a pair's index, and makes the cos and sin larger."""
    settings, pairs = rope.scaling, len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * _log(rope.trained / (turns * math.tau)) / _log(rope.base)

    first = pair_with(settings.number("beta_fast", 32))
    last = pair_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    amplitude = rope.gain(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = rope.gain(settings.number("mscale")) / rope.gain(
            settings.number("mscale_all_dim")
        )
    blended = (
        _blend(rope, frequency, 1 - (pair - first) / (last - first or 0.001))
        for pair, frequency in enumerate(frequencies)
    )
    amplitude = settings.number("attention_factor", amplitude) * settings.number("attn_factor", 1)
    return RopeCosSin(tuple(blended), amplitude)


def _longrope(rope: Rotary, frequencies: list[float]) -> RopeCosSin:
    """Divides each frequency by a factor: one list's in the trained context, another's past it."""
    short, long = (
        tuple(map(float.__truediv__, frequencies, rope.scaling.numbers(key, len(frequencies))))
        for key in ("short_factor", "long_factor")
    )
    amplitude = math.sqrt(1 + _log(max(rope.stretch, 1)) / _log(max(rope.trained, 2)))
    return RopeCosSin(short, rope.scaling.number("attention_factor", amplitude), long, rope.trained)


def _proportional(rope: Rotary, frequencies: list[float]) -> RopeCosSin:
    """Turns only the first pairs, at the frequencies that they have in the whole head."""
    count, factor = int(len(frequencies) * rope.share + 1e-6), rope.scaling.number("factor", 1)
    turned = (each / factor if pair < count else 0.0 for pair, each in enumerate(frequencies))
    return RopeCosSin(tuple(turned))


SCALINGS: dict[str, Callable[[Rotary, list[float]], RopeCosSin]] = {
    "default": lambda _, frequencies: RopeCosSin(tuple(frequencies)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "su": _longrope,
}


def rope_of_kind(config: ModelConfig, kind: str) -> Any:
    """Returns the `rope_parameters` of one kind of layer, in a family where each has its own."""
    by_kind = config.section("rope_parameters")
    KEYS_BY_KIND.check(by_kind, ANY_KEY)
    return by_kind.get(kind)


def rotary_angles(config: ModelConfig, head_dim: int, may_be_partial: bool = False) -> RopeCosSin:
    rope = Rotary.read(config)
    if rope.share != 1 and not may_be_partial and rope.kind != "proportional":
        raise config.error(f"partial_rotary_factor={rope.share:g} is not supported in this family")
    return SCALINGS[rope.kind](rope, rope.frequencies(head_dim))


def context_length(config: ModelConfig) -> int:
    """Returns the context length. As in vLLM, linear scaling and YaRN stretch the stated one."""
    context = config.size("max_position_embeddings")
    if config.get("context_includes_scaling"):
        return context
    rope = Rotary.read(config)
    stretched = {"linear": context, "yarn": rope.trained}.get(rope.kind, 0) * rope.stretch
    return min(max(context, int(stretched)), LARGEST_SIZE)
