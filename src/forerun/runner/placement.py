"""Decides what a model takes of the memory that it is given, before any weight is mapped."""

import sys
from dataclasses import dataclass, replace

from forerun import machine
from forerun.arithmetic import ceil_div
from forerun.backends.cpu import ON_CPU
from forerun.backends.platform import Platform
from forerun.cache.sizing import (
    EXPERTS_SHARE,
    CacheSize,
    experts_on_disk,
    idle_share,
    size_cache,
)
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError
from forerun.graph.caches import CacheGroup
from forerun.graph.images import ImageRules
from forerun.graph.splitting import WHOLE, Split
from forerun.runner.model import Model
from forerun.runner.split import choose_split, context_bytes, gpu_weight_bytes


@dataclass(frozen=True)
class Placement:
    """A Placement says where a model will run, and what it will take there."""

    model: Model
    config: EngineArgs  # with its page size and threads settled
    platform: Platform
    size: CacheSize
    weight_bytes: int  # of the rank that has the most, with any on disk; on a GPU, those there
    disk_bytes: int  # of its experts that memory has no room for
    idle_share: float = 1  # of the cache, which idle pages may grow into
    image_rules: ImageRules | None = None
    draft: "Placement | None" = None  # of a draft model
    # A drafter that reads states, and an image encoder, run beside the model or on the CPU.
    drafter_platform: Platform = ON_CPU
    encoder_platform: Platform = ON_CPU
    split: Split = WHOLE
    has_drafter: bool = True  # One that nobody has asked for may have had no room.

    @property
    def max_rows(self) -> int:
        return min(self.config.step_tokens, min(self.size.num_pages) * self.config.block_size)

    @property
    def cpu_weight_bytes(self) -> int:
        """Returns the weights that a GPU leaves to the CPU, with any on disk."""
        return sum(map(self.model.layout.bytes_of, self.split.on_cpu))

    def summary(self) -> str:
        """Says in one line what lies where, for a model that is split."""
        split, size = self.split, machine.format_bytes
        there = f"{size(self.weight_bytes)} of weights"
        if split.slots:
            there += f", with {split.slots} of each layer's {min(split.cached).experts} experts,"
        on_disk = f", and {size(self.disk_bytes)} on disk" if self.disk_bytes else ""
        return (
            f"{there} and a context of {self.size.max_model_len} tokens are on the GPU; "
            f"{size(self.cpu_weight_bytes - self.disk_bytes)} of weights are in RAM{on_disk}"
        )

    @property
    def cache_bytes(self) -> int:
        """Returns the most that the pages and the recurrent states take, on all ranks together."""
        graph = self.model.graph
        groups = zip(graph.cache_groups, self.size.num_pages, strict=True)
        positions = sum(group.position_bytes * pages for group, pages in groups)
        return positions * self.config.block_size + 4 * graph.state_floats * self.size.num_states


def place_model(
    model: Model, config: EngineArgs, platform: Platform, memory: int, drafter_bytes: int = 0
) -> Placement:
    """Places a model whose ranks each have `memory`. A drafter keeps `drafter_bytes` for each
    position of the first cache group.
    """
    ranks = config.tensor_parallel_size
    shards = [model.sharded(rank, ranks) for rank in range(ranks)] if ranks > 1 else [model]
    weight_bytes, disk_bytes, sizes = 0, 0, []
    for shard in shards:
        total, paged = platform.weight_bytes(shard.layout), 0
        if platform.maps_weights and not model.is_dummy:
            paged = experts_on_disk(total, shard.expert_bytes, memory)
        reservable = machine.reservable_memory(total) if platform.is_on_host else sys.maxsize
        working = platform.working_bytes(shard.graph, shard.layout.formats, config.step_tokens)
        needs = (
            _groups(shard, drafter_bytes),
            total - paged,
            max(0, memory - working),
            4 * shard.graph.state_floats,
            reservable,
        )
        try:
            sizes.append(size_cache(config, model.context_length, *needs))
        except ModelError as error:
            if platform.is_on_host:
                raise
            steps = f" once steps have their {machine.format_bytes(working)}," if working else ""
            raise ModelError(
                f"on {platform.device},{steps} {error} Or choose device='cpu'."
            ) from None
        weight_bytes, disk_bytes = max(weight_bytes, total), max(disk_bytes, paged)
    placed = Placement(model, config, platform, CacheSize.least(sizes), weight_bytes, disk_bytes)
    if not platform.is_on_host:  # A device's cache takes all of its memory from the start.
        return placed
    share = idle_share(config, placed.cache_bytes, ranks * weight_bytes, ranks * memory)
    return replace(placed, idle_share=share)


def place_on_gpu(
    model: Model, config: EngineArgs, platform: Platform, memory: int, drafter_bytes: int, ram: int
) -> Placement:
    """Places a model in a GPU's `memory`, and what does not fit there in `ram`."""
    context = context_bytes(model, config, memory, drafter_bytes)
    split = choose_split(model, config, platform, memory, context)
    if not split.on_cpu:
        return place_model(model, config, platform, memory, drafter_bytes)
    weights, on_cpu = gpu_weight_bytes(model, split), sum(map(model.layout.bytes_of, split.on_cpu))
    experts = sum(model.layout.bytes_of(weight) for weight in split.on_cpu if weight.experts)
    paged = 0 if model.is_dummy else experts_on_disk(on_cpu, experts, ram)
    if on_cpu - experts > ram * EXPERTS_SHARE:  # The rest is the process's own.
        raise ModelError(
            f"the GPU takes {machine.format_bytes(weights)} of the weights, and the other "
            f"{machine.format_bytes(on_cpu - experts)} overfill the {machine.format_bytes(ram)} of "
            "RAM that is available. Choose a smaller model, or a smaller quantization such as q4_0."
        )
    working = platform.working_bytes(model.graph, model.layout.formats, config.step_tokens, split)
    groups, states = _groups(model, drafter_bytes), 4 * model.graph.state_floats
    size = size_cache(config, model.context_length, groups, weights, memory - working, states)
    return Placement(model, config, platform, size, weights, paged, split=split)


def _groups(model: Model, drafter_bytes: int) -> list[CacheGroup]:
    first, *others = model.graph.cache_groups
    return [first._replace(drafter_bytes=drafter_bytes), *others]


def place_draft(main: Placement, draft: Model, memory: int) -> Placement:
    """Places a draft model in the first rank's `memory`, with as many pages as `main` if it can."""
    config, page_size = main.config, main.config.block_size
    # Experts that are paged make way.
    is_paged = main.disk_bytes and main.platform.is_on_host
    weights = main.weight_bytes - (main.model.expert_bytes if is_paged else 0)
    taken = max(0, weights) + main.cache_bytes // config.tensor_parallel_size
    working = (
        main.platform.working_bytes(each.graph, each.layout.formats, config.step_tokens, split)
        for each, split in ((main.model, main.split), (draft, WHOLE))
    )
    spare = memory - taken - sum(working)
    if main.platform.is_on_host:
        spare = min(spare, machine.reservable_memory(taken) // 2)
    page_bytes = page_size * sum(cache.position_bytes for cache in draft.graph.caches)
    wanted = max(*main.size.num_pages, ceil_div(main.size.max_model_len, page_size))
    pages = max(1, min(wanted, (spare - draft.layout.size) // page_bytes))
    own = replace(
        config,
        enable_lora=False,
        tensor_parallel_size=1,
        prefix_cache_dir=None,
        num_gpu_blocks_override=pages,
        max_model_len=min(main.size.max_model_len, draft.context_length, pages * page_size),
        dump_plan=config.dump_plan and config.dump_plan / "draft",
    )
    draft = draft.laid_out_for(main.platform)
    placed = place_model(draft, own, main.platform, memory - weights)
    return replace(placed, idle_share=min(placed.idle_share, main.idle_share))
