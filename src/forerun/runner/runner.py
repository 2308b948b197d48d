"""Defines the runner, which is a placed model that is ready to run steps."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import forerun
from forerun import machine, native
from forerun.backends.backend import Backend, BackendConfig, Ranks
from forerun.backends.step import Step, StepResult
from forerun.cache.entry_folder import EntryFolder
from forerun.cache.memory import ImageMark, SequenceMemory
from forerun.cache.pages import PagePool, Pool, StatePool
from forerun.cache.prefix_store import PrefixStore
from forerun.cache.sizing import USUAL_STATES, most_held
from forerun.checkpoints.digest import file_digest
from forerun.checkpoints.ngram_table import NgramTable
from forerun.config.significant import significant_settings
from forerun.errors import logger
from forerun.graph.lora import Adapter
from forerun.model_config import LARGEST_SIZE
from forerun.runner.model import Model
from forerun.runner.placement import Placement

# These latest tokens behind a window stay in the prefix cache, where other groups take most memory.
COLD_TOKENS = 1024
IDLE_ADAPTERS = 8  # These stay loaded beside those that are in use.


def build_backend(
    placement: Placement, model: Model, ranks: Ranks | None = None
) -> tuple[Backend, NDArray[np.uint8]]:
    """Returns the backend and the packed weights of a placed model, or of one rank's shard."""
    config, is_paged = placement.config, placement.disk_bytes > 0
    if is_paged:
        logger.warning(
            "%s of the experts do not fit in memory, and are read from disk as they are chosen",
            machine.format_bytes(placement.disk_bytes),
        )
    tables = {table.op.name: partial(_looked_up, table) for table in model.tables}
    packed = model.packed_weights(config.num_threads or 1, is_paged)
    if placement.platform.maps_weights and not (is_paged or ranks):  # This touches every page.
        native.spread_over_nodes(packed, machine.memory_nodes())
    parts = BackendConfig(
        graph=model.graph,
        formats=model.layout.formats,
        weights=model.layout.views(packed),
        num_pages=placement.size.num_pages,
        page_size=config.block_size,
        max_rows=placement.max_rows,
        num_threads=config.num_threads or 1,
        plan_folder=config.dump_plan,
        ranks=ranks,
        num_states=placement.size.num_states,
        pages_experts=is_paged,
        takes_adapters=bool(config.enable_lora),
        image_rules=placement.image_rules,
        split=placement.split,
        tables=tables,
    )
    return placement.platform.build(parts), packed


def _looked_up(table: NgramTable, step: Step) -> NDArray[np.float32]:
    ids = [table.ids_of(span.history, span.tokens, span.start) for span in step.spans]
    return table.rows(np.concatenate(ids))


class Runner:
    """A Runner holds a loaded model's backend, and the page pools of its KV cache."""

    def __init__(self, placement: Placement, backend: Backend | None = None) -> None:
        """Loads the model in this process, unless ranks have made its `backend` already."""
        model, config, size = placement.model, placement.config, placement.size
        if backend is None:
            backend, self.packed = build_backend(placement, model)
        self.placement, self.model, self.config, self.backend = placement, model, config, backend
        self.platform, self.max_rows = placement.platform, placement.max_rows
        self.num_threads, self.max_model_len = config.num_threads or 1, size.max_model_len
        # The most tokens that a sequence runs with LongRoPE's short factors.
        self.short_rope_limit = model.graph.short_rope_limit or LARGEST_SIZE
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
        for pool in self._all_pools:
            pool.most_idle = int(pool.num_pages * placement.idle_share)
        if states := self.state_pool:  # Without a snapshot, a prefix's pages are of no use.
            states.most_idle = min(states.num_pages, max(states.most_idle, USUAL_STATES))
        folder = config.prefix_cache_dir
        self.prefix_store = self._store_in(folder) if folder else None
        self._held_adapters: list[bytes] = []  # by the backend, the last used first
        if placement.split.on_cpu:
            logger.info("%s: %s", model.name, placement.summary())
        elif used := backend.device_bytes:
            size_there = machine.format_bytes(used)
            logger.info("%s takes %s of the device's memory", model.name, size_there)

    @cached_property
    def packed(self) -> NDArray[np.uint8]:
        """Returns all weights. Where ranks hold slices, only drafters and measuring ask for it."""
        return self.model.packed_weights(self.num_threads)

    @property
    def cache_usage(self) -> float:
        """Returns the share of the cache's memory that sequences hold."""
        free = sum(pool.num_free * pool.page_bytes for pool in self._all_pools)
        return 1 - free / self.placement.cache_bytes

    def new_memory(
        self,
        salt: str | None = None,
        always_shares: bool = False,
        adapter: Adapter | None = None,
        images: Sequence[ImageMark] = (),
    ) -> SequenceMemory:
        shares = self.config.enable_prefix_caching or always_shares
        digest = adapter.digest if adapter else None
        store = self.prefix_store
        return SequenceMemory(self.pools, self.state_pool, shares, salt, digest, store, images)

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

    def close(self) -> None:
        """Writes the prefixes that are on their way to disk, and lets go of the weights."""
        if self.prefix_store:
            self.prefix_store.flush()
        self.backend.close()
        vars(self).pop("packed", None)

    def _store_in(self, folder: Path) -> PrefixStore:
        groups: dict[Pool, int | None] = {pool: group for group, pool in enumerate(self.pools)}
        groups |= {self.state_pool: None} if self.state_pool else {}
        entries = EntryFolder(folder, self.config.prefix_cache_dir_bytes)
        return PrefixStore(entries, _identity(self.placement), self.backend, groups)


@cache
def _code_digest() -> str:
    """Hashes Forerun's own code, since a change of it may change bits while the version stays."""
    sources = sorted(Path(forerun.__file__).parent.rglob("*.py"))
    files = [*sources, Path(str(native.core().__file__))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _identity(placement: Placement) -> bytes:
    """Hashes all that decides a page's bits, beside the tokens, salt and adapter in its key."""
    model, config, platform = placement.model, placement.config, placement.platform
    # A GGUF file's config is a part of the file, and so of that file's digest.
    values = model.config.values if model.checkpoint.path.is_dir() else {}
    facts = [
        _code_digest(),
        list(map(file_digest, model.checkpoint.files)),
        {key: value for key, value in values.items() if key[:1] != "_"},
        [format.name for format in model.layout.formats.values()],
        [model.is_dummy, config.block_size, platform.label, platform.dtype],
        significant_settings(config),
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).digest()
