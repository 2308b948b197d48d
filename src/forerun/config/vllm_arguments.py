"""These tables hold the arguments that vLLM has and Forerun has no use for.

Scripts pass them out of habit, so each is accepted wherever it cannot change an answer. The same
tables serve the Python API and the flags. A name that is in none of them is an error.
"""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any, TypeVar

from forerun.config.flags import flag_of, has_flag, json_object
from forerun.errors import logger

Class = TypeVar("Class", bound=type[Any])


@dataclass(frozen=True)
class Argument:
    """Says which values of an argument ask for nothing more than Forerun does."""

    kind: type  # A flag's text is read as this type.
    neutral: tuple[object, ...] | None = None  # These values are harmless; without it, all are.
    notice: str = ""  # Other values are accepted with this notice; without it, they are refused.
    keys: "Table | None" = None  # A dict is checked key by key.


Table = Mapping[str, Argument]


def _any_value(kind: type, names: str) -> dict[str, Argument]:
    return dict.fromkeys(names.split(), Argument(kind))


def _only(value: object, names: str) -> dict[str, Argument]:
    return dict.fromkeys(names.split(), Argument(type(value), (value,)))


def _only_unset(kind: type, names: str) -> dict[str, Argument]:
    return dict.fromkeys(names.split(), Argument(kind, ()))


# With a reasoning parser, vLLM lets a model think freely before the grammar applies.
_REASONING_PARSER = Argument(str, ("",), "it does not decide where a grammar begins")

STRUCTURED_OUTPUTS_KEYS: Table = {
    **_any_value(bool, "disable_fallback enable_in_reasoning"),
    "backend": Argument(str),
    **_only(False, "disable_additional_properties"),
    "disable_any_whitespace": Argument(bool, (True,), "JSON has one space after , and : only"),
    "reasoning_parser": _REASONING_PARSER,
}

# These are the arguments of `LLM`, and so the flags of each command that runs a model.
ENGINE_ARGUMENTS: Table = {
    # They tune vLLM's own scheduler, kernels and loader.
    **_any_value(
        bool,
        """aggregate_engine_logging allow_deprecated_quantization async_scheduling
        disable_cascade_attn disable_custom_all_reduce disable_hybrid_kv_cache_manager
        disable_log_requests disable_log_stats enable_dbo enable_eplb enable_expert_parallel
        enable_flashinfer_autotune trust_remote_code use_tqdm_on_load use_v2_block_manager""",
    ),
    **_any_value(
        int,
        """long_prefill_token_threshold max_cudagraph_capture_size max_logprobs
        max_long_partial_prefills max_num_partial_prefills max_parallel_loading_workers
        max_seq_len_to_capture num_scheduler_steps optimization_level stream_interval""",
    ),
    **_any_value(
        str,
        """all2all_backend code_revision guided_decoding_backend linear_backend mamba_cache_dtype
        mamba_ssm_cache_dtype moe_backend performance_mode prefix_caching_hash_algo
        safetensors_load_strategy served_model_name""",
    ),
    **_any_value(dict, "kernel_config model_loader_extra_config"),
    "cudagraph_capture_sizes": Argument(list),
    "swap_space": Argument(float),
    "structured_outputs_config": Argument(dict, keys=STRUCTURED_OUTPUTS_KEYS),
    **_any_value(int, "max_cpu_loras max_loras"),  # Any number of adapters share a step.
    # They tune the loading of images, which Forerun does only when one comes in a prompt itself.
    **_any_value(bool, "disable_mm_preprocessor_cache language_model_only skip_mm_profiling"),
    **_any_value(str, "allowed_local_media_path lora_dtype"),
    **_any_value(str, "mm_encoder_tp_mode mm_processor_cache_type"),
    "media_io_kwargs": Argument(dict),
    "allowed_media_domains": Argument(list),
    "mm_processor_cache_gb": Argument(float),
    # Their other values ask for something that is not done, but the answers are the same.
    "distributed_executor_backend": Argument(
        str, ("mp", "uni"), "ranks are processes that Forerun or mpiexec starts"
    ),
    "enable_chunked_prefill": Argument(
        bool, (True,), "a prompt longer than max_num_batched_tokens always runs in chunks"
    ),
    "enable_log_requests": Argument(bool, (False,), "only the server logs requests"),
    "reasoning_parser": _REASONING_PARSER,
    # Their other values would change the answers, or need a feature that is missing.
    **_only(
        1,
        """data_parallel_size decode_context_parallel_size nnodes pipeline_parallel_size
        prefill_context_parallel_size""",
    ),
    **_only(
        False,
        """calculate_kv_scales disable_sliding_window enable_prompt_embeds
        enable_return_routed_experts enable_sleep_mode skip_tokenizer_init""",
    ),
    **_only({}, "additional_config override_generation_config rope_scaling"),
    **_only_unset(str, "hf_config_path tokenizer_revision"),
    **_only_unset(dict, "kv_transfer_config pooler_config profiler_config quantization_config"),
    "node_rank": Argument(int, (0,)),
    "config_format": Argument(str, ("auto", "hf")),
    "convert": Argument(str, ("auto", "none")),
    "logits_processors": Argument(list, ([],)),
    "logprobs_mode": Argument(str, ("raw_logprobs",)),
    "model_impl": Argument(str, ("auto", "vllm")),
    "scheduling_policy": Argument(str, ("fcfs",)),
    "task": Argument(str, ("auto", "generate", "embed", "score", "classify")),  # The files tell.
    "tokenizer_mode": Argument(str, ("auto", "hf")),
}

# These are the arguments of `LLM`'s methods, which pass over the harmless ones of `LLM` too.
CALL_ARGUMENTS: Table = {
    **{name: each for name, each in ENGINE_ARGUMENTS.items() if not each.neutral or each.notice},
    **_only_unset(object, "concurrency_limit priority"),
    "max_lora_rank": Argument(int),
    "limit_mm_per_prompt": Argument(dict),
    **_only({}, "mm_processor_kwargs tokenization_kwargs"),
    "chat_template_content_format": Argument(str, ("auto",)),
}

# These are the further arguments of `AsyncLLM.generate`.
ASYNC_ARGUMENTS: Table = {
    **CALL_ARGUMENTS,
    **_only(0, "priority data_parallel_rank"),
    **_any_value(object, "prompt_text trace_headers"),
}

# These are the fields of `SamplingParams`.
SAMPLING_ARGUMENTS: Table = {
    **_only_unset(
        object,
        """guided_decoding logprob_token_ids prompt_logprob_start prompt_logprob_token_ids
        repetition_detection truncate_prompt_tokens""",
    ),
    **_only(False, "flat_logprobs skip_reading_prefix_cache"),
    "best_of": Argument(int, (1,)),
    "extra_args": Argument(dict, ({},)),
    "logits_processors": Argument(list, ([],)),
    "skip_clone": Argument(bool),
    "stream_interval": Argument(int),
    "thinking_token_budget": Argument(int, (-1,)),
}

# These are the fields of `PoolingParams`.
POOLING_ARGUMENTS: Table = {
    **_only_unset(object, "late_chunking_params returned_token_ids step_tag_id"),
    **_only(False, "requires_token_ids skip_reading_prefix_cache"),
    "extra_kwargs": Argument(dict, ({},)),
    "task": Argument(str, ("embed", "classify", "score")),  # The method that is called tells it.
}

# These are the further flags of `vllm serve`.
SERVER_ARGUMENTS: Table = {
    "enable_prompt_tokens_details": Argument(bool),  # Usage always counts the cached tokens.
    **_any_value(bool, "disable_fastapi_docs disable_frontend_multiprocessing"),
    **_any_value(int, "api_server_count max_log_len"),
    "disable_access_log_for_endpoints": Argument(str),
    "chat_template_content_format": Argument(
        str, ("auto",), "a template gets a message's parts only if it loops over them"
    ),
    "enable_log_outputs": Argument(bool, (False,), "outputs are not logged"),
    **_only(
        False,
        """allow_credentials enable_force_include_usage enable_request_id_headers
        exclude_tools_when_tool_choice_none return_tokens_as_token_ids""",
    ),
    **_only_unset(str, "root_path ssl_ca_certs ssl_certfile ssl_keyfile uds"),
    **_only_unset(list, "middleware"),
    "default_chat_template_kwargs": Argument(dict, ({},)),
    "response_role": Argument(str, ("assistant",)),
}


def add_vllm_flags(parser: argparse.ArgumentParser, table: Table, prefix: str = "") -> None:
    """Adds a flag for each argument that the parser has none for. --help leaves them out.

    Only those that are given get a value, under their name after `prefix`.
    """
    options_by_kind: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        dict: {"type": json_object},
        list: {"nargs": "+"},
    }
    group = parser.add_argument_group(argument_default=argparse.SUPPRESS)
    for name, argument in table.items():
        if not has_flag(parser, flag_of(name)):
            options = options_by_kind.get(argument.kind, {"type": argument.kind})
            group.add_argument(flag_of(name), dest=prefix + name, help=argparse.SUPPRESS, **options)


def check_vllm_arguments(arguments: Mapping[str, Any], table: Table = ENGINE_ARGUMENTS) -> None:
    """Refuses each argument that could change an answer, and gives a notice of those that ask for
    something else that is not done. None stands for an argument that is left out.
    """
    for name, value in arguments.items():
        if name not in table:
            raise TypeError(f"Forerun does not support the argument {name!r}")
        _check(name, value, table[name])


def _check(name: str, value: Any, argument: Argument) -> None:
    if value is None:
        return
    if argument.keys is not None:
        _check_keys(name, value, argument.keys)
    elif argument.neutral is None or value in argument.neutral:
        return
    elif argument.notice:
        logger.warning("%s=%.80r has no effect: %s", name, value, argument.notice)
    else:
        allowed = " or ".join(map(repr, argument.neutral)) or "left out"
        raise ValueError(f"{name}={value!r:.80} is not supported; it must be {allowed}")


def _check_keys(name: str, settings: object, keys: Table) -> None:
    if not isinstance(settings, Mapping):
        raise ValueError(f"{name} must be a dict, got {settings!r:.80}")
    for key, value in settings.items():
        if key not in keys:
            raise ValueError(f"{name} does not support the key {key!r}")
        _check(f"{name}.{key}", value, keys[key])


def accepting(table: Table) -> Callable[[Class], Class]:
    """Has a dataclass's constructor check and drop the named arguments that only vLLM's has."""

    def decorate(cls: Class) -> Class:
        initialize, own = cls.__init__, {each.name for each in fields(cls)}

        @wraps(initialize)
        def adapted(self: Any, *values: Any, **named: Any) -> None:
            check_vllm_arguments({name: named.pop(name) for name in named.keys() - own}, table)
            initialize(self, *values, **named)

        cls.__init__ = adapted
        return cls

    return decorate
