"""Tells the user of a PEFT adapter, which transformers would apply and Forerun does not."""

import logging
from pathlib import Path

from forerun.errors import ModelError
from forerun.files import read_json_object

ADAPTER_FILE = "adapter_config.json"
HOW_TO_MERGE = (
    "Merge it with peft, by AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()"
    ".save_pretrained(FOLDER), copy the tokenizer's files there, and load that folder."
)


def warn_of_adapter(folder: Path, name: str) -> None:
    """Warns if an adapter lies beside a model's weights, since the answers will lack it."""
    if (folder / ADAPTER_FILE).is_file():
        logging.getLogger("forerun").warning(
            "%s has an adapter (%s), which is not applied: the base model answers. %s",
            *(name, ADAPTER_FILE, HOW_TO_MERGE),
        )


def refuse_lone_adapter(folder: Path, name: str) -> None:
    """Raises if a folder that lacks a model holds an adapter instead."""
    if (folder / ADAPTER_FILE).is_file():
        base = read_json_object(folder / ADAPTER_FILE).get("base_model_name_or_path")
        raise ModelError(
            f"{name} holds only an adapter for {base or 'another model'}, "
            f"and adapters are not applied. {HOW_TO_MERGE}"
        )
