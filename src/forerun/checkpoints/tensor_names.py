"""Maps the names under which tensors are saved to those of a plain causal language model."""

import re
from collections.abc import Iterable

from forerun.errors import ModelError
from forerun.model_config import ModelConfig
from forerun.models.family import Naming

# torch.compile, DistributedDataParallel, FSDP, activation checkpointing and Lightning each hold a
# module as an attribute, whose name then appears in the name of every tensor below it.
WRAPPERS = frozenset(
    {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
)
# These come from PEFT, from a speculator, and from the text model of a multimodal checkpoint.
PREFIXES = ("base_model.model.", "speculator.", "language_model.")
BASE_MODEL_PART = re.compile(r"(embed_tokens|layers|norm)\.")
# These lead from the names of Qwen3.5's and Nemotron's MTP modules to those within one layer.
MTP_NAMES = {
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
    "layers.1.input_layernorm.": "post_attention_layernorm.",
    "layers.1.final_layernorm.": "shared_head.norm.",
    "layers.1.mlp.": "mlp.",
    "layers.0.": "",
}
EMBEDDING = "model.embed_tokens.weight"


def text_name(name: str, naming: Naming) -> str:
    """Returns the name that a saved tensor would have in the text model alone, unwrapped."""
    name = ".".join(part for part in name.split(".") if part not in WRAPPERS)
    for prefix in PREFIXES:
        name = name.removeprefix(prefix)
    name = name.replace("model.language_model.", "model.", 1)
    for pattern, replacement in naming.renamings.items():
        name = re.sub(pattern, replacement, name)
    return f"model.{name}" if BASE_MODEL_PART.match(name) else name


def mtp_name(layer: int, name: str) -> str | None:
    """Returns the name of an MTP module's tensor as one of this layer, or None for any other."""
    inner = name.removeprefix("model.").removeprefix("mtp.")
    for theirs, own in MTP_NAMES.items() if name.endswith(f"mtp.{inner}") else ():
        if inner.startswith(theirs):
            return f"model.layers.{layer}.{own}{inner.removeprefix(theirs)}"
    return None


def is_spare(name: str, config: ModelConfig) -> bool:
    """Says whether a model may well have no use for this tensor of a layer, in any kind of file."""
    text = config.section("text_config").values or config.values
    shares_caches = text.get("num_kv_shared_layers")
    is_of_shared_cache = shares_caches and re.search(r"[._][kv](_proj|_norm)?\.weight", name)
    return bool(is_of_shared_cache) or name.endswith("inv_freq")


def saved_names(names: Iterable[str], naming: Naming) -> dict[str, str]:
    """Maps each plain name to the saved one.

    A trainer may hold the model as an attribute of any name. What precedes the embedding's name
    is then taken for that prefix, unless there are several embeddings to choose from.
    """
    saved: dict[str, str] = {}
    for name in names:
        plain = text_name(name, naming)
        if saved.setdefault(plain, name) != name:
            raise ModelError(f"the tensors {saved[plain]} and {name} both stand for {plain}")
    embeddings = [name for name in saved if f".{name}".endswith(f".{EMBEDDING}")]
    if len(embeddings) != 1:
        return saved
    prefix = embeddings[0].removesuffix(EMBEDDING)
    return {plain.removeprefix(prefix): name for plain, name in saved.items()}
