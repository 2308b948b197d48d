"""Tells which of the engine's settings can change an answer, for fingerprints.

A setting counts unless it is listed here, so that a new one cannot be forgotten.
"""

from dataclasses import fields

from forerun.config.engine import EngineConfig

# These change only speed, memory or where files lie.
INCIDENTAL = frozenset(
    {
        "block_size",
        "download_dir",
        "dump_plan",
        "enable_lora",
        "enable_prefix_caching",
        "gpu_memory_utilization",
        "hf_token",
        "max_lora_rank",
        "max_num_batched_tokens",
        "max_num_seqs",
        "num_threads",
        "prefix_cache_dir",
        "prefix_cache_dir_bytes",
    }
)
# These can be spelled in many ways that mean the same. A fingerprint must hold what comes of them.
RESOLVED = frozenset(
    {
        *("dtype", "quantization"),  # the weights' formats
        *("backend", "device", "enforce_eager"),  # the platform
        *("kv_cache_memory_bytes", "max_model_len", "num_gpu_blocks_override"),  # the context
        "load_format",  # whether the weights are random
        "mmproj",  # the projector's digest
        "runner",  # the pooling
        "seed",  # each request's own seed
    }
)


def significant_settings(config: EngineConfig) -> dict[str, object]:
    """Returns all other settings that differ from their defaults, as values for JSON.

    Defaults are left out so that a release with a new setting gives the same fingerprints.
    """
    usual = EngineConfig()
    names = (each.name for each in fields(config) if each.name not in INCIDENTAL | RESOLVED)
    values = {name: getattr(config, name) for name in names}
    return {
        name: sorted(value) if isinstance(value, set | frozenset) else value
        for name, value in values.items()
        if value != getattr(usual, name)
    }
