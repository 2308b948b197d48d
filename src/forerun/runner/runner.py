"""Defines the runner, which is a model that is ready to run steps."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import CpuBackend
from forerun.backends.platform import Platform
from forerun.backends.step import Backend, Step, StepResult
from forerun.config.engine import EngineConfig
from forerun.graph.lora import Adapter
from forerun.graph.op import UnsupportedOpError
from forerun.machine import available_memory, format_bytes
from forerun.runner.entry_folder import EntryFolder
from forerun.runner.memory import ImageMark, SequenceMemory
from forerun.runner.model import Model
from forerun.runner.pages import PagePool, Pool, StatePool
from forerun.runner.prefix_store import PrefixStore, Views, identity_of
from forerun.runner.sizing import USUAL_STATES, CacheSize, idle_share, most_held
from forerun.settings import LARGEST_SIZE

# So many tokens behind a window stay in the prefix cache, where other groups take most memory.
COLD_TOKENS = 1024
IDLE_ADAPTERS = 8  # So many stay loaded beside those that are in use.


def most_rows(config: EngineConfig, size: CacheSize) -> int:
    return min(config.max_num_batched_tokens, min(size.num_pages) * config.block_size)


class Runner:
    """A Runner holds a loaded model's backend, and the page pools of its KV cache."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        size: CacheSize,
        config: EngineConfig,
        platform: Platform,
        weight_bytes: int,
        packed: NDArray[np.uint8] | None = None,
    ) -> None:
        """Makes the page pools. `config` has its page size and threads settled.

        `weight_bytes` is the most that one rank holds, and `packed` all the weights, if this
        process has them.
        """
        self.model, self.backend, self.size, self.config = model, backend, size, config
        self.platform, self.weight_bytes, self._packed = platform, weight_bytes, packed
        self.num_threads, self.max_model_len = config.num_threads or 1, size.max_model_len
        # The most tokens that a sequence runs with LongRoPE's short factors.
        self.short_rope_limit = model.graph.short_rope_limit or LARGEST_SIZE
        self.max_rows = most_rows(config, size)
        groups, page_size = model.graph.cache_groups, config.block_size
        cold = LARGEST_SIZE if groups[0].window else max(COLD_TOKENS, self.max_rows) // page_size
        self.pools = [
            PagePool(group, pages, page_size, most_held(group, size.max_model_len, config), cold)
            for group, pages in zip(groups, size.num_pages, strict=True)
        ]
        self.state_pool = None
        if slots := size.num_states:
            self.state_pool = StatePool(slots, 4 * model.graph.state_floats, slots // 2)
        self._all_pools = [*self.pools, *filter(None, [self.state_pool])]
        self.idle_share = 1.0  # A device's cache takes all of its memory from the start.
        if platform.is_on_host:
            self.limit_idle(idle_share(config, self.cache_bytes, weight_bytes, available_memory()))
        self.prefix_store: PrefixStore | None = None
        self._held_adapters: list[bytes] = []  # by the backend, the last used first
        if used := backend.device_bytes:
            logging.getLogger("forerun").info(
                "%s takes %s of the device's memory", model.name, format_bytes(used)
            )

    @cached_property
    def packed(self) -> NDArray[np.uint8]:
        """Returns all weights. Where ranks hold slices, only measuring and training ask for it."""
        return self.model.packed_weights(self.num_threads) if self._packed is None else self._packed

    @property
    def cache_bytes(self) -> int:
        return sum(pool.num_pages * pool.page_bytes for pool in self._all_pools)

    @property
    def cache_usage(self) -> float:
        """Returns the share of the cache's memory that sequences hold."""
        free = sum(pool.num_free * pool.page_bytes for pool in self._all_pools)
        return 1 - free / self.cache_bytes

    def limit_idle(self, share: float) -> None:
        """Keeps idle pages from growing past this share of each pool."""
        self.idle_share = share
        for pool in self.pools:
            pool.most_idle = int(pool.num_pages * share)
        if states := self.state_pool:  # Without a snapshot, a prefix's pages are of no use.
            states.most_idle = min(
                states.num_pages, max(int(states.num_pages * share), USUAL_STATES)
            )

    def require_layer_states(self, user: str) -> None:
        if self.platform.backend != "cpu" or self.platform.is_op_by_op:
            raise UnsupportedOpError(
                f"{user} needs the cpu backend's persistent kernel, and not: {self.platform.label}"
            )

    def new_memory(
        self,
        salt: str | None = None,
        always_shares: bool = False,
        adapter: Adapter | None = None,
        images: Sequence[ImageMark] = (),
    ) -> SequenceMemory:
        shares = self.config.enable_prefix_caching or always_shares
        digest = adapter.digest if adapter else None
        return SequenceMemory(
            self.pools, self.state_pool, shares, salt, digest, self.prefix_store, images
        )

    def keep_prefixes_in(self, folder: Path) -> None:
        """Has the prefix cache write to a folder, and look there for what it lacks."""
        backend = self.backend
        assert isinstance(backend, CpuBackend)
        views: dict[Pool, Views] = {
            pool: partial(backend.page_views, group) for group, pool in enumerate(self.pools)
        }
        if self.state_pool and (states := backend.states) is not None:
            views[self.state_pool] = lambda slot: [states[slot]]
        entries = EntryFolder(folder, self.config.prefix_cache_dir_bytes)
        self.prefix_store = PrefixStore(entries, identity_of(self.model, self.config), views)

    def run_adapted(self, step: Step, adapters: Iterable[Adapter]) -> StepResult:
        """Runs a step whose spans use these adapters. Only those that are new go to the backend."""
        held, self._held_adapters = self._held_adapters, []  # After a failed step, all are new.
        used = {each.digest: None if each.digest in held else each for each in adapters}
        idle = [digest for digest in held if digest not in used][:IDLE_ADAPTERS]
        result = self.backend.run(step._replace(adapters=used | dict.fromkeys(idle)))
        self._held_adapters = [*used, *idle]
        return result

    def forget_prefixes(self) -> None:
        for pool in self._all_pools:
            pool.forget_contents()
