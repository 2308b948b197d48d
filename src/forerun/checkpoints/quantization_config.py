"""Reads what a checkpoint's config says of its quantization, before any tensor is there."""

from forerun.graph.weights import Weight
from forerun.quantization.choice import FP8
from forerun.settings import ModelConfig

METHODS = ("awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "modelopt", "mxfp4")


def refuse_unknown_quantization(config: ModelConfig) -> None:
    """Raises if the weights are stored in a way that would be misread."""
    settings = config.section("quantization_config")
    method = settings.get("quant_method", "modelopt" if settings.get("quant_algo") else None)
    if settings.values and method not in METHODS:
        raise config.error(
            f"the weights are quantized with {method or 'an unnamed method'!s:.40}, which is not "
            f"supported. Use a GGUF file, the unquantized model, or one of {', '.join(METHODS)}."
        )
    if method == "awq" and str(settings.get("version", "gemm")).lower() != "gemm":
        raise settings.error(f"AWQ's version {settings.get('version')!r:.40} is not supported")
    if method == "gptq":
        settings.choice("checkpoint_format", ["gptq", "gptq_v2"], "gptq")
    groups = settings.section("config_groups")
    for name in groups.values if method == "compressed-tensors" else ():
        if isinstance(groups.get(name), dict):
            groups.section(name).section("weights").choice("num_bits", [2, 4, 8], 8)
    # These rotate or thin out the weights, which would have to be undone at each product.
    settings.refuse(["transform_config", "is_marlin_format", "adapter"])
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
    groups = settings.section("config_groups")
    own = groups.section(min(groups.values)).section("weights") if groups.values else settings
    if "FP4" in str(settings.get("quant_algo")) or own.get("type") == "float":
        return FP8 if own.get("num_bits") == 8 else "nvfp4"
    if (bits := own.get("bits", own.get("num_bits"))) is None:
        return FP8
    return "q8_0" if bits == 8 else "q4_0" if own.get("sym", own.get("symmetric")) else "uint4"
