"""Decides how much of the available memory goes to the KV cache."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from forerun.arithmetic import ceil_div
from forerun.cache.states import SNAPSHOT_TOKENS
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError, logger
from forerun.graph.caches import CacheGroup
from forerun.machine import format_bytes

# By default the prefix cache grows to this. Only running sequences take more, for a long context.
USUAL_CACHE_BYTES = 4 << 30
SHARE_OF_FREE_MEMORY = 0.8
SHARE_OF_ADDRESS_SPACE = 0.5  # Threads, their heaps and a step's scratch reserve much as well.
# By default a windowed group has room for this share of a context, for concurrent requests.
WINDOWED_SHARE = 1 / 16
FEWEST_STATES = 2  # One is the sequence's own, and one the snapshot that it begins with.
USUAL_STATES = 16  # The default budget grows to hold these, beside a whole context.
# It grows further, within this share of the free memory, until each sequence has a snapshot too.
STATES_SHARE = 1 / 4
# Experts that do not fit get this share of what the other weights leave. The cache has the rest.
EXPERTS_SHARE = 7 / 8


class CacheSize(NamedTuple):
    num_pages: tuple[int, ...]  # for each cache group
    max_model_len: int
    num_states: int = 0  # slots of recurrent state, for running sequences and for snapshots

    @classmethod
    def least(cls, sizes: Sequence["CacheSize"]) -> "CacheSize":
        """Returns the size that fits on every rank."""
        pages, lengths, states = zip(*sizes, strict=True)
        return cls(tuple(map(min, zip(*pages, strict=True))), min(lengths), min(states))


def experts_on_disk(weight_bytes: int, expert_bytes: int, memory: int) -> int:
    """Returns the bytes of experts that memory has no room for. All other weights must fit."""
    room = max(0, memory - (weight_bytes - expert_bytes))
    return max(0, expert_bytes - int(room * EXPERTS_SHARE))


def most_held(group: CacheGroup, length: int, config: EngineArgs) -> int:
    """Returns the most pages of a group that a sequence of `length` tokens holds at once.

    With a window, those are the window's and one step's, and a partly used page at each end.
    """
    pages = ceil_div(length, config.block_size)
    reach = ceil_div(group.window + config.step_tokens, config.block_size) + 2
    return min(pages, reach) if group.window else pages


def sequence_bytes(groups: Sequence[CacheGroup], length: int, config: EngineArgs) -> int:
    """Returns the memory that one sequence of `length` tokens needs."""
    return _bytes(groups, [most_held(group, length, config) for group in groups], config)


def _bytes(groups: Sequence[CacheGroup], pages: Sequence[int], config: EngineArgs) -> int:
    sizes = (group.position_bytes * count for group, count in zip(groups, pages, strict=True))
    return config.block_size * sum(sizes)


def size_cache(
    config: EngineArgs,
    context_length: int,
    groups: Sequence[CacheGroup],
    weight_bytes: int,
    memory: int,
    state_bytes: int = 0,
    reservable: int = sys.maxsize,
) -> CacheSize:
    """Sizes the pools so that a sequence of max_model_len fits alone, and none waits for ever.

    Each group gets what that sequence needs. Spare memory then goes to those with the fewest pages.
    `reservable` is the address space that the process's limits leave beside the weights.
    """
    length, size = config.max_model_len or context_length, config.block_size
    if length > context_length:
        raise ValueError(f"max_model_len is {length}, but the model's context is {context_length}")
    page_bytes = _bytes(groups, [1] * len(groups), config)
    if weight_bytes + page_bytes + FEWEST_STATES * state_bytes > memory:
        raise ModelError(
            f"the weights take {format_bytes(weight_bytes)}, but only {format_bytes(memory)} of "
            "memory is available. Choose a smaller model, or a smaller quantization such as q4_0."
        )

    def pages_for(tokens: int, least: int) -> tuple[int, ...]:
        return tuple(max(least, most_held(group, tokens, config)) for group in groups)

    def cost(tokens: int, least: int) -> int:
        return _bytes(groups, pages_for(tokens, least), config)

    def roomy_cost(tokens: int) -> int:
        return cost(tokens, int(tokens * WINDOWED_SHARE) // size)

    def num_states(room: int) -> int:
        useful = 4 * config.max_num_seqs + 2 * length // SNAPSHOT_TOKENS
        return state_bytes and max(FEWEST_STATES, min(room // state_bytes, useful))

    if count := config.num_gpu_blocks_override:
        fits = max(pages_for(length, 0)) <= count
        slots = num_states(max(count * page_bytes, 2 * FEWEST_STATES * state_bytes))
        found = CacheSize((count,) * len(groups), length if fits else count * size, slots)
        return _accepted(found, length, cost(length, 0), "num_gpu_blocks_override", config)
    budget, limit = config.kv_cache_memory_bytes or 0, "kv_cache_memory_bytes"
    if not budget:
        useful = ceil_div(length, size) * config.max_num_seqs * page_bytes
        useful += 2 * num_states(memory) * state_bytes
        affordable = int((memory - weight_bytes) * SHARE_OF_FREE_MEMORY)
        limit = "the available memory"
        if reservable * SHARE_OF_ADDRESS_SPACE < affordable:
            affordable, limit = int(reservable * SHARE_OF_ADDRESS_SPACE), "ulimit's memory limit"
        for_states = min(3 * config.max_num_seqs * state_bytes, int(affordable * STATES_SHARE))
        for_states = max(for_states, USUAL_STATES * state_bytes)
        wanted = max(roomy_cost(length) + for_states, USUAL_CACHE_BYTES)
        budget = min(wanted, useful, affordable)
    # States get most of what one context leaves. They shorten it only if it was not asked for.
    spare = (budget - roomy_cost(length)) * 3 // 4
    least = 0 if config.max_model_len else min(budget // 4, USUAL_STATES * state_bytes)
    slots = num_states(max(spare, least))
    budget, tokens = max(0, budget - slots * state_bytes), length
    if cost(length, 0) > budget:
        measure = (lambda each: cost(each, 0)) if config.max_model_len else roomy_cost
        tokens = bisect_right(range(1, length), budget, key=measure)
    least = bisect_right(range(1, budget // page_bytes + 1), budget, key=lambda n: cost(tokens, n))
    least_bytes = cost(length, 0) + FEWEST_STATES * state_bytes
    shortened = CacheSize(pages_for(tokens, least), tokens, slots)
    return _accepted(shortened, length, least_bytes, limit, config)


def idle_share(config: EngineArgs, cache_bytes: int, weight_bytes: int, memory: int) -> float:
    """Returns the share of a cache in the host's memory that idle pages may grow into."""
    if not (config.kv_cache_memory_bytes or config.num_gpu_blocks_override):
        return min(1, USUAL_CACHE_BYTES / cache_bytes)
    room = max(memory - weight_bytes, memory * (1 - EXPERTS_SHARE))  # Paged experts make way.
    if cache_bytes <= room:
        return 1
    logger.warning(
        "the KV cache may take %s, but the weights leave only %s of memory. "
        "Cached prefixes stay within that, but requests that need more may exhaust it",
        *map(format_bytes, (cache_bytes, room)),
    )
    return room * SHARE_OF_FREE_MEMORY / cache_bytes


def _accepted(
    found: CacheSize, length: int, needed: int, limit: str, config: EngineArgs
) -> CacheSize:
    """Returns `found`, unless it has less than a `length` that the user asked for."""
    capacity = found.max_model_len
    if capacity < length and (config.max_model_len or not capacity):
        raise ValueError(
            f"{limit} leaves the cache room for {capacity} tokens, but max_model_len is {length}, "
            f"which needs {format_bytes(needed)}"
        )
    if capacity < length:
        logger.warning("max_model_len is lowered from %d to %d to fit %s", length, capacity, limit)
    return found
