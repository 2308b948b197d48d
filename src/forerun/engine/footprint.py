"""Adds up the memory that a placed deployment takes, on the GPU and off it."""

from typing import NamedTuple

from forerun.backends.cpu import ON_CPU
from forerun.engine.deployment import Deployment
from forerun.runner.placement import Placement


class Footprint(NamedTuple):
    """Holds the most that a model takes, with full caches and with all that runs beside it."""

    gpu_bytes: int
    cpu_bytes: int
    disk_bytes: int  # of weights that are paged
    cache_bytes: int  # which the first two include


def footprint_of(deployment: Deployment, placement: Placement) -> Footprint:
    config, proposers, draft = placement.config, deployment.proposers, placement.draft
    model, platform, ranks = placement.model, placement.platform, config.tensor_parallel_size
    caches, rows = placement.cache_bytes + (draft.cache_bytes if draft else 0), config.step_tokens
    working = platform.working_bytes(model.graph, model.layout.formats, rows, placement.split)
    own = ranks * (placement.weight_bytes + working) + caches
    parts = [(platform, own + (proposers.weight_bytes if proposers else 0))]
    parts.append((ON_CPU, placement.cpu_weight_bytes - ranks * placement.disk_bytes))
    if proposers and (drafter := proposers.drafter) and placement.has_drafter:
        cache = drafter.position_bytes * placement.size.num_pages[0] * config.block_size
        where = placement.drafter_platform
        parts.append((where, drafter.bytes_on(where, model, rows) + cache))
    if not isinstance(deployment.vision, str):
        where = placement.encoder_platform
        parts.append((where, deployment.vision.bytes_on(where)))
        parts.append((platform, ranks * deployment.vision.input_bytes(platform, model, rows)))
    on_gpu = sum(size for platform, size in parts if not platform.is_on_host)
    on_cpu = sum(size for platform, size in parts if platform.is_on_host)
    return Footprint(on_gpu, on_cpu, ranks * placement.disk_bytes, caches)
