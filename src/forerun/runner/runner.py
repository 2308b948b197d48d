"""A model that is ready to run steps."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.step import position_bytes
from forerun.machine import format_bytes
from forerun.runner import loading
from forerun.runner.model import Model
from forerun.runner.pages import PagePool
from forerun.settings import LARGEST_SIZE


class Runner:
    def __init__(self, model: Model, started: loading.Started) -> None:
        self.model = model
        self.backend, size, self.config, self.target, self.weight_bytes, self._packed = started
        self.backends = [self.backend]  # with those of any models that draft for it
        self.num_threads, self.max_model_len = self.config.num_threads or 1, size.max_model_len
        # The most tokens that a sequence runs with LongRoPE's short factors.
        self.short_rope_limit = model.graph.short_rope_limit or LARGEST_SIZE
        self.max_rows = loading.most_rows(self.config, size)
        self.pages = PagePool(size.num_pages, self.config.block_size)
        if used := self.backend.device_bytes:
            logging.getLogger("forerun").info(
                "%s takes %s of the device's memory", model.name, format_bytes(used)
            )

    @property
    def packed(self) -> NDArray[np.uint8]:
        """All weights. Where ranks hold slices, only measuring and training ask for them."""
        if self._packed is None:
            self._packed = self.model.packed_weights(self.num_threads)
        return self._packed

    def companion(self, model: Model) -> "Runner":
        """Runs a draft model in this process, with as many pages as ours if the memory allows."""
        config, size, taken = self.config, self.config.block_size, 0
        if self.target.is_on_host:  # There, mapped weights and untouched pages still count as free.
            taken = self.model.layout.size
            taken += self.pages.num_pages * size * position_bytes(self.model.graph.cache)
        spare = self.target.available_memory(config.gpu_memory_utilization) - taken
        affordable = (spare - model.layout.size) // (size * position_bytes(model.graph.cache))
        pages = max(1, min(self.pages.num_pages, affordable))
        own = replace(
            config,
            num_gpu_blocks_override=pages,
            max_model_len=min(self.max_model_len, model.context_length, pages * size),
            dump_plan=config.dump_plan and config.dump_plan / "draft",
        )
        runner = Runner(
            model, loading.start(model, own, self.target, min(taken, self.model.layout.size))
        )
        self.backends.append(runner.backend)
        return runner
