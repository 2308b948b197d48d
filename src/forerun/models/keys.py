"""Lists the keys of config.json that families share, and checks a config against a family's keys.

The lists hold what transformers' and vLLM's classes for these families read. A key that neither
reads changes nothing, and published configs have many such. So an unknown key is refused only if
other code may read it: the model's own, or a later transformers.
"""

import re
from collections.abc import Mapping

from forerun.model_config import CHECKED_TRANSFORMERS, Keys, ModelConfig

ANY_MODEL = Keys(
    read="""architectures model_type dtype torch_dtype quantization_config tokenizer_class
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    hidden_act max_position_embeddings tie_word_embeddings eos_token_id pad_token_id id2label
    num_labels problem_type sentence_transformers sbert_ce_default_activation_function
    ignored_tensors""",
    harmless="""transformers_version auto_map bos_token_id label2id initializer_range use_cache
    attention_dropout chunk_size_feed_forward output_attentions output_hidden_states return_dict""",
    only={"is_matryoshka": [False, True]},  # Any embedder takes `dimensions`.
    unsupported="is_encoder_decoder per_layer_config classifier_from_token",
)
WITH_IMAGES = Keys(
    read="text_config vision_config image_token_id",
    harmless="audio_config audio_token_id video_token_id",  # Such inputs are refused.
)
DECODER = Keys(
    ANY_MODEL,
    read="""num_key_value_heads rms_norm_eps rope_parameters rope_scaling rope_theta
    partial_rotary_factor original_max_position_embeddings text_config""",
    # Conversions leave these behind in families that have no use for them.
    harmless="pretraining_tp sliding_window use_sliding_window max_window_layers rope_type",
    only={"is_causal": [True], "logit_scale": [1]},
    unsupported="""attn_logit_softcapping final_logit_softcapping use_bidirectional_attention
    clip_qkv alibi rope_interleaved use_mrope use_qk_norm no_rope_layers attention_chunk_size
    dual_chunk_attention_config num_experts num_local_experts n_routed_experts""",
)
# A name with one of these words is about the maths, unless it is about training or kernels.
MATHS_WORDS = re.compile(
    r"^(?!_|.*(drop|loss|init|train|tune|freeze|lora|flash|fused|implementation|dtype|fp32))"
    r"(.*_)?(rope|rotary|pos|position|alibi|\w*norm|eps|epsilon|bias|gate|gating|act|activation"
    r"|scale|scaling|multiplier|softcap\w*|clip|attn|attention|window|sinks?|causal|bidirectional"
    r"|experts?|router|routing|residual|logits?)(_|$)"
)
REMEDY = "To run the model as if that were not set, set it to null in hf_overrides."


def check_keys(keys: Keys, config: ModelConfig, whole: ModelConfig) -> None:
    """Raises if a part of the `whole` config asks for maths that would be ignored."""
    has_own_code = any(name.startswith("AutoModel") for name in whole.section("auto_map").values)
    is_newer = whole.is_newer("transformers_version", CHECKED_TRANSFORMERS)
    keys.check(config, MATHS_WORDS if has_own_code or is_newer else None, REMEDY)


def check_overrides(keys: Keys, overrides: object, model_type: str) -> None:
    """Raises if the user has set a key that would change nothing."""
    for key, value in overrides.items() if isinstance(overrides, Mapping) else ():
        if value is not None and not keys.heeds(key):
            raise ValueError(f"hf_overrides has {key!r:.80}, which {model_type} does not read")
