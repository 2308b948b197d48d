"""Model families. Each builds a graph from a config and the names of the checkpoint's tensors."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from forerun.graph.ops import Graph
from forerun.models import llama
from forerun.models.settings import Settings


class Family(NamedTuple):
    architecture: str
    model_type: str
    build: Callable[[Settings, Collection[str]], Graph]


FAMILIES = [Family("LlamaForCausalLM", "llama", llama.build)]


def family_of(config: Settings) -> Family:
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unnamed method")
        raise config.error(
            f"the weights are quantized with {method}, which is not supported. "
            "Use the unquantized model, with quantization q8_0 or q4_0."
        )
    named = config.get("architectures", [])
    architectures = named if isinstance(named, list) else [named]
    for family in FAMILIES:
        if family.architecture in architectures or (
            not architectures and family.model_type == config.get("model_type")
        ):
            return family
    found = ", ".join(map(str, architectures)) or config.get("model_type", "(none is named)")
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise config.error(f"the architecture {found} is not supported (supported: {supported})")
