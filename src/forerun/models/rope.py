"""The frequencies of rotary position embeddings, under each scaling."""

import math
from collections.abc import Callable
from decimal import Context, Decimal

from forerun.graph.ops import Angles
from forerun.models.settings import Settings

Scaling = Callable[[list[float], Settings], list[float]]


def _linear(frequencies: list[float], rope: Settings) -> list[float]:
    return [frequency / rope.number("factor") for frequency in frequencies]


def _llama3(frequencies: list[float], rope: Settings) -> list[float]:
    """Slow frequencies are divided by the factor, fast ones kept, and those between blended."""
    factor, trained = rope.number("factor"), rope.size("original_max_position_embeddings")
    slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if fast < slow:
        raise rope.error("high_freq_factor is below low_freq_factor")

    def scaled(frequency: float) -> float:
        turns = trained * frequency / math.tau
        kept = 0 if turns <= slow else 1 if turns >= fast else (turns - slow) / (fast - slow)
        return frequency * (kept + (1 - kept) / factor)

    return [scaled(frequency) for frequency in frequencies]


SCALINGS: dict[str, Scaling] = {
    "default": lambda frequencies, _: frequencies,
    "linear": _linear,
    "llama3": _llama3,
}


def rotary_angles(config: Settings, head_dim: int) -> Angles:
    """Reads both layouts: `rope_theta` with `rope_scaling`, and `rope_parameters`."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = rope.choice("rope_type" if rope.get("rope_type") else "type", SCALINGS, "default")
    base = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    for settings in (config, rope):
        settings.choice("partial_rotary_factor", [1], 1)
    config.choice("rope_interleaved", [False], False)
    if head_dim % 2:
        raise config.error(f"rotary embeddings need an even head size, got {head_dim}")
    # Decimal's results are the same everywhere; the C library's pow() varies in the last bit.
    exact = Context(prec=24)
    ratio = exact.power(Decimal(base), exact.divide(-2, head_dim))
    frequencies = [float(exact.power(ratio, pair)) for pair in range(head_dim // 2)]
    return Angles(tuple(SCALINGS[kind](frequencies, rope)))
