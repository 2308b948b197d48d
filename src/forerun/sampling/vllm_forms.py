"""These adapters let the classes of parameters be called as vLLM's are, with no extra fields."""

import warnings
from typing import Any

from forerun.config.vllm_arguments import Call, Table, check_vllm_arguments

# vLLM's BeamSearchParams takes these after beam_width, max_tokens and ignore_eos.
VLLM_BEAM_ORDER = ("temperature", "length_penalty", "include_stop_str_in_output")


def without_vllm_fields(table: Table, /, *values: Any, **named: Any) -> Call:
    """Checks and removes the fields that only vLLM's class has, which are those of the table."""
    check_vllm_arguments({name: named.pop(name) for name in table if name in named}, table)
    return values, named


def in_either_beam_order(*values: Any, **named: Any) -> Call:
    """Reads the fourth positional argument, which is length_penalty here and temperature in vLLM.

    A call follows vLLM's order if it gives length_penalty in another way, as a fifth or by name.
    """
    common, rest = values[:3], values[3:]
    if len(rest) == 1 and "length_penalty" not in named:
        if "temperature" not in named:
            warnings.warn(
                f"BeamSearchParams takes its fourth argument, {rest[0]!r}, as length_penalty, but "
                "vLLM takes it as temperature; pass it by name",
                stacklevel=3,
            )
        return values, named
    if len(rest) > len(VLLM_BEAM_ORDER):
        raise TypeError(f"BeamSearchParams takes at most 6 positional arguments, got {len(values)}")
    for name, value in zip(VLLM_BEAM_ORDER, rest, strict=False):
        if name in named:
            raise TypeError(f"BeamSearchParams got multiple values for argument {name!r}")
        named[name] = value
    return common, named
