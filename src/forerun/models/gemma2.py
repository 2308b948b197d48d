"""Builds Gemma 2, whose attention scores and logits are each kept softly within a cap."""

import math
from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import blocks, gemma3, gguf
from forerun.models.family import Family
from forerun.models.keys import DECODER
from forerun.models.rope import rotary_angles

LAYERS_OF_27B, WINDOW_PERIOD = 46, 2
SCORE_CAP, LOGIT_CAP = "attn_logit_softcapping", "final_logit_softcapping"  # in GGUF too
DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    SCORE_CAP: 50.0,
    LOGIT_CAP: 30.0,
}
KEYS = Keys(
    DECODER,
    read=f"""attention_bias hidden_activation query_pre_attn_scalar sliding_window layer_types
    {SCORE_CAP} {LOGIT_CAP}""",
    harmless="cache_implementation sliding_window_size",
)


def _cap(config: ModelConfig, key: str) -> float:
    return config.number(key) if config.get(key) else 0.0


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    bias = config.flag("attention_bias", False)
    model = replace(
        blocks.Decoder.read(config, tensors, "hidden_activation"),
        attention_scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
        score_cap=_cap(config, SCORE_CAP),
        qkv_bias=bias,
        output_bias=bias,
        normalization=blocks.zero_centered_norm,
        mixer_norms=blocks.Norms("input_layernorm", "post_attention_layernorm"),
        mlp_norms=blocks.Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
    slides = [(layer + 1) % WINDOW_PERIOD > 0 for layer in range(model.num_layers)]
    x, windows = (
        blocks.scaled(model.embed(), math.sqrt(model.width)),
        blocks.layer_windows(config, slides),
    )
    residuals = model.layers(x, rotary_angles(config, model.head_dim), windows)
    return model.head(residuals, cap=_cap(config, LOGIT_CAP))


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    config, own = file.config, file.own
    # The file does not hold the scale, and llama.cpp tells it from the model's depth.
    is_large = config["num_hidden_layers"] == LAYERS_OF_27B
    width = config["hidden_size"] // config["num_attention_heads"]
    own.choice("rope.freq_base_swa", [config["rope_theta"]], config["rope_theta"])
    if "layer_types" not in config:
        own.choice(gguf.WINDOW_PATTERN, [WINDOW_PERIOD], WINDOW_PERIOD)
    return {
        "query_pre_attn_scalar": width if is_large else config["head_dim"],
        "sliding_window": own.size("attention.sliding_window", 4096),
        SCORE_CAP: own.number(SCORE_CAP, 50),
        LOGIT_CAP: own.get(LOGIT_CAP, 30),
    }


def _to_gguf(model: gguf.Built) -> gguf.Values:
    """Writes the caps. llama.cpp takes 0 for none on the logits, but always has one on scores."""
    scores = {SCORE_CAP: cap} if (cap := _cap(model.config, SCORE_CAP)) else {}
    return scores | {LOGIT_CAP: _cap(model.config, LOGIT_CAP)}


GGUF = gguf.Architecture(
    ("gemma2",),
    tensors=gemma3.GGUF.tensors,
    window_period=WINDOW_PERIOD,
    read=_from_gguf,
    read_keys=f"{SCORE_CAP} {LOGIT_CAP} rope.freq_base_swa",
    write=_to_gguf,
)
# Only Ollama's converter leaves this out, and its files need have no other mark.
OLLAMA = gguf.Dialect("gemma2", defaults={"tokenizer.ggml.add_space_prefix": False})

FAMILY = Family(
    {"Gemma2ForCausalLM": "gemma2"},
    build,
    KEYS,
    DEFAULTS,
    in_gguf={"gemma2": GGUF},
    in_ollama=[OLLAMA],
)
