"""Reads what a GGUF file says of generating: its sampling defaults, and where output stops."""

from typing import Any

from forerun.checkpoints.gguf import naming
from forerun.checkpoints.gguf.origin import has_exact_tokenizer
from forerun.files import parse_json
from forerun.model_config import ModelConfig

SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
ALL_ENDINGS_KEY = "eos_token_ids"  # under tokenizer.ggml. Ollama writes it, and llama.cpp does not.
# `forerun quantize` keeps here, as JSON, the settings for which GGUF has no key.
OTHER_SETTINGS_KEY = "forerun.generation_config"


def generation_config_of(metadata: ModelConfig) -> dict[str, Any]:
    """Returns the settings that the model's generation_config.json had."""
    text = metadata.text(OTHER_SETTINGS_KEY, "{}")
    others = parse_json(text, f"{metadata.source}: {OTHER_SETTINGS_KEY}")
    if not isinstance(others, dict):
        raise metadata.error(f"{OTHER_SETTINGS_KEY} must hold a JSON object")
    sampling = metadata.prefixed("general.sampling.")
    stored = {to: sampling.get(key) for key, to in naming.SAMPLING_KEYS.items()}
    stored["suppress_tokens"] = metadata.get(SUPPRESSED_KEY)
    # A float32 such as 0.699999988 stands for the 0.7 of the model's own config.
    return others | {
        key: float(f"{value:.6g}") if isinstance(value, float) else value
        for key, value in stored.items()
        if value is not None
    }


def ending_tokens(metadata: ModelConfig) -> list[int]:
    """Returns the ids at which output stops: those that have a key, then those known by text."""
    own = metadata.prefixed("tokenizer.ggml.")
    tokens, kinds, listed = (
        items if isinstance(items := own.get(key), list) else []
        for key in ("tokens", "token_type", ALL_ENDINGS_KEY)
    )
    found = [*(own.get(key) for key in naming.ENDING_KEYS), *listed]
    texts = naming.ending_texts(tokens)
    found += [token for token, text in enumerate(tokens) if text in texts]
    if not has_exact_tokenizer(metadata):
        found += [own.get(key) for key in naming.INFILL_ENDING_KEYS]
        found += [token for token, text in enumerate(tokens) if text in naming.OTHER_ENDING_TOKENS]
        found += [
            token
            for token, (text, kind) in enumerate(zip(tokens, kinds, strict=False))
            if text == naming.MARKED_ENDING_TOKEN and kind in naming.MARKED_TYPES
        ]
    return list(dict.fromkeys(token for token in found if isinstance(token, int)))
