"""Defines the engine's arguments. Each is declared once, with its default, check and flag."""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from forerun.config import checks, flags
from forerun.config.devices import AttentionConfig, CompilationConfig, KernelChoice, kernel_choice
from forerun.config.flags import json_object, size
from forerun.config.vllm_arguments import ENGINE_ARGUMENTS, accepting, add_vllm_flags
from forerun.errors import check_choice, check_flag, check_float, check_int
from forerun.layout import SLAB_POSITIONS

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)
MODEL_HELP = "a folder, a GGUF file, a hub id, ID:Q4_K_M, or a name that `forerun list` shows"
USUAL_STEP_TOKENS = 256


def _argument(
    parse: Callable[[str], Any],
    help: str,
    check: Callable[[str, Any], Any] = lambda _, value: value,
    default: Any = None,
) -> Any:
    """Declares an argument: its flag's parser and help, and a check that returns its usual form."""
    metadata = {"flag": (parse, help), "check": check}
    return field(default=default, repr=check is not checks.token, metadata=metadata)


def _count(help: str, default: int | None = None, most: int | None = None) -> Any:
    return _argument(size, help, partial(check_int, least=1, most=most), default)


def _switch(help: str, default: bool | None) -> Any:
    return _argument(bool, help, check_flag, default)


def _choice(help: str, *choices: str) -> Any:
    return _argument(str, help, partial(check_choice, choices=choices), choices[0])


@accepting(ENGINE_ARGUMENTS)
@dataclass
class EngineArgs:
    """Holds the arguments of `LLM`, which docs/api.md describes. They are checked at loading."""

    model: str | Path
    _: KW_ONLY
    tokenizer: str | Path | None = _argument(str, "a folder or hub id, if not the model's")
    revision: str | None = _argument(str, "a branch, tag or commit on the hub")
    download_dir: Path | None = _argument(str, "a folder in place of the hub's cache", checks.path)
    hf_token: str | bool | None = _argument(str, "a token for the hub", checks.token)
    hf_overrides: Mapping[str, Any] | None = _argument(
        json_object, "values that replace those of the model's config", checks.json_object
    )
    chat_template: str | Path | None = _argument(str, "a Jinja template, or a file that holds one")
    seed: int | None = _argument(int, "seeds the requests that have no seed", checks.seed, 0)
    dtype: Any = _argument(str, "weight storage: float16, bfloat16, float32", checks.dtype, "auto")
    quantization: str | None = _argument(str, "q8_0, q4_0, fit or none", checks.quantization)
    load_format: str = _choice("dummy needs only a config", *checks.LOAD_FORMATS)
    runner: str = _choice("pooling makes a decoder embed", "auto", "generate", "pooling")
    max_model_len: int | None = _argument(
        flags.size_or_auto, "the most tokens of a prompt and its output, as 8K", checks.context
    )
    max_num_seqs: int = _count("the most sequences in a step", 64)
    max_num_batched_tokens: int | None = _count("the most tokens in a step")
    block_size: int = _argument(int, "tokens in a page", checks.page_size, SLAB_POSITIONS)
    num_gpu_blocks_override: int | None = _count("pages in the cache")
    kv_cache_memory_bytes: int | None = _count("the size of the cache, such as 2G")
    kv_cache_dtype: str = _argument(str, "int8 nearly halves the cache", checks.cache_dtype, "auto")
    enable_prefix_caching: bool = _switch("reuse earlier prompts' pages (on by default)", True)
    prefix_cache_dir: Path | None = _argument(str, "keeps those pages on disk", checks.path)
    prefix_cache_dir_bytes: int = _count("the most that the folder holds (10G)", 10 << 30)
    split_special_tokens: bool = _switch("messages make no control tokens (on by default)", True)
    generation_config: str = _choice("vllm ignores the model's sampling defaults", "auto", "vllm")
    speculative_config: Mapping[str, Any] | None = _argument(json_object, "speculation's settings")
    mmproj: Path | None = _argument(str, "a GGUF model's projector, if not beside it", checks.path)
    limit_mm_per_prompt: Mapping[str, Any] | None = _argument(
        flags.json_object_or_pairs, "the most images, as '{\"image\": 2}'", checks.json_object
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _argument(
        json_object, "settings that replace those of the image processor", checks.json_object
    )
    enable_lora: bool | None = _switch("let requests name LoRA adapters", None)
    max_lora_rank: int | None = _argument(int, "refuse higher ranks", partial(check_int, least=0))
    tensor_parallel_size: int = _count("ranks that share the model; under mpiexec, all", 1, 1024)
    backend: str | None = _argument(
        str, "cpu, cuda, triton, eager or a plug-in's name", checks.name
    )
    device: Any = _argument(str, "as cpu, cuda:1, xpu, mps or emulated", checks.name, "auto")
    gpu_memory_utilization: float = _argument(
        float, "the share of a GPU to take", partial(check_float, least=0, most=1, above=True), 1.0
    )
    gpu_memory_bytes: int | None = _count("the most to take on a GPU, such as 10G")
    cpu_offload_gb: float = _argument(
        float, "keep so many GiB of weights off the GPU", partial(check_float, least=0), 0
    )
    cpu_moe: bool = _switch("keep all experts off the GPU", False)
    n_cpu_moe: int | None = _argument(
        int, "keep the experts of so many layers off the GPU", partial(check_int, least=0)
    )
    n_gpu_layers: int | None = _argument(
        flags.layer_count, "the most layers on the GPU", partial(check_int, least=-1)
    )
    enforce_eager: bool = _switch("run op by op, and not as one kernel", False)
    compilation_config: CompilationConfig | Mapping[str, Any] | int | None = _argument(
        flags.json_object_or_level, argparse.SUPPRESS
    )
    attention_config: AttentionConfig | Mapping[str, Any] | None = _argument(
        json_object, argparse.SUPPRESS
    )
    attention_backend: str | None = _argument(str, "CPU, EAGER, TRITON or a plug-in's name")
    num_threads: int | None = _count("by default, the cores that this process may use", None, 1024)
    dump_plan: Path | None = _argument(str, "a folder that gets each plan as JSON", checks.path)

    @property
    def is_dummy(self) -> bool:
        return self.load_format == "dummy"

    @property
    def step_tokens(self) -> int:
        return self.max_num_batched_tokens or USUAL_STEP_TOKENS

    @property
    def kernels(self) -> KernelChoice:
        return kernel_choice(self.compilation_config, self.attention_config, self.attention_backend)

    @property
    def max_images(self) -> int | None:
        """Returns the most images of a prompt. vLLM's limit is a number, or a dict that has one."""
        limit = (self.limit_mm_per_prompt or {}).get("image")
        limit = limit.get("count") if isinstance(limit, Mapping) else limit
        return None if limit is None else check_int("limit_mm_per_prompt", limit, 0)

    @classmethod
    def add_cli_args(cls, parser: Parser) -> Parser:
        """Adds a flag for each argument, so that `LLM(**vars(parser.parse_args()))` loads."""
        parser.add_argument("--model", help=MODEL_HELP)
        flags.add_group(parser, "model", ENGINE_FLAGS)
        for each in fields(cls):
            if each.name != "model" and parser.get_default(each.name) is None:
                parser.set_defaults(**{each.name: each.default})
        add_vllm_flags(parser, ENGINE_ARGUMENTS)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Returns the arguments among parsed flags, and passes over the script's own."""
        names = {"model", *ENGINE_FLAGS, *ENGINE_ARGUMENTS}
        return cls(**{name: value for name, value in vars(args).items() if name in names})


class AsyncEngineArgs(EngineArgs):
    """Holds the same arguments. vLLM's scripts use this name for `AsyncLLM`."""


ENGINE_FLAGS: flags.Flags = {
    each.name: each.metadata["flag"] for each in fields(EngineArgs) if each.metadata
}


def checked(args: EngineArgs) -> EngineArgs:
    """Returns a copy with each value in its usual form. None is the default, but for `seed`."""
    if not isinstance(args.model, str | os.PathLike):
        raise ValueError(f"model must be {MODEL_HELP}, got {args.model!r:.80}")
    values = {}
    for each in fields(args)[1:]:
        if (value := getattr(args, each.name)) is not None:
            values[each.name] = each.metadata["check"](each.name, value)
        elif each.name != "seed":
            values[each.name] = each.default
    own = replace(args, **values)
    if own.prefix_cache_dir and (not own.enable_prefix_caching or own.tensor_parallel_size > 1):
        raise ValueError(
            "prefix_cache_dir needs enable_prefix_caching, and a tensor_parallel_size of 1"
        )
    return own
