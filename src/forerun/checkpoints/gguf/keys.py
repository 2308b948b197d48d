"""Lists the keys that a model's GGUF file may have, and refuses any other that could change it.

The lists follow llama.cpp's converter and loader, and Ollama's converter. The tokenizer's keys are
checked where they are read, since another tokenizer may be used in their place.
"""

import re
from collections.abc import Collection
from typing import Any

from forerun.checkpoints.gguf import naming
from forerun.model_config import ModelConfig
from forerun.models import GGUF_ARCHITECTURES

# These are read under the prefix of every architecture, beside its own.
READ = """
    block_count context_length embedding_length feed_forward_length nextn_predict_layers
    pooling_type normalize_embeddings expert_count expert_used_count expert_feed_forward_length
    attention.causal attention.head_count attention.head_count_kv attention.key_length
    attention.value_length attention.layer_norm_epsilon attention.layer_norm_rms_epsilon
    attention.sliding_window attention.sliding_window_pattern
    rope.dimension_count rope.freq_base rope.scale_linear rope.scaling.type rope.scaling.factor
    rope.scaling.attn_factor rope.scaling.original_context_length rope.scaling.yarn_attn_factor
    rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_truncate
"""
# These say again what the tensors' shapes do, or they describe an encoder of images or sound.
# Only Granite gives `finetuned` a meaning, and reads it.
HARMLESS = re.compile(
    r"vocab_size|tensor_data_layout|expert_shared_(count|feed_forward_length)"
    r"|rope\.scaling\.finetuned|(vision|audio|mm)\..+|(image|vision_start|vision_end)_token_id"
    r"|n_deepstack_layers|deepstack_mapping"
)
# These may have only the values that ask for what a family does anyway, unless it says otherwise.
FIXED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1)),
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "expert_gating_func": (1,),  # the softmax
    "attention.rope_pattern": (True,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.section_order": ("tyxz",),
}
# These groups of keys tell of the file and its origin, or are checked elsewhere.
OTHER_GROUPS = ("general", "tokenizer", "split", "quantize", "imatrix", "training", "forerun")
# llama.cpp computes with these, so even their text is no mere note.
COMPUTING_GROUPS = ("prism", "adapter", "xielu", "diffusion", "lilicorr")
# These tune llama.cpp's own samplers, which transformers lacks too.
SAMPLER_DETAILS = ("sequence", "penalty_last_n", "xtc_threshold", "mirostat_tau", "mirostat_eta")


def check_keys(metadata: ModelConfig, name: str) -> None:
    """Raises if a file of the architecture `name` asks for something that would be ignored."""
    architecture, own = GGUF_ARCHITECTURES[name], metadata.prefixed(f"{name}.")
    read = {*READ.split(), *architecture.numbers, *architecture.sizes, *architecture.expert_sizes}
    read.update(architecture.read_keys.split())
    fixed = {**FIXED, **architecture.fixed}
    for key in keys_under(own):
        if key in read or HARMLESS.fullmatch(key):
            continue
        if key not in fixed:
            refuse_if_set(own, key)
        elif any(value not in fixed[key] for value in _items(own.get(key))):
            own.choice(key, fixed[key], None)
    sampling = metadata.prefixed("general.sampling.")
    for key in keys_under(sampling):
        if key not in (*naming.SAMPLING_KEYS, *SAMPLER_DETAILS):
            refuse_if_set(sampling, key)
    for key, value in metadata.values.items():
        group = key.partition(".")[0]
        if group in OTHER_GROUPS or group in GGUF_ARCHITECTURES:
            continue
        # Publishers add notes under names of their own, and those are always text.
        if group in COMPUTING_GROUPS or not all(isinstance(v, str) for v in _items(value)):
            refuse_if_set(metadata, key)


def keys_under(view: ModelConfig) -> list[str]:
    return [key.removeprefix(view.prefix) for key in view.values if key.startswith(view.prefix)]


def refuse_if_set(view: ModelConfig, key: str) -> None:
    """Raises unless the key is 0, false or empty, which is how writers say that a thing is off."""
    if any(_items(value := view.get(key))):
        name = key if key.isprintable() else ascii(key)
        raise view.error(
            f"{view.prefix}{name:.80}={value!r:.80} is not supported, and may change the answers"
        )


def _items(value: Any) -> Collection[Any]:
    return value if isinstance(value, list) else [value]
