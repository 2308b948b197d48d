"""Loads an engine in a straight line: describe it, place it in memory, and load it there."""

from dataclasses import replace

from forerun.config.arguments import EngineArgs
from forerun.engine.deployment import Deployment, describe
from forerun.engine.engine import Engine
from forerun.engine.images import ImageInputs
from forerun.engine.speculating import Speculation
from forerun.runner.placement import Placement, place_draft, place_model


def load_engine(args: EngineArgs) -> Engine:
    deployment = describe(args)
    placement = deployment.team.together(lambda: place(deployment, deployment.free_memory()))
    return load(deployment, placement)


def place(deployment: Deployment, memory: int) -> Placement:
    """Places a deployment whose ranks each have `memory` bytes, and raises if it does not fit."""
    platform, proposers, vision = deployment.platform, deployment.proposers, deployment.vision
    others, drafter_bytes = proposers.weight_bytes if proposers else 0, 0
    if platform.is_on_host:
        others += deployment.cpu_bytes
        drafter_bytes = proposers.position_bytes if proposers else 0
    elif proposers and (draft_model := proposers.draft):  # Both caches take their memory at once.
        rows = deployment.config.step_tokens
        others += platform.working_bytes(draft_model.graph, draft_model.layout, rows)
        drafter_bytes = sum(cache.position_bytes for cache in draft_model.graph.caches)
    model, config = deployment.model, deployment.config
    placement = place_model(model, config, platform, memory - others, drafter_bytes)
    draft = proposers and proposers.draft and place_draft(placement, proposers.draft, memory)
    rules = None if isinstance(vision, str) else vision.vision.rules
    return replace(placement, image_rules=rules, draft=draft or None)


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
