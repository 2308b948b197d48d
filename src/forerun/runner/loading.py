"""Turns a model into a runner whose backend holds its weights and cache."""

import logging
import sys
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
from forerun.runner.sizing import CacheSize, experts_on_disk, size_cache


def paged_bytes(model: Model, platform: Platform, memory: int) -> int:
    """Returns the bytes of experts that stay on disk. Only the mapped weight file allows that."""
    if platform.backend != "cpu" or model.is_dummy:
        return 0
    return experts_on_disk(model.layout.size, model.expert_bytes, memory)


def cache_size(model: Model, config: EngineConfig, platform: Platform, memory: int) -> CacheSize:
    first, *others = model.graph.cache_groups
    groups = [first._replace(drafter_bytes=model.drafter_bytes), *others]
    weight_bytes = model.layout.size + platform.extra_bytes(model.layout.formats)
    weight_bytes -= paged_bytes(model, platform, memory)
    try:
        return size_cache(
            config,
            model.context_length,
            groups,
            weight_bytes,
            max(0, memory),
            4 * model.graph.state_floats,
            machine.reservable_memory(model.layout.size) if platform.is_on_host else sys.maxsize,
        )
    except ModelError as error:
        if platform.is_on_host:
            raise
        raise ModelError(f"on {platform.device}, {error} Or choose device='cpu'.") from None


def backend_config(
    model: Model,
    config: EngineConfig,
    size: CacheSize,
    packed: NDArray[np.uint8],
    is_paged: bool = False,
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
        num_states=size.num_states,
        pages_experts=is_paged,
        takes_adapters=config.enable_lora,
    )


def start(model: Model, config: EngineConfig, platform: Platform, other_bytes: int = 0) -> Runner:
    """Runs a model in this process. Another model has spoken for `other_bytes` of the memory."""
    if platform.backend == "cpu":
        model = model.with_sorted_columns()
    threads = config.num_threads or machine.usable_cores()
    config = replace(config, block_size=platform.page_size(config.block_size), num_threads=threads)
    memory = platform.available_memory(config.gpu_memory_utilization) - other_bytes
    size = cache_size(model, config, platform, memory)
    if paged := paged_bytes(model, platform, memory):
        logging.getLogger("forerun").warning(
            "%s of the experts do not fit in memory, and are read from disk as they are chosen",
            machine.format_bytes(paged),
        )
    packed = model.packed_weights(threads, is_paged=paged > 0)
    if platform.backend == "cpu" and not paged:  # Spreading touches every page.
        native.spread_over_nodes(packed, machine.memory_nodes())
    backend = platform.build(backend_config(model, config, size, packed, paged > 0))
    return Runner(model, backend, size, config, platform, model.layout.size, packed)


def start_beside(main: Runner, draft: Model) -> Runner:
    """Runs a draft model in this process, with as many pages as `main` if the memory allows."""
    config, weights, taken = main.config, main.model.layout.size, 0
    memory = main.platform.available_memory(config.gpu_memory_utilization)
    if paged_bytes(main.model, main.platform, memory - draft.layout.size):
        weights -= main.model.expert_bytes  # They make way.
    if main.platform.is_on_host:  # There, mapped weights and untouched pages still count as free.
        taken = weights + main.cache_bytes
    spare = memory - taken
    if main.platform.is_on_host:
        spare = min(spare, machine.reservable_memory(0) // 2)
    page_bytes = config.block_size * sum(cache.position_bytes for cache in draft.graph.caches)
    wanted = max(*main.size.num_pages, -(-main.max_model_len // config.block_size))
    pages = max(1, min(wanted, (spare - draft.layout.size) // page_bytes))
    own = replace(
        config,
        enable_lora=False,
        num_gpu_blocks_override=pages,
        max_model_len=min(main.max_model_len, draft.context_length, pages * config.block_size),
        dump_plan=config.dump_plan and config.dump_plan / "draft",
    )
    runner = start(draft, own, main.platform, min(taken, weights))
    runner.limit_idle(min(runner.idle_share, main.idle_share))
    return runner
