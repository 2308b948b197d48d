"""Lists GGUF's names for architectures, settings and tensors, for reading and writing alike."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Architecture(NamedTuple):
    """Says how one of GGUF's architectures maps to Hugging Face's models."""

    model_types: tuple[str, ...]  # Hugging Face's. A file that has a window is of the last.
    # Q and K have the two features of each rotary pair side by side.
    interleaves: bool = False
    has_frequency_tensors: bool = False  # llama.cpp reads them only for these.
    numbers: Mapping[str, str] = {}  # further keys, and the config's for them
    layer_tensors: Mapping[str, str] = {}  # where they differ from LAYER_TENSORS
    settings: Mapping[str, Any] = {}  # the config's values that llama.cpp takes for granted
    window_period: int = 0  # One layer in so many has no window, unless the file has a pattern.
    expert_type: str | None = None  # Hugging Face's model type, for a file that has experts
    expert_sizes: Mapping[str, str] = {}  # further keys of such a file, and the config's for them


GRANITE_NUMBERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
GEMMA_TENSORS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
EXPERT_WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
QWEN_SIZES = {
    EXPERT_WIDTH: "moe_intermediate_size",
    SHARED_WIDTH: "shared_expert_intermediate_size",
}
_LLAMA = Architecture(("llama", "mistral"), interleaves=True, has_frequency_tensors=True)
_GRANITE = _LLAMA._replace(model_types=("granite",), numbers=GRANITE_NUMBERS)
ARCHITECTURES = {
    "llama": _LLAMA._replace(expert_type="mixtral"),
    "qwen2": Architecture(("qwen2",)),
    "qwen3": Architecture(("qwen3",)),
    "granite": _GRANITE,
    "phi3": Architecture(("phi3",), has_frequency_tensors=True),
    "gemma3": Architecture(("gemma3", "gemma3_text"), layer_tensors=GEMMA_TENSORS, window_period=6),
    "granitemoe": _GRANITE._replace(
        model_types=("granitemoe",),
        expert_type="granitemoeshared",
        expert_sizes={SHARED_WIDTH: "shared_intermediate_size"},
    ),
    "qwen2moe": Architecture(("qwen2_moe",), expert_type="qwen2_moe", expert_sizes=QWEN_SIZES),
    "qwen3moe": Architecture(
        ("qwen3_moe",),
        settings={"norm_topk_prob": True},
        expert_type="qwen3_moe",
        expert_sizes=QWEN_SIZES,
    ),
    "gpt-oss": Architecture(
        ("gpt_oss",),
        layer_tensors={"post_attention_layernorm": "post_attention_norm"},
        window_period=2,
        expert_type="gpt_oss",
        expert_sizes={EXPERT_WIDTH: "intermediate_size"},
    ),
}

MODEL_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
LAYER_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "self_attn.sinks": "attn_sinks",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
# These tensors hold divisors of the rotary frequencies: one list, or longrope's two.
FREQUENCIES = "rope_freqs.weight"
SHORT_FREQUENCIES, LONG_FREQUENCIES = "rope_factors_short.weight", "rope_factors_long.weight"
FREQUENCY_TENSORS = (FREQUENCIES, SHORT_FREQUENCIES, LONG_FREQUENCIES)
# This maps the keys under general.sampling to those of generation_config.json.
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
ENDING_KEYS = [f"{role}_token_id" for role in ("eos", "eot", "eom")]  # under tokenizer.ggml
# Many files have no key for the end of a turn, so llama.cpp knows these by their text too.
ENDING_TOKENS = frozenset(
    {
        "<|eot_id|>",
        "<|eom_id|>",
        "<|im_end|>",
        "<|end|>",
        "<end_of_turn>",
        "<|endoftext|>",
        "<|end_of_text|>",
    }
)
# In a vocabulary that has these two, gpt-oss's, they end the output, and <|end|> only a message.
HARMONY_ENDINGS = frozenset({"<|return|>", "<|call|>"})
# It also stops where an infill's file ends, and at these rarer texts.
INFILL_ENDING_KEYS = [f"fim_{role}_token_id" for role in ("pad", "rep", "sep")]
OTHER_ENDING_TOKENS = frozenset(
    {
        "<eos>",
        "<EOT>",
        "<|eot|>",
        "<end_of_utterance>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "<|fim_pad|>",
        "<fim_pad>",
        "<fim-pad>",
        "<|fim_repo|>",
        "<|repo_name|>",
        "<reponame>",
        "<|file_sep|>",
    }
)
# This one ends the output only as a control or user-defined token: to Qwen it is a piece of HTML.
MARKED_ENDING_TOKEN, MARKED_TYPES = "</s>", (3, 4)
# It takes these for control tokens too, whatever their stated type.
INFILL_TOKENS = frozenset(
    form.format(part)
    for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
    for part in ("prefix", "middle", "suffix")
)


def ending_texts(tokens: Collection[str]) -> frozenset[str]:
    """Returns the texts of the tokens that end the output in this vocabulary, with no key."""
    if all(text in tokens for text in HARMONY_ENDINGS):
        return ENDING_TOKENS - {"<|end|>"} | HARMONY_ENDINGS
    return ENDING_TOKENS


def tensor_name(architecture: Architecture, name: str) -> str:
    """Returns GGUF's name for the tensor that has this name on Hugging Face."""
    module, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
        part = architecture.layer_tensors.get(layer[2]) or LAYER_TENSORS[layer[2]]
        return f"blk.{layer[1]}.{part}.{kind}"
    return f"{MODEL_TENSORS[module]}.{kind}"


def stored_rows(
    architecture: Architecture, name: str, rows: int, head_dim: int
) -> NDArray[np.intp]:
    """Returns the file's row for each row of the tensor that has Hugging Face's `name`."""
    order = np.arange(rows)
    if architecture.interleaves and re.search(r"\.[qk]_proj\.", name):
        return order.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
    return order
