"""Finds a PEFT adapter in a folder, and tells the commands that would not apply it."""

import logging
from pathlib import Path

from forerun.errors import ModelError
from forerun.files import read_json_object
from forerun.settings import ModelConfig

ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
HOW_TO_MERGE = (
    "Merge it with peft, by AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()"
    ".save_pretrained(FOLDER), copy the tokenizer's files there, and load that folder."
)


class LoneAdapterError(ModelError):
    """A folder holds an adapter, and no model."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, adapter_config(folder)
        base = self.config.get("base_model_name_or_path", "another model")
        super().__init__(
            f"{folder} holds only an adapter for {base!s:.200}, and a whole model is needed here. "
            + HOW_TO_MERGE
        )


def adapter_config(folder: Path) -> ModelConfig:
    return ModelConfig(read_json_object(folder / ADAPTER_FILE), str(folder / ADAPTER_FILE))


def adapter_weights(folder: Path) -> Path | None:
    """Returns the file that has the tensors of a folder's adapter, if it holds a whole one."""
    files = (folder / name for name in ADAPTER_WEIGHTS if (folder / ADAPTER_FILE).is_file())
    return next(filter(Path.is_file, files), None)


def warn_of_adapter(folder: Path, name: str) -> None:
    """Warns if an adapter lies beside a model's weights, since the answers will lack it."""
    if (folder / ADAPTER_FILE).is_file():
        logging.getLogger("forerun").warning(
            "%s has an adapter (%s), which is not applied: the base model is used. %s",
            *(name, ADAPTER_FILE, HOW_TO_MERGE),
        )


def refuse_lone_adapter(folder: Path) -> None:
    """Raises if a folder that lacks a model holds an adapter instead."""
    if (folder / ADAPTER_FILE).is_file():
        raise LoneAdapterError(folder)
