"""Describes all that an engine will hold, from small files alone: no weight is read.

So a fault in any file shows before the weights are packed.
"""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from forerun import machine
from forerun.backends.choice import able_platform, chosen_platform, planned_platform
from forerun.backends.platform import Platform
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.locate import locate
from forerun.config.arguments import EngineArgs, checked
from forerun.config.checks import FIT
from forerun.config.speculative import SpeculativeConfig
from forerun.engine.adapters import Adapters, model_and_adapter
from forerun.engine.images import find_vision
from forerun.engine.inputs import generation_of
from forerun.errors import logger
from forerun.parallel.launcher import launched
from forerun.parallel.team import Team
from forerun.runner.model import Model
from forerun.runner.vision import VisionModel
from forerun.speculation.methods import ProposerFactory, Target, method_of
from forerun.text.loading import byte_tokenizer, has_tokenizer, load_tokenizer
from forerun.text.modelfile import take_template
from forerun.text.tokenizer import Tokenizer

ENCODER_ROWS = 512  # Whole texts fill a step of this size well.
OVERFULL = 1.2  # times the room for weights, which is nearly all memory


@dataclass(frozen=True)
class Deployment:
    """A Deployment is a model with all that goes with it, and every setting resolved."""

    config: EngineArgs
    team: Team
    platform: Platform
    model: Model
    adapters: Adapters
    vision: VisionModel | str  # or else why it reads no images
    # Only the first rank has these.
    tokenizer: Tokenizer | None
    proposers: ProposerFactory | None
    has_fixed_rows: bool = True  # If not, placing may change the size of a step.
    most_ram: int = sys.maxsize  # Other models' mapped weights and empty caches look like free RAM.

    def free_ram(self) -> int:
        return min(machine.available_memory(), self.most_ram)

    def free_memory(self) -> int:
        """Returns what each of its ranks may take now, on its platform's device."""
        free = self.team.memory(self.platform)
        share = self.most_ram // self.config.tensor_parallel_size
        return min(free, share) if self.platform.is_on_host else free


def hosts_all(platform: Platform, config: EngineArgs) -> bool:
    """Says whether drafters and image encoders can run where the model does."""
    return platform.is_native and (platform.is_on_host or config.tensor_parallel_size == 1)


def may_split(platform: Platform, config: EngineArgs) -> bool:
    return platform.splits and config.tensor_parallel_size == 1


def describe(args: EngineArgs, may_join: bool = True) -> Deployment:
    """Finds or downloads the files, and checks them. Under a launcher, every rank calls this,
    unless the deployment is only to be looked at.
    """
    config = checked(args)
    team = Team(config)
    if config.tensor_parallel_size > 1:  # These modules are slow to import.
        from forerun.parallel.ranks import LaunchedTeam
        from forerun.parallel.spawned import SpawnedTeam

        team = (LaunchedTeam if may_join and launched()[0] > 1 else SpawnedTeam)(config)
    return team.together(lambda: _describe(team, not may_join))


def _describe(team: Team, only_plans: bool) -> Deployment:
    config = team.config
    chosen = (only_plans and planned_platform(config)) or chosen_platform(config, team.local_rank)
    speculative = None if team.rank else SpeculativeConfig.of(config.speculative_config)
    method = speculative and method_of(speculative, HubAccess.of(config))
    must_fit = config.quantization == FIT
    config = replace(config, quantization=None) if must_fit else config
    model, adapter = model_and_adapter(config)
    if must_fit and (quantization := _fitting_quantization(model, config, chosen)):
        model = model.converted(config.dtype, quantization)
        config = replace(config, quantization=quantization)
    generation_of(model, config)  # It raises if the model asks for what is not supported.
    config = replace(config, enable_lora=bool(config.enable_lora or adapter))
    config = _fitted_to_pooling(config, model) if model.pooling else config
    laid_out = model.laid_out_for(chosen, config.tensor_parallel_size)
    platform = able_platform(chosen, laid_out.graph, laid_out.layout, config)
    model = (
        laid_out
        if platform is chosen
        else model.laid_out_for(platform, config.tensor_parallel_size)
    )
    flags = config.cpu_offload_gb, config.cpu_moe, config.n_cpu_moe, config.n_gpu_layers is not None
    if any(flags) and not (platform.is_on_host or may_split(platform, config)):
        logger.warning("only the cuda backend on one rank can keep weights off its GPU")
    tokenizer = proposers = None
    if not team.rank:
        beside = adapter if adapter and has_tokenizer(adapter) else None  # with a new template
        tokenizer = tokenizer_of(model, config.tokenizer or beside, config.chat_template)
        if speculative and method and not model.pooling:
            proposers = method.prepare(
                speculative, Target(model, tokenizer, hosts_all(platform, config))
            )
    vision = find_vision(model, config, platform, tokenizer)
    rows = config.max_num_batched_tokens
    is_fixed = rows is not None
    rows = rows or (config.step_tokens if team.local_rank is not None else platform.step_tokens())
    if not isinstance(vision, str) and vision.vision.rules.is_bidirectional:
        # A step must hold a whole image, beside a row for each sequence that decodes.
        rows = max(rows, vision.vision.most_patches // vision.vision.merge**2 + config.max_num_seqs)
        is_fixed = True
    page_size = platform.page_size(config.block_size)
    config = replace(config, max_num_batched_tokens=rows, block_size=page_size)
    adapters = Adapters(model, config, adapter)
    return Deployment(
        config, team, platform, model, adapters, vision, tokenizer, proposers, is_fixed
    )


def _fitting_quantization(model: Model, config: EngineArgs, platform: Platform) -> str | None:
    """Returns the best quantization that suits the machine, for plain weights that overfill it."""
    room = machine.room_for_weights()
    room += 0 if platform.is_on_host else platform.available_memory(1)
    if (
        model.is_quantized
        or config.tensor_parallel_size > 1
        or model.layout.size <= OVERFULL * room
    ):
        return None
    chosen = "q8_0" if model.converted(config.dtype, "q8_0").layout.size <= room else "q4_0"
    size = machine.format_bytes(model.layout.size)
    logger.warning(
        "%s takes %s, which is too much here, so it runs as %s", model.name, size, chosen
    )
    return chosen


def _fitted_to_pooling(config: EngineArgs, model: Model) -> EngineArgs:
    if config.tensor_parallel_size > 1:
        raise ValueError("a model that pools needs a tensor_parallel_size of 1")
    length = model.context_length
    if (meant := model.pooling and model.pooling.max_length) and meant < length:
        config = replace(config, max_model_len=config.max_model_len or meant)
    if not model.graph.is_encoder:
        return config
    # A text runs whole, and no other can reuse its keys.
    rows = max(config.step_tokens, config.max_model_len or length, ENCODER_ROWS)
    config = replace(config, enable_prefix_caching=False, prefix_cache_dir=None)
    return replace(config, max_num_batched_tokens=rows)


def tokenizer_of(
    model: Model, name: str | Path | None, chat_template: str | Path | None
) -> Tokenizer:
    """Returns the tokenizer that `name` has, or else the model's own."""
    if name is not None and os.fspath(name) != model.name:
        path = locate(os.fspath(name), None, weights=False, access=model.access)
        return load_tokenizer(path, chat_template)
    if model.is_dummy and not has_tokenizer(model.checkpoint.path):
        return byte_tokenizer(model.vocabulary, chat_template)
    metadata = model.checkpoint.metadata if isinstance(model.checkpoint, GgufCheckpoint) else None
    tokenizer = load_tokenizer(model.checkpoint.path, chat_template, metadata)
    if model.modelfile and chat_template is None:
        take_template(tokenizer, model.modelfile)
    return tokenizer
