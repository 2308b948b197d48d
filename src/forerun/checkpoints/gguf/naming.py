"""Lists the names of tensors and tokens that GGUF's architectures share."""

import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from forerun.models.gguf import FREQUENCIES, Architecture

# This has GGUF's name for each module or tensor, unless an architecture has its own.
TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{part: f"nextn.{part}" for part in ("eh_proj", "enorm", "hnorm")},
    "shared_head.norm": "nextn.shared_head_norm",
}
# A file may store each of these pairs as one tensor, the first above the second.
FUSED_TENSORS = {
    ("ffn_gate_exps", "ffn_up_exps"): "ffn_gate_up_exps",
    ("attn_qkv", "attn_gate"): "attn_qkv_gate",
    ("ssm_beta", "ssm_alpha"): "ssm_beta_alpha",
    ("hc_attn_down", "hc_attn_inject"): "hc_attn_down_inject",
    ("hc_ffn_down", "hc_ffn_inject"): "hc_ffn_down_inject",
}
# These tensors hold divisors of the rotary frequencies: one list, or longrope's two.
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
ENDING_TOKENS = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>",
    "<|end_of_text|>",
})  # fmt: skip
# In a vocabulary that has these two, gpt-oss's, they end the output, and <|end|> only a message.
HARMONY_ENDINGS = frozenset({"<|return|>", "<|call|>"})
# It also stops where an infill's file ends, and at these rarer texts.
INFILL_ENDING_KEYS = [f"fim_{role}_token_id" for role in ("pad", "rep", "sep")]
OTHER_ENDING_TOKENS = frozenset({
    "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "<|eot|>", "<end_of_utterance>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>",
    "<|fim_repo|>", "<|repo_name|>", "<reponame>", "<|file_sep|>",
})  # fmt: skip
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
    prefix, table = "", {**TENSORS, **architecture.tensors}
    if layer := re.fullmatch(r"(?:model\.layers|encoder\.layer)\.(\d+)\.(.+)", name):
        prefix, name = f"blk.{layer[1]}.", layer[2]
    module, _, kind = name.rpartition(".")
    return prefix + (table.get(name) or f"{table[module]}.{kind}")


def stored_rows(
    architecture: Architecture, name: str, rows: int, head_dim: int
) -> NDArray[np.intp]:
    """Returns the file's row for each row of the tensor that has Hugging Face's `name`."""
    order = np.arange(rows)
    if architecture.interleaves and re.search(r"\.[qk]_(proj|norm)\.", name):
        return order.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
    return order
