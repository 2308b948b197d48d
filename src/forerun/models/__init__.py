"""Lists the model families. Each builds a graph from a config and a checkpoint's tensor names."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from forerun.graph.graph import Graph
from forerun.models import gemma3, granite, llama, mistral, phi3, qwen2, qwen3
from forerun.settings import ModelConfig


class Definition(Protocol):
    """A Definition is what a family's module provides."""

    @property
    def DEFAULTS(self) -> Mapping[str, Any]:
        """Returns transformers' defaults for keys that a config omits, where they are unusual."""

    def build(self, config: ModelConfig, tensors: Collection[str]) -> Graph: ...


class Family(NamedTuple):
    """A Family ties an architecture's names in a config to the module that builds its graph."""

    architecture: str
    model_type: str
    definition: Definition

    def settings(self, config: ModelConfig) -> ModelConfig:
        """Returns the text model's settings, with the defaults filled in."""
        text = config.section("text_config").values
        values = {**self.definition.DEFAULTS, **config.values, **text}
        if config.get("eos_token_id") is not None:
            values["eos_token_id"] = config.get("eos_token_id")
        return ModelConfig(values, config.source)


FAMILIES = [
    Family("LlamaForCausalLM", "llama", llama),
    Family("MistralForCausalLM", "mistral", mistral),
    Family("Qwen2ForCausalLM", "qwen2", qwen2),
    Family("Qwen3ForCausalLM", "qwen3", qwen3),
    Family("GraniteForCausalLM", "granite", granite),
    Family("Phi3ForCausalLM", "phi3", phi3),
    Family("Gemma3ForCausalLM", "gemma3_text", gemma3),
    Family("Gemma3ForConditionalGeneration", "gemma3", gemma3),
]


def family_of(config: ModelConfig) -> Family:
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unnamed method")
        raise config.error(
            f"the weights are quantized with {method}, which is not supported. "
            "Use a GGUF file, or the unquantized model with quantization q8_0 or q4_0."
        )
    named = config.get("architectures", [])
    architectures = [
        str(name).replace("LLaMA", "Llama")  # as the first conversions of Llama 1 spell it
        for name in (named if isinstance(named, list) else [named])
    ]
    for family in FAMILIES:
        if family.architecture in architectures or (
            not architectures and family.model_type == config.get("model_type")
        ):
            return family
    found = ", ".join(architectures) or config.get("model_type", "(none is named)")
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise config.error(f"the architecture {found} is not supported (supported: {supported})")
