"""Puts an engine together."""

import os
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.locate import locate
from forerun.config.engine import EngineConfig
from forerun.engine.engine import Engine
from forerun.engine.intake import Intake
from forerun.runner.model import Model
from forerun.runner.runner import Runner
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
) -> Loaded:
    """Reads the small files first, so that a fault in one shows before the weights are packed."""
    model = Model.load(os.fspath(name), revision, config.dtype, config.quantization)
    folder = model.folder
    if tokenizer_name is not None and tokenizer_name != name:
        folder = locate(os.fspath(tokenizer_name), None, weights=False)
    tokenizer = load_tokenizer(folder, chat_template)
    runner = Runner(model, config)
    intake = Intake(model, tokenizer, runner.max_model_len, config.seed)
    return Loaded(Engine(runner, tokenizer, config), intake, tokenizer)
