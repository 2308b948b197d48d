"""Tells which of the engine's settings can change an answer, for fingerprints.

A setting counts unless it is listed here, so that a new one cannot be forgotten.
"""

from dataclasses import fields

from forerun.config.arguments import EngineArgs
from forerun.config.devices import KernelChoice

# These change only speed, memory or where files lie.
INCIDENTAL = """
    block_size download_dir dump_plan enable_lora enable_prefix_caching gpu_memory_utilization
    hf_token max_lora_rank max_num_batched_tokens max_num_seqs num_threads prefix_cache_dir
    prefix_cache_dir_bytes speculative_config cpu_moe cpu_offload_gb gpu_memory_bytes n_cpu_moe
    n_gpu_layers
"""
# These can be spelled in many ways that mean the same. A fingerprint must hold what comes of them:
# the files' digests, the formats, the platform and its kernels, the context and each row's seed.
RESOLVED = """
    model revision tokenizer chat_template mmproj load_format runner dtype quantization backend
    device enforce_eager compilation_config attention_config attention_backend max_model_len
    kv_cache_memory_bytes num_gpu_blocks_override seed
"""


def significant_settings(config: EngineArgs) -> dict[str, object]:
    """Returns all other settings that differ from their defaults, as values for JSON.

    Defaults are left out so that a release with a new setting gives the same fingerprints.
    """
    others = {*INCIDENTAL.split(), *RESOLVED.split()}
    usual = {each.name: each.default for each in fields(config) if each.name not in others}
    values = {name: getattr(config, name) for name in usual} | config.kernels._asdict()
    return {
        name: sorted(value) if isinstance(value, frozenset) else value
        for name, value in values.items()
        if value != (usual | KernelChoice._field_defaults)[name]
    }
