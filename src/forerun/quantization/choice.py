"""Chooses which format a matrix runs in."""

from forerun.quantization import formats

FP8 = "fp8"  # This stored format has no kernel. It runs as q8_0, or exactly in float32.


def choose_format(
    stored: str, dtype: str, quantization: str | None, columns: int, is_head: bool
) -> formats.Format:
    """Returns a matrix's format. Blocks keep theirs, unless `quantization` asks for fewer bits."""
    if (stored in formats.FLOAT_FORMATS and dtype != "auto") or (stored, dtype) == (FP8, "float32"):
        stored = dtype
    lossless = formats.FORMATS.get(stored, formats.FORMATS["q8_0"])
    if (
        quantization not in formats.QUANTIZATIONS
    ):  # Other names only say what a checkpoint already is.
        return lossless
    target = formats.FORMATS[quantization]
    if is_head and quantization == "q4_0":  # The head's errors go straight into the logits.
        target = formats.FORMATS[
            "q8_0" if columns % formats.FORMATS["q6_k"].unit_values else "q6_k"
        ]
    return min(lossless, target, key=formats.bits_per_weight)
