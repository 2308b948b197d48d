"""Puts an engine together."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from forerun.backends.step import Lookup
from forerun.backends.target import Target
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.locate import locate
from forerun.config.engine import EngineConfig
from forerun.config.speculative import SpeculativeConfig
from forerun.engine.engine import Engine
from forerun.engine.intake import Intake
from forerun.engine.speculating import Speculation
from forerun.parallel.launcher import launched
from forerun.runner.loading import Started, start
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.speculation.drafter import Drafter
from forerun.speculation.methods import lookup_range, method_of
from forerun.text.loading import byte_tokenizer, has_tokenizer, load_tokenizer
from forerun.text.tokenizer import Tokenizer


class Loaded(NamedTuple):
    engine: Engine
    intake: Intake
    tokenizer: Tokenizer


def _start(config: EngineConfig, read_files: Callable[[bool], tuple[Model, int]]) -> Started:
    """`read_files` gives the model, and the bytes of any that drafts for it."""
    if config.tensor_parallel_size > 1 and launched()[0] > 1:
        from forerun.parallel.ranks import Member

        member = Member(config)
        return member.start(lambda: read_files(not member.world.rank))
    target = Target.of(config)
    model, other_bytes = read_files(True)
    if config.tensor_parallel_size > 1:
        from forerun.parallel.spawned import spawn

        return spawn(model, config, target, other_bytes)
    return start(model, config, target, other_bytes)


def load(
    name: str | Path,
    tokenizer_name: str | Path | None,
    revision: str | None,
    chat_template: str | Path | None,
    config: EngineConfig,
    speculative: SpeculativeConfig | None,
) -> Loaded:
    """Reads the small files first, so that a fault in one shows before the weights are packed."""
    parts: list[Any] = []
    access = HubAccess.of(config)

    def read_files(is_leading: bool) -> tuple[Model, int]:
        method = is_leading and speculative and method_of(speculative, access)
        model = Model.load(
            os.fspath(name),
            revision,
            config.dtype,
            config.quantization,
            is_dummy=config.is_dummy,
            access=access,
        )
        if not is_leading:
            return model, 0
        tokenizer = tokenizer_of(model, tokenizer_name, chat_template)
        recipe = method.prepare(speculative, model, tokenizer) if speculative and method else None
        parts.extend([model, tokenizer, recipe])
        return model, recipe.weight_bytes if recipe else 0

    started = _start(config, read_files)
    model, tokenizer, recipe = parts
    runner = Runner(model, started)
    engine = Engine(runner, tokenizer, config)
    if speculative and recipe:
        drafter = Drafter(
            recipe.build(runner),
            speculative.num_speculative_tokens or recipe.longest_draft,
            speculative.adaptive,
            model.vocabulary,
            runner.max_rows,
        )
        engine.speculation = Speculation(drafter, model.vocabulary, recipe.needs_hidden_states)
        if speculative.method == "ngram":
            lengths = *lookup_range(speculative), drafter.longest
            engine.speculation.lookup = Lookup(*lengths, takes_only_free_rows=speculative.adaptive)
    return Loaded(engine, Intake(model, tokenizer, runner.max_model_len, config), tokenizer)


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
