"""Turns a model into a runner whose backend holds its weights and cache."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun import machine, native
from forerun.backends.platform import Platform
from forerun.backends.step import BackendConfig
from forerun.config.engine import EngineConfig
from forerun.errors import ModelError
from forerun.runner.model import Model
from forerun.runner.runner import Runner, most_rows
from forerun.runner.sizing import CacheSize, size_cache


def cache_size(model: Model, config: EngineConfig, platform: Platform, memory: int) -> CacheSize:
    groups = model.graph.cache_groups
    weight_bytes = model.layout.size + platform.extra_bytes(model.layout.formats)
    try:
        return size_cache(config, model.context_length, groups, weight_bytes, max(0, memory))
    except ModelError as error:
        if platform.is_on_host:
            raise
        raise ModelError(f"on {platform.device}, {error} Or choose device='cpu'.") from None


def backend_config(
    model: Model, config: EngineConfig, size: CacheSize, packed: NDArray[np.uint8]
) -> BackendConfig:
    return BackendConfig(
        graph=model.graph,
        formats=model.layout.formats,
        weights={w: packed[begin:end] for w, (begin, end) in model.layout.extents.items()},
        num_pages=size.num_pages,
        page_size=config.block_size,
        max_rows=most_rows(config, size),
        num_threads=config.num_threads or 1,
        plan_folder=config.dump_plan,
    )


def start(model: Model, config: EngineConfig, platform: Platform, other_bytes: int = 0) -> Runner:
    """Runs a model in this process. Another model has spoken for `other_bytes` of the memory."""
    threads = config.num_threads or machine.usable_cores()
    config = replace(config, block_size=platform.page_size(config.block_size), num_threads=threads)
    memory = platform.available_memory(config.gpu_memory_utilization)
    size = cache_size(model, config, platform, memory - other_bytes)
    packed = model.packed_weights(threads)
    if platform.backend == "cpu":
        native.spread_over_nodes(packed, machine.memory_nodes())
    backend = platform.build(backend_config(model, config, size, packed))
    return Runner(model, backend, size, config, platform, model.layout.size, packed)


def start_beside(main: Runner, draft: Model) -> Runner:
    """Runs a draft model in this process, with as many pages as `main` if the memory allows."""
    config, taken = main.config, 0
    if main.platform.is_on_host:  # There, mapped weights and untouched pages still count as free.
        taken = main.model.layout.size + main.cache_bytes
    spare = main.platform.available_memory(config.gpu_memory_utilization) - taken
    page_bytes = config.block_size * sum(cache.position_bytes for cache in draft.graph.caches)
    wanted = max(*main.size.num_pages, -(-main.max_model_len // config.block_size))
    pages = max(1, min(wanted, (spare - draft.layout.size) // page_bytes))
    own = replace(
        config,
        num_gpu_blocks_override=pages,
        max_model_len=min(main.max_model_len, draft.context_length, pages * config.block_size),
        dump_plan=config.dump_plan and config.dump_plan / "draft",
    )
    return start(draft, own, main.platform, min(taken, main.model.layout.size))
