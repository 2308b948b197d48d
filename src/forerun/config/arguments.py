"""Defines the arguments that an engine is made from, as users give them. Each is also a flag."""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypeVar

from forerun.config import flags
from forerun.config.devices import AttentionConfig, CompilationConfig, kernel_settings
from forerun.config.engine import EngineConfig
from forerun.config.flags import json_object, size
from forerun.config.vllm_arguments import (
    ENGINE_ARGUMENTS,
    Call,
    adapted_by,
    add_vllm_flags,
    check_vllm_arguments,
)

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)
MODEL_HELP = "a folder, a GGUF file, a hub id, or ID:Q4_K_M"


def _argument(
    parse: Callable[[str], Any], help: str, default: Any = None, *, is_secret: bool = False
) -> Any:
    """Declares an argument, with the parser and the help of its flag."""
    return field(default=default, repr=not is_secret, metadata={"flag": (parse, help)})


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
    tokenizer: str | Path | None = _argument(str, "a folder or hub id, if not the model's")
    revision: str | None = _argument(str, "a branch, tag or commit on the hub")
    download_dir: str | Path | None = _argument(
        str, "where downloads are kept, if not in the Hugging Face cache"
    )
    hf_token: str | bool | None = _argument(
        str, "a token for the hub, if not the saved one or HF_TOKEN", is_secret=True
    )
    hf_overrides: Mapping[str, Any] | None = _argument(
        json_object, "values that replace those of the model's config"
    )
    chat_template: str | Path | None = _argument(str, "a Jinja template, or a file that holds one")
    seed: int | None = _argument(int, "seeds the requests that have no seed", 0)
    dtype: Any = _argument(str, "weight storage: auto, float16, bfloat16 or float32", "auto")
    quantization: str | None = _argument(
        str, "q8_0 or q4_0; without it, the weights stay as stored"
    )
    load_format: str | None = _argument(
        str, "dummy fills the weights at random, and needs only a config"
    )
    runner: str | None = _argument(
        str, "pooling makes a decoder embed; by default, the checkpoint tells"
    )
    max_model_len: int | None = _argument(
        flags.size_or_auto, "the most tokens of a prompt and its output, as 8192 or 8K"
    )
    max_num_seqs: int | None = _argument(int, "the most sequences in a step")
    max_num_batched_tokens: int | None = _argument(size, "the most tokens in a step")
    block_size: int | None = _argument(int, "tokens in a page of the cache, a multiple of 16")
    num_gpu_blocks_override: int | None = _argument(int, "pages in the cache")
    kv_cache_memory_bytes: int | None = _argument(size, "the size of the cache, such as 2G")
    kv_cache_dtype: str | None = _argument(
        str, "auto is float16; int8 takes a little over half the memory"
    )
    enable_prefix_caching: bool | None = _argument(
        bool, "reuse the pages of earlier prompts (on by default)"
    )
    prefix_cache_dir: str | Path | None = _argument(
        str, "a folder in which those pages outlive the process"
    )
    prefix_cache_dir_bytes: int | None = _argument(size, "the most that the folder holds (10G)")
    split_special_tokens: bool | None = _argument(
        bool, "a message's text makes no control tokens (on by default)"
    )
    generation_config: str | None = _argument(str, "vllm ignores the model's sampling defaults")
    speculative_config: Mapping[str, Any] | None = _argument(
        json_object, "all settings of speculation, as JSON"
    )
    mmproj: str | Path | None = _argument(
        str, "a GGUF model's projector file, if it does not lie beside that"
    )
    limit_mm_per_prompt: Mapping[str, Any] | None = _argument(
        flags.json_object_or_pairs, "the most images of a prompt, as '{\"image\": 2}'"
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _argument(
        json_object, "settings that replace those of the image processor"
    )
    enable_lora: bool | None = _argument(bool, "let requests name LoRA adapters")
    max_lora_rank: int | None = _argument(int, "refuse adapters of a higher rank")
    tensor_parallel_size: int | None = _argument(
        int, "ranks that share the model; under mpiexec, all of them"
    )
    backend: str | None = _argument(
        str, "cpu, triton, eager or a plug-in's name; by default the device's fastest"
    )
    device: Any = _argument(str, "auto, or PyTorch's name for one, such as cpu, cuda:1, xpu or mps")
    gpu_memory_utilization: float | None = _argument(
        float, "the most of a GPU's memory to take, from 0 to 1"
    )
    enforce_eager: bool | None = _argument(bool, "run op by op, and not as one kernel")
    compilation_config: CompilationConfig | Mapping[str, Any] | int | None = _argument(
        flags.json_object_or_level, argparse.SUPPRESS
    )
    attention_config: AttentionConfig | Mapping[str, Any] | None = _argument(
        json_object, argparse.SUPPRESS
    )
    attention_backend: str | None = _argument(str, "CPU, EAGER, TRITON or a plug-in's name")
    num_threads: int | None = _argument(int, "by default, the cores that this process may use")
    dump_plan: str | Path | None = _argument(str, "a folder that gets each plan as JSON")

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


def engine_config(args: EngineArgs) -> EngineConfig:
    if not isinstance(args.model, str | os.PathLike):
        raise ValueError(f"model must be {MODEL_HELP}, got {args.model!r:.80}")
    kernels = kernel_settings(
        args.compilation_config, args.attention_config, args.attention_backend
    )
    names = {each.name for each in fields(EngineConfig)}
    return EngineConfig.of(**{n: value for n, value in vars(args).items() if n in names}, **kernels)
