"""Loads an engine in a straight line: describe it, place it in memory, and load it there."""

import gc
from dataclasses import replace

from forerun.backends.cpu import ON_CPU
from forerun.backends.cuda.device import DeviceFullError
from forerun.config.arguments import EngineArgs
from forerun.engine.deployment import Deployment, describe, hosts_all, may_split
from forerun.engine.engine import Engine
from forerun.engine.images import ImageInputs
from forerun.engine.speculating import Speculation
from forerun.errors import ModelError, logger
from forerun.runner.placement import Placement, place_draft, place_model, place_on_gpu
from forerun.runner.split import adapter_bytes, context_bytes, fitted_steps

PLACINGS = 3
DRAFTER_SHARE = 1 / 5  # of a card that its model does not fit anyway. Drafts then gain most.


def load_engine(args: EngineArgs) -> Engine:
    return place_and_load(describe(args))


def place_and_load(deployment: Deployment) -> Engine:
    """Places the model again if another program has taken the GPU's memory meanwhile."""
    tries = PLACINGS if may_split(deployment.platform, deployment.config) else 1
    while True:
        placement = deployment.team.together(lambda: place(deployment, deployment.free_memory()))
        try:
            return load(deployment, placement)
        except DeviceFullError as error:
            if not (tries := tries - 1):
                remedy = "Close other programs, or set gpu_memory_bytes."
                raise ModelError(f"{error}. {remedy}") from None
            logger.info("%s, so the model is placed again", error)
        gc.collect()  # What was half loaded is then free again.


def _drafting_bytes(deployment: Deployment, rows: int) -> tuple[int, int]:
    """Returns what a draft model or a speculator takes: at once, and for each position."""
    platform, proposers = deployment.platform, deployment.proposers
    if not proposers or platform.is_on_host:
        return proposers.weight_bytes if proposers else 0, 0
    size, position_bytes = proposers.weight_bytes, 0
    if draft := proposers.draft:  # A device's caches take their memory from the start.
        size += platform.working_bytes(draft.graph, draft.layout.formats, rows)
        position_bytes = sum(cache.position_bytes for cache in draft.graph.caches)
    if speculator := proposers.speculator:
        formats, most = speculator.layout.formats, min(rows, deployment.config.max_num_seqs)
        size += sum(platform.working_bytes(each, formats, most) for each in {*speculator.graphs})
    return size, position_bytes


def place(deployment: Deployment, memory: int) -> Placement:
    """Places a deployment whose ranks each have `memory` bytes, and raises if it does not fit."""
    platform, proposers, config = deployment.platform, deployment.proposers, deployment.config
    model, splits = deployment.model, may_split(platform, config)
    if splits and not deployment.has_fixed_rows:
        config = fitted_steps(model, config, platform, memory)
    vision = None if isinstance(deployment.vision, str) else deployment.vision
    rows = config.step_tokens
    others, position_bytes = _drafting_bytes(deployment, rows)
    others += adapter_bytes(model, config, memory) if platform.splits else 0
    others += vision.input_bytes(platform, model, rows) if vision else 0

    def has_room(size: int, more: int = 0) -> bool:
        """Says whether the model fits whole beside so many bytes, and `more` for each position."""
        if platform.is_on_host:
            return True
        own = model.layout.size + platform.working_bytes(model.graph, model.layout.formats, rows)
        context = context_bytes(model, config, memory, position_bytes + more)
        return own + context + others + size <= memory

    drafter_platform = encoder_platform = ON_CPU
    own = platform if hosts_all(platform, config) else ON_CPU
    is_shared, has_drafter = platform.is_on_host or own is platform, True
    if is_shared and proposers and (drafter := proposers.drafter):
        size = drafter.bytes_on(own, model, rows)
        is_small = size <= DRAFTER_SHARE * memory and not has_room(0)
        is_worth_it = is_small or has_room(size, drafter.position_bytes)
        if has_drafter := is_worth_it or not proposers.may_go_without:
            others, position_bytes, drafter_platform = others + size, drafter.position_bytes, own
    if is_shared and vision and has_room(size := vision.bytes_on(own)):
        others, encoder_platform = others + size, own

    sizes = model, config, platform, memory - others, position_bytes
    on_cpu = vision.layout.size if vision and encoder_platform.is_on_host else 0
    if splits:
        placement = place_on_gpu(*sizes, deployment.free_ram() - on_cpu)
    else:
        placement = place_model(*sizes)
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
