"""Decides which weights stay on the CPU, when a model is larger than its GPU."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from forerun.backends.platform import Platform
from forerun.cache.sizing import FEWEST_STATES, SHARE_OF_FREE_MEMORY, sequence_bytes
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError
from forerun.graph.splitting import Split, movable_weights
from forerun.graph.weights import Weight
from forerun.machine import format_bytes
from forerun.runner.model import Model

# Unless the user sets the context, it gets this share of the card, within these tokens.
CONTEXT_SHARE, SHORT_CONTEXT, USEFUL_CONTEXT = 1 / 6, 4096, 32768
MOST_CONTEXT_SHARE = 1 / 3  # of a card that is too small even for the short one
STEP_SHARE, FEWEST_ROWS = 1 / 8, 32  # Steps shrink until they take no more of the card.
USUAL_LORA_RANK, ADAPTER_SHARE = 64, 1 / 5
STREAMED_ROWS = 2048  # A step that streams experts takes seconds, whatever its rows.


def context_bytes(model: Model, config: EngineArgs, memory: int, drafter_bytes: int = 0) -> int:
    """Returns the memory that weights may not take from the caches, with their margin. A drafter
    keeps `drafter_bytes` for each position.
    """
    graph = model.graph

    def bytes_of(tokens: int) -> int:
        tokens = min(tokens, model.context_length)
        pages = sequence_bytes(graph.cache_groups, tokens, config) + tokens * drafter_bytes
        return int((pages + 8 * graph.state_floats * FEWEST_STATES) / SHARE_OF_FREE_MEMORY) + 4096

    if pages := config.num_gpu_blocks_override:
        position = sum(group.position_bytes for group in graph.cache_groups) + drafter_bytes
        size = pages * config.block_size * position
        return size + bytes_of(0) + (size if graph.state_floats else 0)
    if config.kv_cache_memory_bytes or config.max_model_len:
        return config.kv_cache_memory_bytes or bytes_of(config.max_model_len or 0)
    least = min(bytes_of(SHORT_CONTEXT), int(memory * MOST_CONTEXT_SHARE))
    least = max(least, bytes_of(config.block_size))
    return min(max(least, int(memory * CONTEXT_SHARE)), bytes_of(USEFUL_CONTEXT))


def fitted_steps(model: Model, config: EngineArgs, platform: Platform, memory: int) -> EngineArgs:
    """Returns the settings with as many rows in a step as suit a card, and what streams to it."""
    graph, formats, rows = model.graph, model.layout.formats, config.step_tokens
    if model.expert_bytes and model.layout.size > memory:
        rows = STREAMED_ROWS
    most = platform.working_bytes(graph, formats, 1) + memory * STEP_SHARE
    while rows > FEWEST_ROWS and platform.working_bytes(graph, formats, rows) > most:
        rows //= 2
    return replace(config, max_num_batched_tokens=rows)


def adapter_bytes(model: Model, config: EngineArgs, memory: int) -> int:
    """Returns the room that a GPU keeps for LoRA adapters, which is that of one in float32."""
    widths = sum(sum(weight.shape) for layer in movable_weights(model.graph) for weight in layer)
    size = 4 * widths * (config.max_lora_rank or USUAL_LORA_RANK)
    return min(size, int(memory * ADAPTER_SHARE)) if config.enable_lora else 0


def gpu_weight_bytes(model: Model, split: Split) -> int:
    return model.layout.size - _size(model, split.on_cpu) + split.slots * _slot_bytes(model, split)


def choose_split(
    model: Model, config: EngineArgs, platform: Platform, memory: int, context: int
) -> Split:
    """Returns the split that leaves most in a GPU's `memory`, beside the bytes of the `context`.

    Experts leave first, and what room remains is their cache. Then whole MLPs go, and then the rest
    of each layer.
    """
    layers = list(movable_weights(model.graph))
    experts = [[w for w in layer if w.experts] for layer in layers]
    mlps = [[w for w in layer if ".mlp." in w.name and not w.experts] for layer in layers]
    by_hand = _by_hand(model, config, layers, [*experts, *mlps, *layers])
    groups = [[], [w for layer in experts for w in layer], *mlps, *layers]
    choices = list(accumulate(groups, frozenset.union, initial=by_hand))[1:]
    cached, working, room = frozenset(groups[1]) - by_hand, 0, memory - context

    def working_bytes(split: Split) -> int:
        return platform.working_bytes(model.graph, model.layout.formats, config.step_tokens, split)

    for on_cpu in dict.fromkeys(choices):
        split = Split(on_cpu, cached & on_cpu, 1)
        # What steps take is slow to find and differs little, so the last answer rules out most.
        if working + (weights := model.layout.size - _size(model, on_cpu)) > room:
            continue
        if (spare := room - weights - (working := working_bytes(split))) >= 0:
            slots = spare // _slot_bytes(model, split) if split.cached else 0
            slots = min([slots, *(weight.experts for weight in split.cached)])
            return split._replace(slots=slots) if slots else Split(on_cpu)
    least = model.layout.size - _size(model, choices[-1]) + working_bytes(Split(choices[-1]))
    is_set = config.max_model_len or config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    if not is_set and least + context_bytes(model, replace(config, max_model_len=1), 0) <= memory:
        return Split(choices[-1])  # The context gets what is left.
    raise ModelError(
        f"the GPU has {format_bytes(max(0, memory))} for the model. With all that can be on the "
        f"CPU it still needs {format_bytes(least)} there, and {format_bytes(context)} for the "
        "context. Raise gpu_memory_bytes, shorten the context, or choose device='cpu'."
    )


def _by_hand(
    model: Model, config: EngineArgs, layers: list[list[Weight]], in_order: list[list[Weight]]
) -> frozenset[Weight]:
    """Returns the weights that vLLM's and llama.cpp's flags keep off the GPU."""
    with_experts = layers if config.cpu_moe else layers[: config.n_cpu_moe or 0]
    found = {weight for layer in with_experts for weight in layer if weight.experts}
    if config.n_gpu_layers is not None and config.n_gpu_layers >= 0:
        found.update(*layers[: max(0, len(layers) - config.n_gpu_layers)])
    for group in in_order:
        if _size(model, found) < config.cpu_offload_gb * (1 << 30):
            found.update(group)
    return frozenset(found)


def _size(model: Model, weights: Iterable[Weight]) -> int:
    return sum(map(model.layout.bytes_of, weights))


def _slot_bytes(model: Model, split: Split) -> int:
    """Returns what one slot takes, in all layers together."""
    weights = split.cached_weights(model.graph)
    return sum(model.layout.bytes_of(weight) // weight.experts for weight in weights)
