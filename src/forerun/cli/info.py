"""Show the instruction set, threads and weight cache, and where a model would go."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from forerun import __version__, machine, native
from forerun.backends.choice import chosen_platform
from forerun.cache.sizing import sequence_bytes
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.locate import has_weights, locate
from forerun.checkpoints.quantization_config import refuse_unknown_quantization
from forerun.checkpoints.weight_cache import cached_files
from forerun.cli import flags
from forerun.cli.terminal import print_err, print_out
from forerun.config.arguments import EngineArgs, checked
from forerun.engine import Deployment, describe, footprint_of, place
from forerun.errors import ModelError
from forerun.evaluation.expected import tokens_per_second
from forerun.graph.ops.experts import Route
from forerun.machine import format_bytes
from forerun.quantization.formats import QUANTIZATIONS
from forerun.runner.placement import Placement

USUAL_CARD_BANDWIDTH = 330e9  # of an RTX 3060, which stands for a card that is not there


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, optional=True)
    parser.add_argument("--json", action="store_true", help="print the model's placement as JSON")
    flags.add_group(parser, "speculation", flags.SPECULATION_FLAGS)


def run(args: argparse.Namespace) -> int:
    with TemporaryDirectory() as previews:
        return _show(args, Path(previews))


def _show(args: argparse.Namespace, previews: Path) -> int:
    if args.json and args.model is None:
        raise ValueError("--json needs a model")
    arguments: dict[str, Any] = flags.model_arguments(args) | {"model": args.model or ""}
    speculation = flags.speculative_config(args, "auto")
    config = checked(EngineArgs(**arguments, speculative_config=speculation))
    deployment = None if args.model is None else _described(config, args.json, previews)
    platform = deployment.platform if deployment else chosen_platform(config)
    if args.json and deployment:
        print(json.dumps(_summary(deployment, place(deployment, deployment.free_memory()))))
        return 0
    cached = sum(file.size for file in cached_files())
    lines: dict[str, object] = {
        "forerun": __version__,
        "instruction set": f"{native.isa_name()} (of {', '.join(native.core().supported_isas())})",
        "threads": config.num_threads or machine.usable_cores(),
        "backend": platform.label,
        "available memory": format_bytes(platform.available_memory(config.gpu_memory_utilization)),
        "weight cache": f"{machine.cache_folder()} ({format_bytes(cached)})",
    }
    for name, value in (
        lines | ({"model": config.model} | _needs(deployment) if deployment else {})
    ).items():
        print_out(f"{name:<18}{value}")
    return 0


def _described(config: EngineArgs, is_strict: bool, previews: Path) -> Deployment:
    """Describes a model. If its weights are not here, its config says what they would take."""
    access = replace(HubAccess.of(config), preview_dir=previews)
    path = locate(str(config.model), config.revision, weights=False, access=access)
    config = replace(config, model=path) if path.is_relative_to(previews) else config
    if config.is_dummy or has_weights(path):
        try:
            return describe(config, may_join=False)
        except ModelError as error:
            if is_strict or path.is_file():
                raise
            print_err(f"forerun: it will not load: {error}")
    deployment = describe(replace(config, load_format="dummy"), may_join=False)
    refuse_unknown_quantization(deployment.model.checkpoint.config)
    return replace(deployment, model=replace(deployment.model, is_dummy=False))


def _summary(deployment: Deployment, placement: Placement) -> dict[str, Any]:
    return {
        "backend": placement.platform.label,
        "quantization": placement.model.format_name,
        "max_model_len": placement.size.max_model_len,
        **footprint_of(deployment, placement)._asdict(),
    }


def _needs(deployment: Deployment) -> dict[str, object]:
    model, config, graph = deployment.model, deployment.config, deployment.model.graph
    stored, paged = model.converted(config.dtype, None), 0
    lossless = "stored" if stored.is_quantized else stored.format_name
    sizes = {lossless: stored.layout.size}
    sizes |= {name: model.converted(config.dtype, name).layout.size for name in QUANTIZATIONS}
    placed = dict[str, object]()
    try:
        placement = place(deployment, deployment.free_memory())
        paged = placement.disk_bytes * config.tensor_parallel_size
        placed, verdict = _whereabouts(deployment, placement), _verdict(placement)
    except ValueError as error:
        verdict = f"no: {error}"
    length = config.max_model_len or model.context_length
    layers = model.config.size("num_hidden_layers")
    parameters = sum(weight.num_values for weight in graph.weights)
    lines: dict[str, object] = {
        "can": model.capability.value[0],
        "parameters": f"{parameters / 1e6:,.0f} million, in {layers} layers",
        "weights": ", ".join(f"{format_bytes(size)} as {name}" for name, size in sizes.items()),
    }
    if route := next((op for op in graph.ops if isinstance(op, Route)), None):
        lines |= {
            "experts": f"{route.choices} of {route.scores.width} for each token, which reads "
            f"{format_bytes(model.bytes_read(1))}",
            "resident": f"{format_bytes(model.layout.size - paged)}, with "
            f"{format_bytes(model.expert_bytes - paged)} of the experts",
            "paged from disk": f"{format_bytes(paged)} of the experts" if paged else "nothing",
        }
    if model.tables:
        rows = sum(len(table.sizes) for table in model.tables)
        lines["n-gram table"] = f"stays in the model's files; each token reads {rows} rows of it"
    per_token = format_bytes(sum(cache.position_bytes for cache in graph.caches))
    whole = format_bytes(sequence_bytes(graph.cache_groups, length, config))
    lines["KV cache"] = f"{per_token} a token; {whole} for a context of {length}"
    if graph.state_floats:
        lines["recurrent state"] = f"{format_bytes(4 * graph.state_floats)} a sequence or snapshot"
    chosen = config.quantization if config.quantization in QUANTIZATIONS else lossless
    return lines | {f"fits as {chosen}": verdict} | placed


def _verdict(placement: Placement) -> str:
    size = placement.size
    tokens = max(size.num_pages[0] * placement.config.block_size, size.max_model_len)
    if placement.disk_bytes:
        return f"no, but it runs with experts on disk, and a cache of up to {tokens} tokens"
    where = ", on the GPU and the CPU together" if placement.split.on_cpu else ""
    return f"yes{where}, with a cache of up to {tokens} tokens"


def _whereabouts(deployment: Deployment, placement: Placement) -> dict[str, object]:
    """Says what lies where, and what speed to expect of that."""
    summary, split, platform = _summary(deployment, placement), placement.split, placement.platform
    places = {"on the GPU": "gpu_bytes", "in RAM": "cpu_bytes", "on disk": "disk_bytes"}
    lines: dict[str, object] = {
        n: format_bytes(summary[k]) for n, k in places.items() if summary[k]
    }
    if split.slots:
        lines["cached experts"] = f"{split.slots} of each layer's {min(split.cached).experts}"
    lines["context"] = f"{placement.size.max_model_len} tokens"
    if (
        placement.model.pooling
        or not platform.is_native
        or placement.config.tensor_parallel_size > 1
    ):
        return lines
    known = platform.bandwidth()
    rate = f"{tokens_per_second(placement, known or USUAL_CARD_BANDWIDTH):.0f} tokens a second"
    rate = f"below {rate}, as the disk allows" if placement.disk_bytes else f"about {rate}"
    card = "" if known or platform.is_on_host else ", if the card is an RTX 3060"
    return lines | {"expected speed": f"{rate}, without drafts{card}"}
