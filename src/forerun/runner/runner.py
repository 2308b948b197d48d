"""A model that is ready to run steps."""

from dataclasses import replace

from forerun import machine, native
from forerun.backends import BACKENDS
from forerun.backends.step import Setup
from forerun.config.engine import EngineConfig
from forerun.errors import check_choice
from forerun.runner.model import Model
from forerun.runner.pages import PagePool
from forerun.runner.sizing import size_cache


class Runner:
    def __init__(self, model: Model, config: EngineConfig, other_bytes: int = 0) -> None:
        """`other_bytes` of the available memory are spoken for by another model."""
        self.model, self.config = model, config
        self.num_threads = config.num_threads or machine.usable_cores()
        backend = BACKENDS[check_choice("backend", config.backend, BACKENDS)]
        num_pages, self.max_model_len = size_cache(
            config,
            model.context_length,
            backend.position_bytes(model.graph.cache),
            model.layout.size,
            max(0, machine.available_memory() - other_bytes),
        )
        # What was asked for, and not what the memory allowed, so that memory changes no answer.
        self.rope_length = config.max_model_len or model.context_length
        self.max_rows = min(config.max_num_batched_tokens, num_pages * config.block_size)
        self.pages = PagePool(num_pages, config.block_size)
        self.packed = model.packed_weights(self.num_threads)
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
        self.backend = backend(setup)
        self.backends = [self.backend]  # with those of any models that draft for it

    def companion(self, model: Model) -> "Runner":
        """Runs a draft model, with as many pages as this one has if the memory allows."""
        config, position_bytes = self.config, self.backend.position_bytes
        cache_bytes = (
            self.pages.num_pages * config.block_size * position_bytes(self.model.graph.cache)
        )
        spare = (
            machine.available_memory() - self.model.layout.size - cache_bytes - model.layout.size
        )
        affordable = spare // (config.block_size * position_bytes(model.graph.cache))
        pages = max(1, min(self.pages.num_pages, affordable))
        own = replace(
            config,
            num_gpu_blocks_override=pages,
            max_model_len=min(self.max_model_len, model.context_length, pages * config.block_size),
            dump_plan=config.dump_plan and config.dump_plan / "draft",
        )
        runner = Runner(model, own, self.model.layout.size)
        self.backends.append(runner.backend)
        return runner
