"""Loads an engine in a straight line: describe it, place it in memory, and load it there."""

from dataclasses import replace

from forerun.backends.cpu import ON_CPU
from forerun.config.arguments import EngineArgs
from forerun.engine.deployment import Deployment, describe, hosts_all
from forerun.engine.engine import Engine
from forerun.engine.images import ImageInputs
from forerun.engine.speculating import Speculation
from forerun.runner.placement import (
    Placement,
    place_draft,
    place_model,
    spare_bytes,
    useful_context,
)


def load_engine(args: EngineArgs) -> Engine:
    deployment = describe(args)
    placement = deployment.team.together(lambda: place(deployment, deployment.free_memory()))
    return load(deployment, placement)


def place(deployment: Deployment, memory: int) -> Placement:
    """Places a deployment whose ranks each have `memory` bytes, and raises if it does not fit."""
    platform, proposers, config = deployment.platform, deployment.proposers, deployment.config
    model, rows = deployment.model, config.step_tokens
    vision = None if isinstance(deployment.vision, str) else deployment.vision
    others, position_bytes = proposers.weight_bytes if proposers else 0, 0
    if proposers and (draft_model := proposers.draft) and not platform.is_on_host:
        # Both caches take their memory at once.
        others += platform.working_bytes(draft_model.graph, draft_model.layout.formats, rows)
        position_bytes = sum(cache.position_bytes for cache in draft_model.graph.caches)

    def has_room(size: int) -> bool:
        taken = others + size + position_bytes * useful_context(model, config)
        return platform.is_on_host or taken <= spare_bytes(model, config, platform, memory)

    drafter_platform = encoder_platform = ON_CPU
    own = platform if hosts_all(platform, config) else ON_CPU
    is_shared, has_drafter = platform.is_on_host or own is platform, True
    if is_shared and proposers and (drafter := proposers.drafter):
        size = drafter.bytes_on(own, model, rows)
        needed = size + drafter.position_bytes * useful_context(model, config)
        if has_drafter := not proposers.may_go_without or has_room(needed):
            others, position_bytes, drafter_platform = others + size, drafter.position_bytes, own
    if is_shared and vision and has_room(size := vision.bytes_on(own)):
        others, encoder_platform = others + size, own

    placement = place_model(model, config, platform, memory - others, position_bytes)
    draft = proposers and proposers.draft and place_draft(placement, proposers.draft, memory)
    return replace(
        placement,
        image_rules=vision.vision.rules if vision else None,
        draft=draft or None,
        drafter_platform=drafter_platform,
        encoder_platform=encoder_platform,
        has_drafter=has_drafter,
    )


def load(deployment: Deployment, placement: Placement) -> Engine:
    """Maps the weights, and returns the engine. Under a launcher, only the first rank returns."""
    runner, tokenizer = deployment.team.start(placement), deployment.tokenizer
    assert tokenizer
    try:
        speculation = deployment.proposers and Speculation(deployment.proposers, runner)
        images = ImageInputs(runner, tokenizer, deployment.vision)
        return Engine(runner, tokenizer, deployment.adapters, images, speculation or None)
    except BaseException:
        runner.close()
        raise
