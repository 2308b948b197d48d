"""Maps the names under which tensors are saved to those of a plain causal language model."""

import re
from collections.abc import Iterable

from forerun.settings import ModelConfig

# torch.compile, DistributedDataParallel, FSDP, activation checkpointing and Lightning each hold a
# module as an attribute, whose name then appears in the name of every tensor below it.
WRAPPERS = frozenset(
    {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
)
# These come from PEFT, from a speculator, and from the text model of a multimodal checkpoint.
PREFIXES = ("base_model.model.", "speculator.", "language_model.")
BASE_MODEL_PART = re.compile(r"(embed_tokens|layers|norm)\.")
# Some families have their own names for usual parts. These lead to Llama's, and to Qwen's experts.
RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        # Nemotron-H's
        r"^backbone\.": "model.",
        r"^model\.embeddings\.": "model.embed_tokens.",
        r"(layers\.\d+)\.norm\.": r"\1.input_layernorm.",
        r"\.mixer\.([qkvo]_proj)": r".self_attn.\1",
        r"\.mixer\.(in_proj|conv1d|dt_bias|A_log|D|norm|out_proj)": r".mamba.\1",
        r"\.shared_experts\.": ".shared_expert.",
        # LFM2's
        r"^model\.(norm_f|embedding_norm)\.": "model.norm.",
        r"\.operator_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.([qk])_layernorm\.": r".\1_norm.",
        r"\.expert_bias$": ".gate.e_score_correction_bias",
        # Gemma 4's
        r"(layers\.\d+)\.(experts|router)\.": r"\1.mlp.\2.",
        # SmolVLM's
        r"^model\.text_model\.": "model.",
        # BERT's and RoBERTa's
        r"^(bert|roberta)\.": "",
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
        # OPT's
        r"^(model\.)?decoder\.final_layer_norm\.": "model.norm.",
        r"^(model\.)?decoder\.(layers\.\d+)\.fc1\.": r"model.\2.mlp.up_proj.",
        r"^(model\.)?decoder\.(layers\.\d+)\.fc2\.": r"model.\2.mlp.down_proj.",
        r"^(model\.)?decoder\.": "model.",
        r"\.self_attn_layer_norm\.": ".input_layernorm.",
        r"\.final_layer_norm\.": ".post_attention_layernorm.",
        # those of drafters
        r"^(model\.)?midlayer\.": "layers.0.",
        r"\.attention_sink_bias$": ".sinks",
        # those of several families, most of them for experts
        r"\.(block_sparse_moe|mixer|feed_forward)\.": ".mlp.",
        r"\.mlp\.router(\.layer|\.proj)?\.": ".mlp.gate.",
        r"\.mlp\.input_linear\.weight(?=$|_)": ".mlp.experts.gate_up_proj",
        r"\.mlp\.output_linear\.weight(?=$|_)": ".mlp.experts.down_proj",
        r"\.shared_mlp\.input_linear\.": ".mlp.shared_expert.gate_up_proj.",
        r"\.shared_mlp\.output_linear\.": ".mlp.shared_expert.down_proj.",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
        # MLX's, for stacked experts
        r"\.switch_mlp\.fc1\.": ".switch_mlp.up_proj.",
        r"\.switch_mlp\.fc2\.": ".switch_mlp.down_proj.",
        r"\.(switch_mlp|experts\.switch_glu)\.": ".experts.",
        r"_blocks_(blocks|scales)$": r"_\1",
        r"\.sinks$": ".sinks.weight",
    }.items()
]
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


def text_name(name: str) -> str:
    """Returns the name that a saved tensor would have in the text model alone, unwrapped."""
    name = ".".join(part for part in name.split(".") if part not in WRAPPERS)
    for prefix in PREFIXES:
        name = name.removeprefix(prefix)
    name = name.replace("model.language_model.", "model.", 1)
    for pattern, replacement in RENAMINGS:
        name = pattern.sub(replacement, name)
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
    shares_caches = (config.section("text_config").values or config.values).get(
        "num_kv_shared_layers"
    )
    is_of_shared_cache = shares_caches and re.search(r"[._][kv](_proj|_norm)?\.weight", name)
    return bool(is_of_shared_cache) or name.endswith("inv_freq")


def saved_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each plain name to the saved one.

    A trainer may hold the model as an attribute of any name. What precedes the embedding's name
    is then taken for that prefix, unless there are several embeddings to choose from.
    """
    saved: dict[str, str] = {}
    for name in names:
        plain = text_name(name)
        if name == plain or plain not in saved:  # The exact name comes first.
            saved[plain] = name
    embeddings = [name for name in saved if f".{name}".endswith(f".{EMBEDDING}")]
    if len(embeddings) != 1:
        return saved
    prefix = embeddings[0].removesuffix(EMBEDDING)
    return {plain.removeprefix(prefix): name for plain, name in saved.items()}
