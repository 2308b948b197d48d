"""Builds Gemma 3's text model, with norms after blocks too, and local layers among global ones.

EmbeddingGemma is the same model, with attention that sees both ways.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.model_config import Keys, ModelConfig
from forerun.models import blocks, gguf
from forerun.models.family import Family
from forerun.models.keys import DECODER, WITH_IMAGES
from forerun.models.rope import Rotary, rope_of_kind, rotary_angles

LAYERS_OF_27B = 62
SCALED_CONTEXT = 131072  # Every Gemma 3 with this context has linear scaling by 8.
# The multimodal checkpoints' configs leave out even sizes.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "context_includes_scaling": True,
}
KEYS = Keys(
    DECODER,
    WITH_IMAGES,
    read="""attention_bias hidden_activation query_pre_attn_scalar sliding_window layer_types
    sliding_window_pattern rope_local_base_freq""",
    harmless="mm_tokens_per_image boi_token_index eoi_token_index image_token_index",
)


def rope_settings(config: ModelConfig, kind: str) -> ModelConfig:
    """Returns the config as the layers of one kind see it."""
    values = {**config.values, "rope_parameters": rope_of_kind(config, kind)}
    if kind == blocks.SLIDING:
        values |= {"rope_scaling": None, "rope_theta": config.number("rope_local_base_freq", 1e4)}
    return ModelConfig(values, config.source)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    bias = config.flag("attention_bias", False)
    model = replace(
        blocks.Decoder.read(config, tensors, "hidden_activation"),
        attention_scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm="head",
        normalization=blocks.zero_centered_norm,
        mixer_norms=blocks.Norms("input_layernorm", "post_attention_layernorm"),
        mlp_norms=blocks.Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
    local = rotary_angles(rope_settings(config, blocks.SLIDING), model.head_dim)
    wide = rotary_angles(rope_settings(config, blocks.FULL), model.head_dim)
    period = config.size("sliding_window_pattern", 6)
    slides = [(layer + 1) % period > 0 for layer in range(model.num_layers)]
    config.size("sliding_window")  # Without one, local layers could not be told from the others.
    windows, x = (
        blocks.layer_windows(config, slides),
        blocks.scaled(model.embed(), math.sqrt(model.width)),
    )
    graph = model.head(model.layers(x, [local if each else wide for each in windows], windows))
    is_encoder = config.flag("use_bidirectional_attention", False)
    return graph.rewritten(_both_ways) if is_encoder else graph


def _both_ways(original: Op, op: Op) -> Op:
    """Puts half of a window on each side. As in any encoder, all layers use one cache in turn."""
    if isinstance(op, StoreKv):
        return replace(op, cache=KvCache(0, op.cache.heads, op.cache.head_dim))
    if isinstance(op, Attend) and isinstance(original, Attend):
        window = original.cache.window
        return replace(op, is_causal=False, reach=window and window // 2 + 1)
    return op


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    config, values = file.config, {}
    if not config["sliding_window"]:  # Then no layer slides, but the family wants a window.
        values = {"sliding_window": config["max_position_embeddings"], "sliding_window_pattern": 1}
    # The file does not hold the scale, and llama.cpp tells it from the model's depth.
    is_large = config["num_hidden_layers"] == LAYERS_OF_27B
    width = config["hidden_size"] // config["num_attention_heads"]
    return values | {
        "query_pre_attn_scalar": width if is_large else config["head_dim"],
        "rope_local_base_freq": file.own.number("rope.freq_base_swa", 1e4),
    }


def to_gguf(model: gguf.Built) -> gguf.Values:
    return {"rope.freq_base_swa": Rotary.read(rope_settings(model.config, blocks.SLIDING)).base}


def _is_ollamas(file: gguf.Header) -> bool:
    usual = "rope.freq_base", "attention.layer_norm_rms_epsilon"
    is_marked = gguf.has(rf"{gguf.OLLAMA_MARKS}|gemma3\.rope\.(global|local)\.freq_base")(file)
    return is_marked or any(gguf.own_keys(file).get(key) is None for key in usual)


def _is_scaled(file: gguf.Header) -> bool:
    own = gguf.own_keys(file)
    is_long = own.size("context_length", 1) >= SCALED_CONTEXT
    return is_long and own.get("rope.scale_linear") is None and _is_ollamas(file)


def _is_googles(file: gguf.Header) -> bool:
    """Tells Google's models by their window from others of this architecture, as Ollama does."""
    context = gguf.own_keys(file).size("context_length", 1)
    has_window = gguf.own_keys(file).size("attention.sliding_window", context, least=0) < context
    return has_window and _is_ollamas(file)


GGUF = gguf.Architecture(
    ("gemma3", "gemma3_text"),
    tensors=gguf.LATE_NORM
    | {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"},
    window_period=6,
    read=_from_gguf,
    read_keys="rope.freq_base_swa",
    write=to_gguf,
    global_rope=lambda config: rope_settings(config, blocks.FULL),
)
EMBEDDING_GGUF = GGUF._replace(
    model_types=("gemma3_text",),
    is_encoder=True,
    tensors={**GGUF.tensors, "dense_2": "dense_2", "dense_3": "dense_3"},
    settings={"use_bidirectional_attention": True},
    # The dense layers' sizes say again what their tensors' shapes do.
    read_keys=f"""{GGUF.read_keys} dense_2_feat_in dense_2_feat_out dense_3_feat_in
    dense_3_feat_out""",
)
TEMPLATE = """{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
{{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\\n' }}
{{- messages[0].content + '\\n\\n' if has_system and loop.first else '' }}
{{- message.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' }}"""
OLLAMA_DEFAULTS = {
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.chat_template": TEMPLATE,
}
OLLAMA = [
    # The library's embeddinggemma passes for Gemma 3, and only its dense layers tell it apart.
    gguf.Dialect(
        "gemma3",
        gguf.has(r"dense\.0\.weight"),
        usual_architecture="gemma-embedding",
        keys={"attention.causal": None, gguf.WINDOW_PATTERN: None},
        defaults={key: value for key, value in OLLAMA_DEFAULTS.items() if value != TEMPLATE},
        tensors={
            r"dense\.0\.weight": "dense_2.weight",
            r"dense\.1\.weight": "dense_3.weight",
            r"norm\.weight": "output_norm.weight",
        },
    ),
    gguf.Dialect("gemma-embedding", defaults={"tokenizer.ggml.add_space_prefix": False}),
    gguf.Dialect("gemma3", _is_ollamas, defaults=OLLAMA_DEFAULTS),
    gguf.Dialect("gemma3", _is_scaled, defaults={"rope.scaling.factor": 8.0}),
    # Google's checkpoints have no cap: theirs is left over from Gemma 2.
    gguf.Dialect("gemma3", _is_googles, keys={"final_logit_softcapping": None}),
]

FAMILY = Family(
    {
        "Gemma3ForCausalLM": "gemma3_text",
        "Gemma3ForConditionalGeneration": "gemma3",
        "Gemma3TextModel": "gemma3_text",
    },
    build,
    Keys(KEYS, read="use_bidirectional_attention has_dense_layers"),
    DEFAULTS,
    in_gguf={"gemma3": GGUF, "gemma-embedding": EMBEDDING_GGUF},
    in_ollama=OLLAMA,
)
