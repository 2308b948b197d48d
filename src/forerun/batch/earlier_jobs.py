"""Describes a job as earlier releases did, so that their results resume.

Stored files hold hashes of these descriptions, so nothing in them may change.
"""

import hashlib
import json
from contextlib import suppress

from forerun.batch.entries import JobSettings
from forerun.checkpoints.digest import file_digest
from forerun.checkpoints.model_file import ModelFile
from forerun.config.significant import significant_settings
from forerun.engine import Engine
from forerun.parallel.identity import weights_digest
from forerun.sampling.params import SamplingParams

# Those releases had only these of the significant settings, sampling defaults and pooling's fields.
SETTINGS = {
    *("attention", "generation_config", "kv_cache_dtype", "limit_mm_per_prompt"),
    *("mm_processor_kwargs", "split_special_tokens", "tensor_parallel_size", "tuned_ops"),
}
DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")
POOLING = ("mode", "normalizes", "max_length", "prefix", "lowercases")
ONLY_NFC = {"type": "Sequence", "normalizers": [{"type": "NFC"}]}


def digest(value: object, sort_keys: bool = True) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys).encode()).hexdigest()


def earlier_jobs(engine: Engine, settings: JobSettings, version: int) -> list[str]:
    """Returns the digests that the job may have had in version 1 or 2."""
    if significant_settings(engine.config).keys() - SETTINGS or _pools_in_a_new_way(engine):
        return []
    if version == 1:
        return [digest(_first(engine, settings) | _optional(engine), sort_keys=False)]
    forms = [json.loads(engine.tokenizer.backend.to_str())]
    if engine.model.checkpoint.path.is_file() and forms[0]["normalizer"] == ONLY_NFC:
        forms.append(forms[0] | {"normalizer": None})  # A GGUF file's tokenizer had none then.
    job = _second(engine, settings) | _optional(engine)
    return [digest(job | {"tokenizer": digest(form)}) for form in forms]


def _pools_in_a_new_way(engine: Engine) -> bool:
    """Says whether the vectors would be of another kind than those that such a file holds."""
    pooling = engine.model.pooling
    return pooling is not None and any(
        getattr(pooling, name) != usual
        for name, usual in pooling._field_defaults.items()
        if name not in POOLING
    )


def _first(engine: Engine, settings: JobSettings) -> dict[str, object]:
    """Leaves out the config, and most of the weights and of the tokenizer."""
    model, tokenizer = engine.model, engine.tokenizer
    return {
        "model's weights": weights_digest(model),
        "dtype or quantization": [format.name for format in model.layout.formats.values()],
        "max_model_len": engine.config.max_model_len,
        "flags": json.dumps(settings, sort_keys=True),
        "chat template": tokenizer.chat_template,
        "tokenizer": digest(sorted(tokenizer.get_vocab().items())),
        "generation config": _generation(engine),
    }


def _second(engine: Engine, settings: JobSettings) -> dict[str, object]:
    """Leaves out the image processor's files, and some of the engine's settings."""
    model, config, tokenizer = engine.model, engine.config, engine.tokenizer
    platform = engine.placement.platform
    values = model.checkpoint.config.values if model.checkpoint.path.is_dir() else {}
    is_cache_set = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    context = config.max_model_len or model.context_length
    return {
        "model's config": {
            key: each
            for key, each in values.items()
            if key[:1] != "_" and key not in ("transformers_version", "use_cache")
        },
        "model's weights": list(map(file_digest, model.checkpoint.files)),
        "dtype or quantization": sorted(
            [w.name, f.name.removesuffix("_grid")] for w, f in model.layout.formats.items()
        ),
        "max_model_len": engine.max_model_len if is_cache_set else context,
        "backend": ["cpu" if platform.is_native else platform.name, config.tensor_parallel_size],
        "flags": json.dumps(settings, sort_keys=True),
        "chat template": [dict(tokenizer.templates), tokenizer.special_tokens_map],
        "generation config": _generation(engine),
    }


def _generation(engine: Engine) -> list[object]:
    stated, defaults = engine.model.checkpoint.generation_config, {}
    for key in DEFAULTS if engine.config.generation_config == "auto" else ():
        field = key.replace("_new", "")
        if stated.get(key) is not None:
            with suppress(ValueError):
                defaults[field] = getattr(SamplingParams(**{field: stated[key]}), field)
    return [defaults, sorted(engine.inputs.eos_tokens)]


def _optional(engine: Engine) -> dict[str, object]:
    """Returns the settings that both versions hold only where they are not the default."""
    config, pooling, encoder = engine.config, engine.model.pooling, engine.inputs.images.encoder
    dtype, adapter = config.kv_cache_dtype, engine.inputs.adapters.default
    projector = config.mmproj and (encoder.files[0] if encoder else ModelFile(config.mmproj))
    settings = {
        "kv_cache_dtype": dtype != "auto" and dtype,
        "adapter": adapter and adapter.digest.hex(),
        "pooling": pooling
        and [pooling.capability.name, *(getattr(pooling, name) for name in POOLING)],
        "projector": projector and file_digest(projector),
        "image settings": encoder and config.mm_processor_kwargs,
    }
    return {name: value for name, value in settings.items() if value}
