"""Checks the values of the engine's arguments. Each check gets the name, for its message."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.errors import check_choice, check_int, logger
from forerun.layout import SLAB_POSITIONS
from forerun.quantization.formats import FLOAT_FORMATS, QUANTIZATIONS

DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "f16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "f32": "float32",
}
# All but dummy mean the same, since the files themselves tell how they are read.
LOAD_FORMATS = ("auto", "safetensors", "gguf", "dummy", "hf", "pt", "fastsafetensors")
# With these names, vLLM's users say how a checkpoint is stored. Its own tensors tell that here.
STORED_QUANTIZATIONS = {"awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "fp8", "mxfp4"}
STORED_QUANTIZATIONS |= {"auto-round", "compressed-tensors", "fbgemm_fp8"}
STORED_QUANTIZATIONS |= {"modelopt", "modelopt_fp4"}
FIT = "fit"  # As a quantization, it is none at all unless the model is too large for the machine.


def dtype(label: str, value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return check_choice(label, DTYPE_ALIASES.get(name, name), ["auto", *FLOAT_FORMATS])


def quantization(label: str, value: object) -> str | None:
    if str(value).lower() in ("none", "gguf"):
        return None
    if str(value).lower() in (*STORED_QUANTIZATIONS, FIT):
        return str(value).lower()
    return check_choice(label, value, QUANTIZATIONS)


def cache_dtype(label: str, value: object) -> str:
    """Returns auto, which is float16, or int8."""
    name = str(value).lower().removeprefix("torch.")
    if name in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        logger.warning(
            "kv_cache_dtype=%r gets int8, which is about as small and more precise", name
        )
        return "int8"
    aliases = {"float16": "auto", "q8_0": "int8"}
    name = DTYPE_ALIASES.get(name, name)
    return check_choice(label, aliases.get(name, name), ["auto", "int8"])


def json_object(label: str, value: object) -> dict[str, Any] | None:
    """Returns a copy with the types that a file would give its values, or None if it is empty."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{label} must be a dict, got {value!r:.80}")
    try:
        return dict(json.loads(json.dumps(dict(value)))) or None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{label} must hold only what JSON can: {error}") from None


def path(label: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not value:
        raise ValueError(f"{label} must be a path, got {value!r:.80}")
    return Path(value).expanduser().absolute()


def token(label: str, value: object) -> str | bool:
    if not isinstance(value, str | bool):
        raise ValueError(f"{label} must be a token, True for the saved one, or False for none")
    return value


def name(_: str, value: object) -> str:
    return str(value).strip().lower()


def seed(label: str, value: object) -> int:
    return check_int(label, value, -(1 << 63), (1 << 64) - 1)


def context(label: str, value: object) -> int | None:
    return None if value == -1 else check_int(label, value, 2)  # To vLLM, -1 is whatever fits.


def page_size(label: str, value: object) -> int:
    if (size := check_int(label, value, SLAB_POSITIONS, 65536)) % SLAB_POSITIONS:
        raise ValueError(f"{label} must be a multiple of {SLAB_POSITIONS}, got {size}")
    return size
