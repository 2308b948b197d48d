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
    stacks_qkv: bool = False  # Hugging Face's checkpoints have Q, K and V as one tensor too.
    gates_attention: bool = False  # Q has twice the rows, since each head's query has a gate.
    has_frequency_tensors: bool = False  # llama.cpp reads them only for these.
    numbers: Mapping[str, str] = {}  # further keys, and the config's for them
    sizes: Mapping[str, str] = {}  # likewise, for integers
    tensors: Mapping[str, str] = {}  # where they differ from MODEL_TENSORS and LAYER_TENSORS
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
SIGMOID_GATING = 2  # as a value of expert_gating_func
EXPERT_WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
QWEN_SIZES = {
    EXPERT_WIDTH: "moe_intermediate_size",
    SHARED_WIDTH: "shared_expert_intermediate_size",
}
_LLAMA = Architecture(
    ("llama", "idefics3", "smolvlm", "mistral"), interleaves=True, has_frequency_tensors=True
)
_GRANITE = _LLAMA._replace(model_types=("granite",), numbers=GRANITE_NUMBERS)
LATE_NORM = {"post_attention_layernorm": "post_attention_norm"}


def _scan_sizes(keys: str) -> dict[str, str]:
    names = ("time_step_rank", "group_count", "state_size", "conv_kernel")
    return dict(zip((f"ssm.{name}" for name in names), keys.split(), strict=True))


_QWEN35 = Architecture(
    ("qwen3_5", "qwen3_5_text"),
    gates_attention=True,
    sizes=_scan_sizes(
        "linear_num_value_heads linear_num_key_heads linear_key_head_dim linear_conv_kernel_dim"
    ),
    tensors=LATE_NORM,
    settings={"heads_take_turns": True},
)
_LFM2 = Architecture(
    ("lfm2",),
    sizes={"shortconv.l_cache": "conv_L_cache"},
    tensors={"model.norm": "token_embd_norm"},
    settings={"block_auto_adjust_ff_dim": False},
)
_NEMOTRON = Architecture(
    ("nemotron_h",),
    interleaves=True,
    sizes=_scan_sizes("mamba_num_heads n_groups ssm_state_size conv_kernel"),
    tensors=LATE_NORM,
)
BERT_TENSORS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.LayerNorm": "token_embd_norm",
    **{f"attention.self.{part}": f"attn_{part[0]}" for part in ("query", "key", "value")},
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
}
ARCHITECTURES = {
    "bert": Architecture(("bert",), tensors=BERT_TENSORS),  # RoBERTa's files are of it too.
    "llama": _LLAMA._replace(expert_type="mixtral"),
    "qwen2": Architecture(("qwen2",)),
    "qwen3": Architecture(("qwen3",)),
    "granite": _GRANITE,
    "phi3": Architecture(("phi3",), stacks_qkv=True, has_frequency_tensors=True),
    "gemma3": Architecture(("gemma3", "gemma3_text"), tensors=GEMMA_TENSORS, window_period=6),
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
        tensors=LATE_NORM,
        window_period=2,
        expert_type="gpt_oss",
        expert_sizes={EXPERT_WIDTH: "intermediate_size"},
    ),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(
        model_types=("qwen3_5_moe",), expert_type="qwen3_5_moe_text", expert_sizes=QWEN_SIZES
    ),
    "gemma4": Architecture(
        ("gemma4", "gemma4_unified", "gemma4_unified_text", "gemma4_text"),
        has_frequency_tensors=True,
        numbers={"final_logit_softcapping": "final_logit_softcapping"},
        sizes={"attention.shared_kv_layers": "num_kv_shared_layers"},
        tensors=GEMMA_TENSORS,
        expert_type="gemma4_text",
        expert_sizes={EXPERT_WIDTH: "moe_intermediate_size"},
    ),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2._replace(
        model_types=("lfm2_moe",),
        expert_type="lfm2_moe",
        expert_sizes={EXPERT_WIDTH: "moe_intermediate_size"},
    ),
    "granitehybrid": _GRANITE._replace(
        model_types=("granitemoehybrid",),
        sizes=_scan_sizes("mamba_n_heads mamba_n_groups mamba_d_state mamba_d_conv"),
        expert_type="granitemoehybrid",
        expert_sizes={SHARED_WIDTH: "shared_intermediate_size"},
    ),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON._replace(
        numbers={"expert_weights_scale": "routed_scaling_factor"},
        expert_type="nemotron_h",
        expert_sizes={
            EXPERT_WIDTH: "moe_intermediate_size",
            SHARED_WIDTH: "moe_shared_expert_intermediate_size",
            "moe_latent_size": "moe_latent_size",
        },
    ),
}

MODEL_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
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
    "mlp.fc1_latent_proj": "ffn_latent_down",
    "mlp.fc2_latent_proj": "ffn_latent_up",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "mamba.in_proj": "ssm_in",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    **{part: f"nextn.{part}" for part in ("eh_proj", "enorm", "hnorm")},
    "shared_head.norm": "nextn.shared_head_norm",
    # These are whole names, and no module's.
    "layer_scalar": "layer_output_scale.weight",
    "mlp.gate.per_expert_scale": "ffn_down_exps.scale",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
_SCAN_TENSORS = {"conv1d": "conv1d", "norm": "norm", "out_proj": "out", "A_log": "a", "D": "d"}
LAYER_TENSORS |= {
    f"{module}.{theirs}": f"ssm_{own}"
    for module in ("linear_attn", "mamba")
    for theirs, own in (_SCAN_TENSORS | {"dt_bias": "dt.bias"}).items()
}
# A file may store each of these pairs as one tensor, the first above the second.
FUSED_TENSORS = {
    ("ffn_gate_exps", "ffn_up_exps"): "ffn_gate_up_exps",
    ("attn_qkv", "attn_gate"): "attn_qkv_gate",
    ("ssm_beta", "ssm_alpha"): "ssm_beta_alpha",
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
        "<turn|>",
        "<|tool_response>",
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
    prefix, table = "", MODEL_TENSORS
    if layer := re.fullmatch(r"(?:model\.layers|encoder\.layer)\.(\d+)\.(.+)", name):
        prefix, table, name = f"blk.{layer[1]}.", LAYER_TENSORS, layer[2]
    module, _, kind = name.rpartition(".")
    return prefix + (
        table.get(name) or f"{architecture.tensors.get(module) or table[module]}.{kind}"
    )


def stored_rows(
    architecture: Architecture, name: str, rows: int, head_dim: int
) -> NDArray[np.intp]:
    """Returns the file's row for each row of the tensor that has Hugging Face's `name`."""
    order = np.arange(rows)
    if architecture.interleaves and re.search(r"\.[qk]_proj\.", name):
        return order.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
    return order
