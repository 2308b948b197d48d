"""A model that is ready to run steps."""

import logging
from dataclasses import replace

from forerun import machine, native
from forerun.backends.step import Setup, position_bytes
from forerun.backends.target import Target
from forerun.config.engine import EngineConfig
from forerun.runner.model import Model
from forerun.runner.pages import PagePool
from forerun.runner.sizing import size_cache


class Runner:
    def __init__(
        self, model: Model, config: EngineConfig, target: Target, other_bytes: int = 0
    ) -> None:
        """`other_bytes` of the available memory are spoken for by another model."""
        config = replace(config, block_size=target.page_size(config.block_size))
        self.model, self.config, self.target = model, config, target
        self.num_threads = config.num_threads or machine.usable_cores()
        memory = target.available_memory(config.gpu_memory_utilization)
        token_bytes = position_bytes(model.graph.cache)
        num_pages, self.max_model_len = size_cache(
            config,
            model.context_length,
            token_bytes,
            model.layout.size,
            max(0, memory - other_bytes),
        )
        self._spare_bytes = memory - model.layout.size - num_pages * config.block_size * token_bytes
        # What was asked for, and not what the memory allowed, so that memory changes no answer.
        self.rope_length = config.max_model_len or model.context_length
        self.max_rows = min(config.max_num_batched_tokens, num_pages * config.block_size)
        self.pages = PagePool(num_pages, config.block_size)
        self.packed = model.packed_weights(self.num_threads)
        if target.backend == "cpu":
            native.spread_over_nodes(self.packed, machine.memory_nodes())
        weights = {w: self.packed[begin:end] for w, (begin, end) in model.layout.extents.items()}
        setup = Setup(
            graph=model.graph.for_length(self.rope_length),
            formats=model.layout.formats,
            weights=weights,
            num_pages=num_pages,
            page_size=config.block_size,
            max_rows=self.max_rows,
            num_threads=self.num_threads,
            plan_folder=config.dump_plan,
        )
        self.backend = target.build(setup)
        self.backends = [self.backend]  # with those of any models that draft for it
        if used := self.backend.device_bytes:
            logging.getLogger("forerun").info(
                "%s takes %s of the device's memory", model.name, machine.format_bytes(used)
            )

    def companion(self, model: Model) -> "Runner":
        """Runs a draft model, with as many pages as this one has if the memory allows."""
        config = self.config
        page_bytes = config.block_size * position_bytes(model.graph.cache)
        affordable = (self._spare_bytes - model.layout.size) // page_bytes
        pages = max(1, min(self.pages.num_pages, affordable))
        own = replace(
            config,
            num_gpu_blocks_override=pages,
            max_model_len=min(self.max_model_len, model.context_length, pages * config.block_size),
            dump_plan=config.dump_plan and config.dump_plan / "draft",
        )
        # A device's free memory is less by our weights already; the host's is not, for a mapping.
        runner = Runner(model, own, self.target, self.model.layout.size * self.target.is_on_host)
        self.backends.append(runner.backend)
        return runner
