"""Defines the engine's settings, which are checked once."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun.config.devices import ALL_OPS
from forerun.errors import check_choice, check_flag, check_float, check_int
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
STORED_QUANTIZATIONS |= {
    "auto-round",
    "compressed-tensors",
    "fbgemm_fp8",
    "modelopt",
    "modelopt_fp4",
}


def check_dtype(dtype: object) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    return check_choice("dtype", DTYPE_ALIASES.get(name, name), ["auto", *FLOAT_FORMATS])


def check_quantization(quantization: object) -> str | None:
    if quantization is None or str(quantization).lower() in ("none", "gguf"):
        return None
    if str(quantization).lower() in STORED_QUANTIZATIONS:
        return str(quantization).lower()
    return check_choice("quantization", quantization, QUANTIZATIONS)


def check_kv_cache_dtype(dtype: object) -> str:
    """Returns auto, which is float16, or int8."""
    name = str(dtype).lower().removeprefix("torch.")
    if name in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        logging.getLogger("forerun").warning(
            "kv_cache_dtype=%r gets int8, which is about as small and more precise", name
        )
        return "int8"
    aliases = {"float16": "auto", "q8_0": "int8"}
    name = DTYPE_ALIASES.get(name, name)
    return check_choice("kv_cache_dtype", aliases.get(name, name), ["auto", "int8"])


def check_overrides(overrides: object) -> dict[str, Any]:
    """Returns a copy of `hf_overrides`, with the types that a config file would give its values."""
    if not isinstance(overrides, Mapping):
        raise ValueError(f"hf_overrides must be a dict, got {overrides!r:.80}")
    try:
        return dict(json.loads(json.dumps(dict(overrides))))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"hf_overrides must hold only what JSON can: {error}") from None


@dataclass
class EngineConfig:
    """Holds the engine's settings, described in docs/api.md. None leaves a choice to the engine."""

    dtype: str = "auto"
    quantization: str | None = None
    load_format: str = "auto"
    runner: str = "auto"
    seed: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 256
    block_size: int = SLAB_POSITIONS
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    enable_prefix_caching: bool = True
    prefix_cache_dir: Path | None = None
    prefix_cache_dir_bytes: int = 10 << 30
    split_special_tokens: bool = True
    generation_config: str = "auto"
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    mmproj: Path | None = None
    limit_mm_per_prompt: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    enable_lora: bool = False
    max_lora_rank: int | None = None
    tensor_parallel_size: int = 1
    backend: str | None = None
    device: str = "auto"
    gpu_memory_utilization: float = 1.0
    enforce_eager: bool = False
    tuned_ops: frozenset[str] = ALL_OPS
    attention: str | None = None
    num_threads: int | None = None
    dump_plan: Path | None = None
    download_dir: Path | None = None
    hf_token: str | bool | None = field(default=None, repr=False)

    @classmethod
    def of(cls, **settings: Any) -> "EngineConfig":
        """Returns a config of these settings, in which one that is None takes its default."""
        return cls(**{name: value for name, value in settings.items() if value is not None})

    @property
    def is_dummy(self) -> bool:
        return self.load_format == "dummy"

    @property
    def max_images(self) -> int | None:
        """Returns the most images of a prompt. vLLM's limit is a number, or a dict that has one."""
        if not isinstance(self.limit_mm_per_prompt, Mapping):
            raise ValueError("limit_mm_per_prompt must be a dict, such as {'image': 2}")
        limit = self.limit_mm_per_prompt.get("image")
        limit = limit.get("count") if isinstance(limit, Mapping) else limit
        return None if limit is None else check_int("limit_mm_per_prompt", limit, 0)

    def __post_init__(self) -> None:
        self.mmproj = None if self.mmproj is None else Path(self.mmproj).expanduser()
        self.dump_plan = None if self.dump_plan is None else Path(self.dump_plan)
        if self.download_dir is not None:
            self.download_dir = Path(self.download_dir).expanduser()
        if not isinstance(self.hf_token, str | bool | None):
            raise ValueError("hf_token must be a token, True for the saved one, or False for none")
        self.hf_overrides = check_overrides(self.hf_overrides)
        self.dtype = check_dtype(self.dtype)
        self.quantization = check_quantization(self.quantization)
        self.kv_cache_dtype = check_kv_cache_dtype(self.kv_cache_dtype)
        self.generation_config = check_choice(
            "generation_config", self.generation_config, ["auto", "vllm"]
        )
        self.load_format = check_choice("load_format", self.load_format, LOAD_FORMATS)
        self.runner = check_choice("runner", self.runner, ["auto", "generate", "pooling"])
        self.backend = None if self.backend is None else str(self.backend).lower()
        self.device = str(self.device).strip().lower()
        self.enforce_eager = check_flag("enforce_eager", self.enforce_eager)
        self.enable_lora = check_flag("enable_lora", self.enable_lora)
        self.gpu_memory_utilization = check_float(
            "gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True
        )
        self.enable_prefix_caching = check_flag("enable_prefix_caching", self.enable_prefix_caching)
        self.split_special_tokens = check_flag("split_special_tokens", self.split_special_tokens)
        if self.prefix_cache_dir is not None:
            if not self.enable_prefix_caching:
                raise ValueError("prefix_cache_dir needs enable_prefix_caching")
            if self.tensor_parallel_size != 1:
                raise ValueError("prefix_cache_dir needs a tensor_parallel_size of 1")
            if not isinstance(self.prefix_cache_dir, str | Path) or not self.prefix_cache_dir:
                raise ValueError(
                    f"prefix_cache_dir must be a path, got {self.prefix_cache_dir!r:.80}"
                )
            self.prefix_cache_dir = Path(self.prefix_cache_dir).expanduser().absolute()
        if self.max_model_len == -1:  # vLLM's way to say "whatever fits"
            self.max_model_len = None
        ranges = {
            "seed": (-(1 << 63), (1 << 64) - 1),
            "max_model_len": (2, None),
            "max_num_seqs": (1, None),
            "max_num_batched_tokens": (1, None),
            "block_size": (SLAB_POSITIONS, 65536),
            "num_gpu_blocks_override": (1, None),
            "kv_cache_memory_bytes": (1, None),
            "prefix_cache_dir_bytes": (1, None),
            "max_lora_rank": (0, None),
            "num_threads": (1, 1024),
            "tensor_parallel_size": (1, 1024),
        }
        for name, (least, most) in ranges.items():
            if getattr(self, name) is not None:
                setattr(self, name, check_int(name, getattr(self, name), least, most))
        if self.block_size % SLAB_POSITIONS:
            raise ValueError(
                f"block_size must be a multiple of {SLAB_POSITIONS}, got {self.block_size}"
            )
