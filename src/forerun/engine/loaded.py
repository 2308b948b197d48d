"""Puts an engine together."""

import os
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.locate import locate
from forerun.config.engine import EngineConfig
from forerun.config.speculative import SpeculativeConfig
from forerun.engine.engine import Engine
from forerun.engine.intake import Intake
from forerun.engine.speculating import Speculation
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.speculation.draft_model import require_same_tokenizer
from forerun.speculation.drafter import Drafter
from forerun.speculation.methods import method_of
from forerun.text.tokenizer import Tokenizer, load_tokenizer


class Loaded(NamedTuple):
    engine: Engine
    intake: Intake
    tokenizer: Tokenizer


def load(
    name: str | Path,
    tokenizer_name: str | Path | None,
    revision: str | None,
    chat_template: str | Path | None,
    config: EngineConfig,
    speculative: SpeculativeConfig | None,
) -> Loaded:
    """Reads the small files first, so that a fault in one shows before the weights are packed."""
    method = speculative and method_of(speculative)
    model = Model.load(os.fspath(name), revision, config.dtype, config.quantization)
    folder = model.folder
    if tokenizer_name is not None and tokenizer_name != name:
        folder = locate(os.fspath(tokenizer_name), None, weights=False)
    tokenizer = load_tokenizer(folder, chat_template)
    draft = _draft_model(speculative, tokenizer) if speculative else None

    runner = Runner(model, config, draft.layout.size if draft else 0)
    engine = Engine(runner, tokenizer, config)
    if speculative and method:
        drafter = Drafter(
            method.build(speculative, runner.companion(draft) if draft else None),
            speculative.num_speculative_tokens or method.longest_draft,
            speculative.adaptive,
            model.vocabulary,
            runner.max_rows,
        )
        engine.speculation = Speculation(drafter, model.vocabulary)
    return Loaded(engine, Intake(model, tokenizer, runner.max_model_len, config), tokenizer)


def _draft_model(config: SpeculativeConfig, tokenizer: Tokenizer) -> Model | None:
    if config.model is None:
        return None
    folder = locate(config.model, config.revision, weights=False)
    if (folder / "tokenizer.json").is_file():  # A model made for drafting may come without one.
        require_same_tokenizer(tokenizer, load_tokenizer(folder), config.model)
    return Model.load(config.model, config.revision, "auto", config.quantization)
