"""How much of the available memory goes to the KV cache."""

import logging
from typing import NamedTuple

from forerun.config.engine import EngineConfig
from forerun.errors import ModelError
from forerun.machine import format_bytes

logger = logging.getLogger("forerun")

# The prefix cache grows into all of its pages in time, so by default it is not given all memory.
USUAL_CACHE_BYTES = 4 << 30
SHARE_OF_FREE_MEMORY = 0.8


class CacheSize(NamedTuple):
    num_pages: int
    max_model_len: int


def size_cache(
    config: EngineConfig, context_length: int, position_bytes: int, weight_bytes: int, memory: int
) -> CacheSize:
    """A sequence of max_model_len always fits the cache alone, so no request waits for ever."""
    length = config.max_model_len or context_length
    if length > context_length:
        raise ValueError(f"max_model_len is {length}, but the model's context is {context_length}")
    page_bytes = position_bytes * config.block_size
    if weight_bytes + page_bytes > memory:
        raise ModelError(
            f"the weights take {format_bytes(weight_bytes)}, but only {format_bytes(memory)} of "
            "memory is available. Choose a smaller model, or a smaller quantization such as q4_0."
        )

    pages_for_one = -(-length // config.block_size)
    if config.num_gpu_blocks_override:
        pages, limit = config.num_gpu_blocks_override, "num_gpu_blocks_override"
    elif config.kv_cache_memory_bytes:
        pages, limit = config.kv_cache_memory_bytes // page_bytes, "kv_cache_memory_bytes"
    else:
        affordable = int((memory - weight_bytes) * SHARE_OF_FREE_MEMORY) // page_bytes
        pages = min(max(pages_for_one, USUAL_CACHE_BYTES // page_bytes), affordable)
        pages, limit = min(pages, pages_for_one * config.max_num_seqs), "the available memory"

    capacity = pages * config.block_size
    if capacity >= length:
        return CacheSize(pages, length)
    if config.max_model_len or not pages:
        raise ValueError(
            f"{limit} leaves the cache room for {capacity} tokens, but max_model_len is {length}, "
            f"which needs {format_bytes(pages_for_one * page_bytes)}"
        )
    logger.warning("max_model_len is lowered from %d to %d to fit %s", length, capacity, limit)
    return CacheSize(pages, capacity)
