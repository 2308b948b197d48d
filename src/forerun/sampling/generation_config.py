"""Reads a model's generation config: its sampling defaults, and the tokens that it rules out."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from forerun.errors import check_int, logger
from forerun.model_config import CHECKED_TRANSFORMERS, Keys, ModelConfig
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Bans

# This maps the keys that are defaults to the fields of SamplingParams that they set.
FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
KEYS = Keys(
    read=" ".join(FIELDS) + " eos_token_id suppress_tokens begin_suppress_tokens bad_words_ids",
    # As in vLLM, the request alone says whether to sample, how many samples to take, and how long
    # they may get. The others are about transformers' caches, outputs, beams and speculation.
    harmless="""do_sample num_return_sequences max_length max_time bos_token_id pad_token_id
    decoder_start_token_id use_cache cache_implementation cache_config max_cache_len compile_config
    disable_compile continuous_batching_config prefill_chunk_size low_memory output_attentions
    output_hidden_states output_scores output_logits return_dict_in_generate renormalize_logits
    remove_invalid_values early_stopping length_penalty diversity_penalty num_beam_groups use_mtp
    is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
    prompt_lookup_num_tokens max_matching_ngram_size speculation_type transformers_version
    _from_model_config""",
    unsupported="""top_h epsilon_cutoff eta_cutoff no_repeat_ngram_size encoder_no_repeat_ngram_size
    exponential_decay_length_penalty sequence_bias token_healing watermarking_config penalty_alpha
    dola_layers constraints force_words_ids""",
    only={
        "min_length": [0, 1],
        "num_beams": [1],
        "typical_p": [1],
        "guidance_scale": [1],
        "encoder_repetition_penalty": [1],
        "forced_bos_token_id": [],
        "forced_eos_token_id": [],
    },
)
SAMPLING_WORDS = re.compile("penalty|suppress|bias|cutoff|top_|force|bad_|repeat|temperature")
REMEDY = "To run the model as if that were not set, set it to null in hf_overrides."
# Older versions of transformers wrote these into config.json, though nobody had chosen them.
UNCHOSEN = {"temperature": 1, "top_p": 1, "top_k": 50, "repetition_penalty": 1}


class Generation(NamedTuple):
    """Holds what a model's publisher asks of its sampling."""

    defaults: dict[str, Any]  # fields of SamplingParams
    bans: Bans


def read_generation(
    stated: Mapping[str, Any], model: ModelConfig, vocabulary: int, takes_defaults: bool
) -> Generation:
    """Reads the `stated` generation config or, if it is empty, the same keys of the model's config.

    Suppressed tokens hold even without the defaults. As in vLLM, they count as a part of the model.
    """
    config = ModelConfig(stated, "generation_config.json")
    if not stated:
        own = {k: v for k, v in model.values.items() if KEYS.knows(k) and v != UNCHOSEN.get(k)}
        config = ModelConfig(own, model.source)

    def tokens(key: str, given: object) -> tuple[int, ...]:
        if not isinstance(given, list):
            raise config.error(f"{key} must list token ids, got {given!r:.80}")
        return tuple(check_int(f"{config.source}: each of {key}", each, 0) for each in given)

    def of_vocabulary(key: str) -> tuple[int, ...]:
        return tuple(sorted({t for t in tokens(key, config.get(key, [])) if t < vocabulary}))

    bans = Bans(of_vocabulary("suppress_tokens"))
    if not takes_defaults:
        return Generation({}, bans)
    is_newer = config.is_newer("transformers_version", CHECKED_TRANSFORMERS)
    KEYS.check(config, SAMPLING_WORDS if is_newer else None, REMEDY)
    words = config.get("bad_words_ids", [])
    runs = [tokens("bad_words_ids", run) for run in (words if isinstance(words, list) else [words])]
    ends = config.get("eos_token_id", model.get("eos_token_id"))
    kept = [[end] for end in (ends if isinstance(ends, list) else [ends])]  # as in transformers
    runs = [run for run in runs if run and max(run) < vocabulary and list(run) not in kept]
    bans = Bans(bans.always, of_vocabulary("begin_suppress_tokens"), tuple(runs))
    fields = {field: config.get(key) for key, field in FIELDS.items()}
    return Generation(valid_defaults(fields, config.source), bans)


def valid_defaults(given: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns those fields of SamplingParams that have valid values, and warns of the others."""
    defaults = {}
    for field, value in given.items():
        if value is not None:
            try:
                fields: dict[str, Any] = {"max_tokens": None, field: value}
                defaults[field] = getattr(SamplingParams(**fields), field)
            except ValueError as error:
                logger.warning("%s: %s; ignored", source, error)
    return defaults
