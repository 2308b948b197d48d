"""Puts an engine together."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun.backends.platform import Platform
from forerun.backends.step import Lookup
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.locate import locate
from forerun.config.arguments import EngineArgs, engine_config
from forerun.config.engine import EngineConfig
from forerun.config.speculative import SpeculativeConfig
from forerun.engine.adapters import Adapters, model_and_adapter
from forerun.engine.engine import Engine
from forerun.engine.images import ImageInputs, find_vision
from forerun.engine.inputs import generation_of
from forerun.engine.speculating import Speculation
from forerun.parallel.launcher import launched
from forerun.runner.loading import start
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.runner.self_test import tested_platform
from forerun.speculation.drafter import Drafter
from forerun.speculation.methods import (
    ProposerFactory,
    Proposers,
    build_proposers,
    lookup_range,
    method_of,
)
from forerun.speculation.reading_budget import ReadingBudget
from forerun.speculation.source import GuardedReader
from forerun.text.loading import byte_tokenizer, has_tokenizer, load_tokenizer
from forerun.text.tokenizer import Tokenizer

ENCODER_ROWS = 512  # Whole texts fill a step of so many well.
GPU_ROWS, LARGE_GPU = 1024, 16 << 30  # With fewer rows, a prompt leaves much of such a GPU idle.


def load_engine(args: EngineArgs) -> Engine:
    """Loads the model and the tokenizer, and returns an engine for them.

    The small files are read first, so that a fault in one shows before the weights are packed.
    """
    config, speculative = engine_config(args), SpeculativeConfig.of(args.speculative_config)
    access = HubAccess.of(config)
    leader_files: list[Any] = []
    adapts = args.enable_lora is not False  # whether an adapter in the model's folder is applied

    def read_model(name: str, revision: str | None) -> Model:
        storage = config.dtype, config.quantization
        return Model.load(
            name,
            revision,
            *storage,
            is_dummy=config.is_dummy,
            access=access,
            applies_adapter=adapts,
            runner=config.runner,
            overrides=config.hf_overrides,
        ).with_cache_dtype(config.kv_cache_dtype)

    def read_files(is_leading: bool) -> tuple[Model, int]:
        method = is_leading and speculative and method_of(speculative, access)
        model, adapter = model_and_adapter(read_model, os.fspath(args.model), args.revision, adapts)
        generation_of(model, config)  # It raises if the model asks for what is not supported.
        config.enable_lora |= adapter is not None
        if model.pooling:
            _fit_to_pooling(config, model)
        elif model.config.get("use_bidirectional_attention"):
            _fit_to_blocks(config, model)
        if not is_leading:
            return model, 0
        beside = adapter if adapter and has_tokenizer(adapter) else None  # with a new template
        tokenizer = tokenizer_of(model, args.tokenizer or beside, args.chat_template)
        factory = None
        if speculative and method and not model.pooling:
            factory = method.prepare(speculative, model, tokenizer)
        model = replace(model, drafter_bytes=factory.position_bytes) if factory else model
        vision = find_vision(model, config, tokenizer)
        leader_files.extend([tokenizer, factory, Adapters(model, config, adapter), vision])
        return model, factory.weight_bytes if factory else 0

    runner = _start(args, config, read_files)
    if config.prefix_cache_dir:
        runner.keep_prefixes_in(config.prefix_cache_dir)
    tokenizer, factory, adapters, vision = leader_files
    images = ImageInputs(runner, tokenizer, vision)
    if not speculative or runner.model.pooling:
        return Engine(runner, tokenizer, adapters=adapters, images=images)
    proposers = build_proposers(speculative, factory, runner)
    speculation = _speculation(speculative, factory, proposers, runner)
    reader = proposers.state_reader
    guarded = GuardedReader(reader, speculation.drafter.sources[-1]) if reader else None
    return Engine(runner, tokenizer, speculation, adapters, guarded, images)


def _fit_to_pooling(config: EngineConfig, model: Model) -> None:
    """Settles what a model that pools needs of the settings."""
    if config.tensor_parallel_size > 1:
        raise ValueError("a model that pools needs a tensor_parallel_size of 1")
    length = model.context_length
    if (meant := model.pooling and model.pooling.max_length) and meant < length:
        config.max_model_len = config.max_model_len or meant
    if model.graph.is_encoder:  # A text runs whole, and no other can reuse its keys.
        length = config.max_model_len or length
        config.max_num_batched_tokens = max(config.max_num_batched_tokens, length, ENCODER_ROWS)
        config.enable_prefix_caching, config.prefix_cache_dir = False, None


def _fit_to_blocks(config: EngineConfig, model: Model) -> None:
    """Lets a step hold a whole image, beside a row for each sequence that decodes."""
    if not isinstance(found := find_vision(model, config, None), str):
        rows = found.vision.most_patches // found.vision.merge**2 + config.max_num_seqs
        config.max_num_batched_tokens = max(config.max_num_batched_tokens, rows)


def _start(
    args: EngineArgs, config: EngineConfig, read_files: Callable[[bool], tuple[Model, int]]
) -> Runner:
    """Starts the runner, on one rank or several.

    `read_files` gives the model, and the bytes of any that drafts for it.
    """
    if config.tensor_parallel_size > 1 and launched()[0] > 1:
        from forerun.parallel.ranks import Member

        member = Member(config)
        return member.start(lambda: read_files(not member.world.rank))
    platform = Platform.of(config)
    model, other_bytes = read_files(True)
    platform = tested_platform(platform, model, config)
    is_on_gpu = platform.backend == "triton" and not platform.is_on_host
    if is_on_gpu and not args.max_num_batched_tokens and platform.available_memory() > LARGE_GPU:
        config.max_num_batched_tokens = max(config.max_num_batched_tokens, GPU_ROWS)
    if config.prefix_cache_dir and (platform.backend != "cpu" or platform.is_op_by_op):
        raise ValueError(
            f"prefix_cache_dir needs the cpu backend's persistent kernel, and not: {platform.label}"
        )
    if config.tensor_parallel_size > 1:
        from forerun.parallel.spawned import spawn

        return spawn(model, config, platform, other_bytes)
    return start(model, config, platform, other_bytes)


def _speculation(
    config: SpeculativeConfig, factory: ProposerFactory, made: Proposers, runner: Runner
) -> Speculation:
    proposers = [*made.model_free, *filter(None, [made.of_model])]
    longest, vocabulary = (
        config.num_speculative_tokens or factory.longest_draft,
        runner.model.vocabulary,
    )
    drafter = Drafter(
        proposers, longest, config.adaptive, vocabulary, runner.max_rows, runner.model.bytes_read
    )
    drafter.sources[-1].is_a_model = made.of_model is not None
    if made.prompt_reader and config.adaptive:
        drafter.sources[-1].reading = ReadingBudget(made.prompt_reader, drafter.clock)
    lookup = None
    if config.method == "ngram":
        lookup = Lookup(*lookup_range(config), longest, takes_only_free_rows=config.adaptive)
    return Speculation(drafter, vocabulary, factory.needs_hidden_states, lookup, made.backends)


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
    return load_tokenizer(model.checkpoint.path, chat_template, metadata)
