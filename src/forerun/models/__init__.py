"""Lists the model families. Each builds a graph from a config and a checkpoint's tensor names."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from forerun.graph.graph import Graph
from forerun.models import (
    bert,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granite_hybrid,
    granite_moe,
    lfm2,
    llama,
    mistral,
    mixtral,
    nemotron_h,
    opt,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
)
from forerun.models.keys import check_keys, check_overrides
from forerun.settings import Keys, ModelConfig


class Definition(Protocol):
    """A Definition is what a family's module provides."""

    @property
    def DEFAULTS(self) -> Mapping[str, Any]:
        """Returns transformers' defaults for keys that a config omits, where they are unusual."""

    @property
    def KEYS(self) -> Keys:
        """Returns all keys of a config that transformers or vLLM reads for the family."""

    def build(self, config: ModelConfig, tensors: Collection[str]) -> Graph: ...


class Family(NamedTuple):
    """A Family ties an architecture's names in a config to the module that builds its graph."""

    architecture: str
    model_type: str
    definition: Definition

    def settings(self, config: ModelConfig) -> ModelConfig:
        """Returns the text model's settings, with the defaults filled in, once they are checked."""
        text = config.section("text_config").values
        values = {**self.definition.DEFAULTS, **config.values, **text}
        if config.get("eos_token_id") is not None:
            values["eos_token_id"] = config.get("eos_token_id")
        if config.get("tie_word_embeddings") is True:  # A head that is stored counts even so.
            values["tie_word_embeddings"] = True
        settings = ModelConfig(values, config.source)
        for overrides in config.overrides, config.overrides.get("text_config"):
            check_overrides(self.definition.KEYS, overrides, self.model_type)
        check_keys(self.definition.KEYS, settings, config)
        return settings


FAMILIES = [
    Family("LlamaForCausalLM", "llama", llama),
    Family("MistralForCausalLM", "mistral", mistral),
    Family("Qwen2ForCausalLM", "qwen2", qwen2),
    Family("Qwen3ForCausalLM", "qwen3", qwen3),
    Family("GraniteForCausalLM", "granite", granite),
    Family("Phi3ForCausalLM", "phi3", phi3),
    Family("OPTForCausalLM", "opt", opt),
    Family("Gemma3ForCausalLM", "gemma3_text", gemma3),
    Family("Gemma3ForConditionalGeneration", "gemma3", gemma3),
    Family("MixtralForCausalLM", "mixtral", mixtral),
    Family("GraniteMoeForCausalLM", "granitemoe", granite_moe),
    Family("GraniteMoeSharedForCausalLM", "granitemoeshared", granite_moe),
    Family("Qwen2MoeForCausalLM", "qwen2_moe", qwen2_moe),
    Family("Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe),
    Family("GptOssForCausalLM", "gpt_oss", gpt_oss),
    Family("Qwen3_5ForCausalLM", "qwen3_5_text", qwen3_5),
    Family("Qwen3_5ForConditionalGeneration", "qwen3_5", qwen3_5),
    Family("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", qwen3_5),
    Family("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", qwen3_5),
    Family("Gemma4ForCausalLM", "gemma4_text", gemma4),
    Family("Gemma4ForConditionalGeneration", "gemma4", gemma4),
    Family("Gemma4UnifiedForCausalLM", "gemma4_unified_text", gemma4),
    Family("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", gemma4),
    Family("Lfm2ForCausalLM", "lfm2", lfm2),
    Family("Lfm2MoeForCausalLM", "lfm2_moe", lfm2),
    Family("GraniteMoeHybridForCausalLM", "granitemoehybrid", granite_hybrid),
    Family("NemotronHForCausalLM", "nemotron_h", nemotron_h),
    Family("Idefics3ForConditionalGeneration", "idefics3", llama),
    Family("SmolVLMForConditionalGeneration", "smolvlm", llama),
    Family("BertModel", "bert", bert),
    Family("RobertaModel", "roberta", bert),
    Family("XLMRobertaModel", "xlm-roberta", bert),
]
# A class with one of these endings is a family's model without the head that generates.
POOLING_CLASS = re.compile("(Model|ForSequenceClassification|ForMaskedLM)$")


def family_of(config: ModelConfig) -> Family:
    # The first conversions of Llama 1 spell it LLaMA.
    architectures = [name.replace("LLaMA", "Llama") for name in config.architectures]
    stems = {POOLING_CLASS.sub("", name) for name in architectures if POOLING_CLASS.search(name)}
    for family in FAMILIES:
        if (
            family.architecture in architectures
            or re.sub("(ForCausalLM|Model)$", "", family.architecture) in stems
            or (not architectures and family.model_type == config.get("model_type"))
        ):
            return family
    found = ", ".join(architectures) or config.get("model_type", "(none is named)")
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise config.error(f"the architecture {found} is not supported (supported: {supported})")
