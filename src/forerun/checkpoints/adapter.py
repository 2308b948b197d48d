"""Finds a PEFT adapter in a folder, and checks its config."""

import re
from pathlib import Path

from forerun.errors import ModelError, logger
from forerun.files import read_json_object
from forerun.model_config import ANY_KEY, Keys, ModelConfig

ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
HOW_TO_MERGE = (
    "Merge it with peft, by AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()"
    ".save_pretrained(FOLDER), copy the tokenizer's files there, and load that folder."
)
HOW_TO_APPLY = (
    "name a base model as the model, and pass the adapter's folder as lora_request or "
    "--lora-modules"
)
CHECKED_PEFT = 0, 22  # whose source these lists come from
KEYS = Keys(
    read="""base_model_name_or_path revision peft_version lora_alpha alpha_pattern use_rslora
    modules_to_save""",
    # The tensors show which matrices are adapted, and with what rank. The rest is for training.
    harmless="""r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern
    fan_in_fan_out ensure_weight_tying task_type auto_mapping inference_mode runtime_config
    lora_dropout megatron_config megatron_core eva_config corda_config astra_config lora_ga_config
    velora_config qalora_group_size""",
    only={
        "peft_type": ["LORA"],
        "bias": ["none"],
        "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],  # Others change W.
    },
    # With any of these, PEFT computes more than W x + scale * B (A x), or changes W itself.
    unsupported="""use_dora use_qalora use_bdlora lora_bias alora_invocation_tokens arrow_config
    kasa_config monteclora_config layer_replication target_parameters trainable_token_indices
    loftq_config""",
)
VARIANT_KEY = re.compile("^use_|_config$")  # PEFT and its forks name each further method so.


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


def require_plain_lora(config: ModelConfig) -> None:
    is_newer = config.is_newer("peft_version", CHECKED_PEFT)
    KEYS.check(config, ANY_KEY if is_newer else VARIANT_KEY, HOW_TO_MERGE)


def adapter_weights(folder: Path) -> Path | None:
    """Returns the file that has the tensors of a folder's adapter, if it holds a whole one."""
    files = (folder / name for name in ADAPTER_WEIGHTS if (folder / ADAPTER_FILE).is_file())
    return next(filter(Path.is_file, files), None)


def warn_of_adapter(folder: Path, name: str) -> None:
    """Warns if an adapter lies beside a model's weights, since the answers will lack it."""
    if (folder / ADAPTER_FILE).is_file():
        logger.warning(
            "%s has an adapter (%s), which is not applied: the base model is used. %s",
            *(name, ADAPTER_FILE, HOW_TO_MERGE),
        )


def refuse_lone_adapter(folder: Path) -> None:
    """Raises if a folder that lacks a model holds an adapter instead."""
    if (folder / ADAPTER_FILE).is_file():
        raise LoneAdapterError(folder)
