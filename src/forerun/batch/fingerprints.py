"""Ties each result to its row and to all else that decides its answer.

A fingerprint is a version, a colon and a hash. Files hold them, so a version's rule must never
change: add the next version instead.
"""

import hashlib
import json
from functools import cached_property

from forerun.batch.entries import Entry, JobSettings
from forerun.checkpoints.digest import file_digest
from forerun.engine import Engine
from forerun.parallel.identity import weights_digest

VERSION = 2
# Saving a model again may change these keys of its config, which decide no answer.
INCIDENTAL_KEYS = ("transformers_version", "use_cache")


def _digest(value: object, sort_keys: bool = False) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys).encode()).hexdigest()


def describe_job(engine: Engine, settings: JobSettings) -> dict[str, object]:
    """Returns all that decides the answers. The keys complete "it differs in its ..."."""
    model, config, inputs, tokenizer = engine.model, engine.config, engine.inputs, engine.tokenizer
    # A GGUF file's config is a part of the file, and so of that file's digest.
    values = model.checkpoint.config.values if model.checkpoint.path.is_dir() else {}
    # Free memory varies from run to run, so only a limit that the user has set counts.
    is_cache_set = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    context = config.max_model_len or model.context_length
    definition = json.loads(tokenizer.backend.to_str())
    return {
        "model's config": {
            key: each
            for key, each in values.items()
            if key[:1] != "_" and key not in INCIDENTAL_KEYS
        },
        "model's weights": list(map(file_digest, model.checkpoint.files)),
        "dtype or quantization": sorted([w.name, f.name] for w, f in model.layout.formats.items()),
        "max_model_len": engine.max_model_len if is_cache_set else context,
        "backend": [engine.runner.platform.backend, config.tensor_parallel_size],
        "flags": json.dumps(settings, sort_keys=True),
        "chat template": [dict(tokenizer.templates), tokenizer.special_tokens_map],
        "tokenizer": _digest(definition, sort_keys=True),
        "generation config": [inputs.model_defaults, sorted(inputs.eos_tokens)],
    } | _later_settings(engine)


def _later_settings(engine: Engine) -> dict[str, object]:
    """Returns the settings that earlier files knew nothing of, unless they have their defaults."""
    config, pooling = engine.config, engine.model.pooling
    dtype, adapter = config.kv_cache_dtype, engine.inputs.adapters.default
    settings = {
        "kv_cache_dtype": dtype != "auto" and dtype,
        "adapter": adapter and adapter.digest.hex(),
        "pooling": pooling and [pooling.task.name, *pooling[1:]],
        "projector": config.mmproj and file_digest(config.mmproj),
        "image settings": engine.inputs.images.encoder and dict(config.mm_processor_kwargs),
    }
    return {name: value for name, value in settings.items() if value}


class Fingerprints:
    """Makes the fingerprints of one job's results, and knows those of earlier versions."""

    def __init__(
        self, engine: Engine, settings: JobSettings, description: dict[str, object]
    ) -> None:
        self._engine, self._settings = engine, settings
        self._job = _digest(description, sort_keys=True)

    def of(self, entry: Entry, version: int = VERSION) -> str:
        job = self._first_version_job if version == 1 else self._job
        return f"{version}:{_digest([job, entry.number, entry.row.value])[:12]}"

    def version_of(self, fingerprint: object, entry: Entry) -> int | None:
        """Returns a stored fingerprint's version, or None if it is another row's or job's."""
        return next((each for each in (VERSION, 1) if fingerprint == self.of(entry, each)), None)

    @cached_property
    def _first_version_job(self) -> str:
        """Returns the job's version 1 digest, which leaves out the config, and most of the weights
        and of the tokenizer.
        """
        engine = self._engine
        model, inputs, tokenizer = engine.model, engine.inputs, engine.tokenizer
        return _digest(
            {
                "model's weights": weights_digest(model),
                "dtype or quantization": [format.name for format in model.layout.formats.values()],
                "max_model_len": engine.config.max_model_len,
                "flags": json.dumps(self._settings, sort_keys=True),
                "chat template": tokenizer.chat_template,
                "tokenizer": _digest(sorted(tokenizer.get_vocab().items())),
                "generation config": [inputs.model_defaults, sorted(inputs.eos_tokens)],
            }
            | _later_settings(engine)
        )
