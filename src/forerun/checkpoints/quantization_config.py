"""Reads what a checkpoint's config says of its quantization, before any tensor is there."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from forerun.files import read_json_object
from forerun.graph.weights import Weight
from forerun.model_config import ModelConfig
from forerun.quantization.choice import FP8

METHODS = (
    "awq", "gptq", "auto-round", "compressed-tensors", "fp8", "fbgemm_fp8", "modelopt", "mxfp4",
)  # fmt: skip
AUTO_ROUND_LAYOUTS = ("auto_round:auto_gptq", "auto_round:auto_awq")
GPTQ_FILE, MODELOPT_FILE = "quantize_config.json", "hf_quant_config.json"


def with_side_files(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a config with the settings that some quantizers keep in a file of their own."""
    side = read_json_object(folder / MODELOPT_FILE, optional=True).get("quantization")
    if not isinstance(side, dict) or not side.get("quant_algo"):
        side = read_json_object(folder / GPTQ_FILE, optional=True)
        side = {"quant_method": "gptq"} | side if "bits" in side else {}
    own = config.get("quantization_config") or {}
    is_merged = side and isinstance(own, dict)
    return config | {"quantization_config": side | own} if is_merged else config


def weight_schemes(settings: ModelConfig, name: str | None = None) -> list[ModelConfig]:
    """Returns how each group's weights are stored. With a module's name, those that list it come
    first.
    """
    groups = settings.section("config_groups")
    own = [groups.section(key) for key, each in groups.values.items() if isinstance(each, dict)]

    def lists_it(group: ModelConfig) -> bool:
        targets = group.get("targets")
        return any(_is_target(str(t), name) for t in (targets if isinstance(targets, list) else ()))

    return [group.section("weights") for group in sorted(own, key=lists_it, reverse=True)]


def _is_target(target: str, name: str | None) -> bool:
    with suppress(re.error):
        if name and target.startswith("re:"):
            return bool(re.match(target[3:], name))
    own, listed = (each.partition("layers.")[2] for each in (name or "", target))
    return bool(own and listed) and (own.startswith(listed) or listed.startswith(own))


def refuse_unknown_quantization(config: ModelConfig) -> None:
    """Raises if the weights are stored in a way that would be misread."""
    settings = config.section("quantization_config")
    method = settings.get("quant_method", "modelopt" if settings.get("quant_algo") else None)
    if method is None and config.section("quantization").get("bits"):
        method = "MLX"
    if (settings.values or method) and method not in METHODS:
        raise config.error(
            f"the weights are quantized with {method or 'an unnamed method'!s:.40}, which is not "
            f"supported. Use a GGUF file, the unquantized model, or one of {', '.join(METHODS)}."
        )
    if method == "awq" and str(settings.get("version", "gemm")).lower() != "gemm":
        raise settings.error(f"AWQ's version {settings.get('version')!r:.40} is not supported")
    if method == "auto-round":
        settings.choice("packing_format", AUTO_ROUND_LAYOUTS, AUTO_ROUND_LAYOUTS[0])
        settings.choice("data_type", ["int"], "int")
    if method == "gptq":
        settings.choice("checkpoint_format", ["gptq", "gptq_v2"], "gptq")
    for scheme in weight_schemes(settings) if method == "compressed-tensors" else ():
        scheme.choice("num_bits", [2, 4, 8], 8)
    # These rotate or thin out the weights, which would have to be undone at each product.
    settings.refuse(
        ["transform_config", "rotation_config", "hadamard_config", "is_marlin_format", "adapter"]
    )
    if settings.section("sparsity_config").get("format", "dense") != "dense":
        raise settings.error("compressed sparse weights are not supported")


def claimed_format(config: ModelConfig, weight: Weight) -> str | None:
    """Returns the quantized format that the config suggests for a weight, to estimate its size."""
    settings = config.section("quantization_config")
    if not settings.values or len(weight.shape) < 2 or weight.is_sensitive:
        return None
    if settings.get("quant_method") == "mxfp4":
        return "mxfp4" if weight.experts else None
    if not weight.name.startswith("model.layers."):
        return None
    own = [*weight_schemes(settings, weight.name.removesuffix(".weight")), settings][0]
    if "FP4" in str(settings.get("quant_algo")) or own.get("type") == "float":
        return FP8 if own.get("num_bits") == 8 else "nvfp4"
    if (bits := own.get("bits", own.get("num_bits"))) is None:
        return FP8
    return "q8_0" if bits == 8 else "q4_0" if own.get("sym", own.get("symmetric")) else "uint4"
