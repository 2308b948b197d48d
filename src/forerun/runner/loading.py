"""From a model to a backend that holds its weights and cache."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import machine, native
from forerun.backends.step import Backend, Setup, position_bytes
from forerun.backends.target import Target
from forerun.config.engine import EngineConfig
from forerun.errors import ModelError
from forerun.runner.model import Model
from forerun.runner.sizing import CacheSize, size_cache


class Started(NamedTuple):
    backend: Backend
    size: CacheSize
    config: EngineConfig  # with the page size and the threads settled
    target: Target
    weight_bytes: int  # the most that one rank holds
    packed: NDArray[np.uint8] | None = None  # all weights, if this process has them


def cache_size(model: Model, config: EngineConfig, target: Target, memory: int) -> CacheSize:
    token_bytes = position_bytes(model.graph.cache)
    weight_bytes = model.layout.size + target.extra_bytes(model.layout.formats)
    try:
        return size_cache(config, model.context_length, token_bytes, weight_bytes, max(0, memory))
    except ModelError as error:
        if target.is_on_host:
            raise
        raise ModelError(f"on {target.device}, {error} Or choose device='cpu'.") from None


def most_rows(config: EngineConfig, size: CacheSize) -> int:
    return min(config.max_num_batched_tokens, size.num_pages * config.block_size)


def setup_of(
    model: Model, config: EngineConfig, size: CacheSize, packed: NDArray[np.uint8]
) -> Setup:
    return Setup(
        graph=model.graph,
        formats=model.layout.formats,
        weights={w: packed[begin:end] for w, (begin, end) in model.layout.extents.items()},
        num_pages=size.num_pages,
        page_size=config.block_size,
        max_rows=most_rows(config, size),
        num_threads=config.num_threads or 1,
        plan_folder=config.dump_plan,
    )


def start(model: Model, config: EngineConfig, target: Target, other_bytes: int = 0) -> Started:
    """In this process. `other_bytes` of the available memory are spoken for by another model."""
    threads = config.num_threads or machine.usable_cores()
    config = replace(config, block_size=target.page_size(config.block_size), num_threads=threads)
    memory = target.available_memory(config.gpu_memory_utilization)
    size = cache_size(model, config, target, memory - other_bytes)
    packed = model.packed_weights(threads)
    if target.backend == "cpu":
        native.spread_over_nodes(packed, machine.memory_nodes())
    backend = target.build(setup_of(model, config, size, packed))
    return Started(backend, size, config, target, model.layout.size, packed)
