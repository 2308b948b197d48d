"""Defines the arguments that an engine is made from, as users give them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any

from forerun.config.devices import AttentionConfig, CompilationConfig, kernel_settings
from forerun.config.engine import EngineConfig
from forerun.config.vllm_arguments import Call, adapted_by, check_vllm_arguments


def _without_vllm_arguments(*values: Any, **named: Any) -> Call:
    """Checks and removes the arguments that only vLLM has."""
    own = {each.name for each in fields(EngineArgs)}
    check_vllm_arguments({name: value for name, value in named.items() if name not in own})
    return values, {name: value for name, value in named.items() if name in own}


@adapted_by(_without_vllm_arguments)
@dataclass
class EngineArgs:
    """Holds the arguments of `LLM`, which docs/api.md describes. They are checked at loading."""

    model: str | Path
    _: KW_ONLY
    tokenizer: str | Path | None = None
    revision: str | None = None
    chat_template: str | Path | None = None
    seed: int | None = 0
    dtype: Any = "auto"
    quantization: str | None = None
    load_format: str | None = None
    runner: str | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str | None = None
    enable_prefix_caching: bool | None = None
    prefix_cache_dir: str | Path | None = None
    prefix_cache_dir_bytes: int | None = None
    split_special_tokens: bool | None = None
    generation_config: str | None = None
    speculative_config: Mapping[str, Any] | None = None
    mmproj: str | Path | None = None
    limit_mm_per_prompt: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    enable_lora: bool | None = None
    max_lora_rank: int | None = None
    tensor_parallel_size: int | None = None
    backend: str | None = None
    device: Any = None
    gpu_memory_utilization: float | None = None
    enforce_eager: bool | None = None
    compilation_config: CompilationConfig | Mapping[str, Any] | int | None = None
    attention_config: AttentionConfig | Mapping[str, Any] | None = None
    attention_backend: str | None = None
    num_threads: int | None = None
    dump_plan: str | Path | None = None
    download_dir: str | Path | None = None
    hf_token: str | bool | None = field(default=None, repr=False)


class AsyncEngineArgs(EngineArgs):
    """Holds the same arguments. vLLM's scripts use this name for `AsyncLLM`."""


def engine_config(args: EngineArgs) -> EngineConfig:
    kernels = kernel_settings(
        args.compilation_config, args.attention_config, args.attention_backend
    )
    names = {each.name for each in fields(EngineConfig)}
    return EngineConfig.of(**{n: value for n, value in vars(args).items() if n in names}, **kernels)
