"""Lists the model families. Each is one module of this package, which declares a `FAMILY`."""

import re
from dataclasses import replace
from importlib import import_module

from forerun.model_config import ModelConfig
from forerun.models.family import Family

MODULES = [
    "bert",
    "deepseek",
    "gemma2",
    "gemma3",
    "gemma4",
    "gpt_oss",
    "granite",
    "granite_hybrid",
    "granite_moe",
    "lfm2",
    "llama",
    "mistral",
    "mistral3",
    "mixtral",
    "modernbert",
    "muse_glimmer",
    "nemotron_h",
    "nomic_bert",
    "olmo3",
    "opt",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_5",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen4",
    "smollm3",
]
FAMILIES: list[Family] = [import_module(f"{__name__}.{name}").FAMILY for name in MODULES]
GGUF_ARCHITECTURES = {name: each for family in FAMILIES for name, each in family.in_gguf.items()}
# A class with one of these endings is a family's model without the head that generates.
POOLING_CLASS = re.compile("(Model|ForSequenceClassification|ForMaskedLM)$")


def family_of(config: ModelConfig) -> Family:
    # The first conversions of Llama 1 spell it LLaMA.
    named = [name.replace("LLaMA", "Llama") for name in config.architectures]
    stems = {POOLING_CLASS.sub("", name) for name in named if POOLING_CLASS.search(name)}
    for family in FAMILIES:
        for architecture, model_type in family.architectures.items():
            if (
                architecture in named
                or re.sub("(ForCausalLM|Model)$", "", architecture) in stems
                or (not named and model_type == config.get("model_type"))
            ):
                return replace(family, architecture=architecture)
    found = ", ".join(named) or config.get("model_type", "(none is named)")
    supported = ", ".join(name for family in FAMILIES for name in family.architectures)
    raise config.error(f"the architecture {found} is not supported (supported: {supported})")
