"""Show the instruction set, threads and weight cache, and what a model needs."""

import argparse
import sys

from forerun import __version__, machine, native
from forerun.backends.platform import Platform
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.quantization_config import refuse_unknown_quantization
from forerun.checkpoints.weight_cache import cached_files
from forerun.cli import flags
from forerun.cli.terminal import print_out
from forerun.config.engine import EngineConfig
from forerun.graph.ops.experts import Route
from forerun.machine import format_bytes
from forerun.quantization.formats import QUANTIZATIONS
from forerun.runner.model import Model
from forerun.runner.sizing import experts_on_disk, sequence_bytes, size_cache


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, optional=True)


def run(args: argparse.Namespace) -> int:
    settings = flags.given(args, flags.MODEL_FLAGS)
    config = EngineConfig.of(**{k: v for k, v in settings.items() if hasattr(EngineConfig, k)})
    target = Platform.of(config)
    memory = target.available_memory(config.gpu_memory_utilization)
    cached = [file.size for file in cached_files()]
    lines: dict[str, object] = {
        "forerun": __version__,
        "instruction set": f"{native.isa_name()} (of {', '.join(native.core().supported_isas())})",
        "threads": config.num_threads or machine.usable_cores(),
        "backend": target.label,
        "available memory": format_bytes(memory),
        "weight cache": f"{machine.cache_folder()} ({format_bytes(sum(cached))})",
    }
    if args.model is not None:
        access = HubAccess.of(config)
        model = Model.load(
            args.model,
            args.revision,
            config.dtype,
            None,
            is_dummy=True,
            access=access,
            runner=config.runner,
            overrides=config.hf_overrides,
        ).with_cache_dtype(config.kv_cache_dtype)
        refuse_unknown_quantization(model.checkpoint.config)
        target = target.for_graph(model.graph, config)
        memory = target.available_memory(config.gpu_memory_utilization)
        lines |= {"backend": target.label, "available memory": format_bytes(memory)}
        lines |= {"model": args.model} | _needs(model, config, memory, target.backend == "cpu")
    for name, value in lines.items():
        print_out(f"{name:<18}{value}")
    return 0


def _needs(model: Model, config: EngineConfig, memory: int, can_page: bool) -> dict[str, object]:
    graph = model.graph
    lossless = "stored" if model.is_quantized else model.format_name
    sizes = {lossless: model.layout.size}
    sizes |= {name: model.converted(config.dtype, name).layout.size for name in QUANTIZATIONS}
    chosen = config.quantization if config.quantization in QUANTIZATIONS else lossless
    groups, per_token = graph.cache_groups, sum(cache.position_bytes for cache in graph.caches)
    length = config.max_model_len or model.context_length
    state = 4 * graph.state_floats
    own = model.converted(config.dtype, config.quantization)
    paged = experts_on_disk(own.layout.size, own.expert_bytes, memory) if can_page else 0
    reservable = machine.reservable_memory(own.layout.size) if can_page else sys.maxsize
    try:
        cache = size_cache(
            config, model.context_length, groups, sizes[chosen] - paged, memory, state, reservable
        )
        tokens = max(cache.num_pages[0] * config.block_size, cache.max_model_len)
        verdict = f"yes, with a cache of up to {tokens} tokens"
    except ValueError as error:
        verdict = f"no: {error}"
    layers = model.config.size("num_hidden_layers")
    parameters = sum(weight.num_values for weight in graph.weights)
    return {
        "can": model.task.value[0],
        "parameters": f"{parameters / 1e6:,.0f} million, in {layers} layers",
        "weights": ", ".join(f"{format_bytes(size)} as {name}" for name, size in sizes.items()),
        **(_experts(own, paged) if own.expert_bytes else {}),
        "KV cache": f"{format_bytes(per_token)} a token; "
        f"{format_bytes(sequence_bytes(groups, length, config))} for a context of {length}",
        **({"recurrent state": f"{format_bytes(state)} a sequence or snapshot"} if state else {}),
        f"fits as {chosen}": verdict,
    }


def _experts(model: Model, paged: int) -> dict[str, str]:
    route = next(op for op in model.graph.ops if isinstance(op, Route))
    return {
        "experts": f"{route.choices} of {route.scores.width} for each token, which reads "
        f"{format_bytes(model.bytes_read(1))}",
        "resident": f"{format_bytes(model.layout.size - paged)}, with "
        f"{format_bytes(model.expert_bytes - paged)} of the experts",
        "paged from disk": f"{format_bytes(paged)} of the experts" if paged else "nothing",
    }
