"""Ties each result to its row and to all else that decides its answer.

A fingerprint is a version, a colon and a hash. Files hold them, so the same job must always get the
same one. To describe a job otherwise, add a version, and move this one's rule to `earlier_jobs`.
"""

import json
from collections.abc import Mapping
from functools import cache, partial

from forerun.batch.earlier_jobs import digest, earlier_jobs
from forerun.batch.entries import Entry, JobSettings
from forerun.capabilities import Pooling
from forerun.checkpoints.digest import file_digest
from forerun.config.significant import significant_settings
from forerun.engine import Engine

VERSION = 3
# Saving a model again may change these keys of its files, which decide no answer.
INCIDENTAL_KEYS = ("transformers_version", "use_cache")


def describe_job(engine: Engine, settings: JobSettings) -> dict[str, object]:
    """Returns all that decides the answers, as the engine has loaded it. The keys complete
    "it differs in its ...".
    """
    model, config, inputs = engine.model, engine.config, engine.inputs
    checkpoint, platform = model.checkpoint, engine.placement.platform
    adapter, own = inputs.adapters.default, model.modelfile
    # A GGUF file's config is a part of the file, and so of that file's digest.
    values = checkpoint.config.values if checkpoint.path.is_dir() else {}
    # Free memory varies from run to run, so only a limit that the user has set counts.
    is_cache_set = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    context = config.max_model_len or model.context_length
    # Each rank has a device of its own, so only its kind counts. PyTorch computes in the dtype.
    # Backends with the CPU's bits count as the CPU, so that a job can move between them.
    device = platform.device and [platform.device.partition(":")[0], platform.dtype]
    return {
        "model's config": _significant(values),
        "model's weights": [model.is_dummy, *map(file_digest, checkpoint.files)],
        "dtype or quantization": sorted(
            [w.name, f.name.removesuffix("_grid")] for w, f in model.layout.formats.items()
        ),
        "max_model_len": engine.max_model_len if is_cache_set else context,
        "backend": ["cpu", False, None]
        if platform.is_native
        else [platform.name, platform.is_op_by_op, device],
        "flags": digest([settings, significant_settings(config)]),
        "chat template": dict(engine.tokenizer.templates),
        "tokenizer": _describe_tokenizer(engine),
        "generation config": [
            _significant(checkpoint.generation_config),
            sorted(inputs.eos_tokens),
        ],
        "adapter": adapter and adapter.digest.hex(),
        "pooling": model.pooling and _describe_pooling(model.pooling),
        "image encoder": _describe_encoder(engine),
        **({"Modelfile": [own.system, own.messages, own.parameters]} if own else {}),
    }


def _significant(values: Mapping[str, object]) -> dict[str, object]:
    return {k: v for k, v in values.items() if k[:1] != "_" and k not in INCIDENTAL_KEYS}


def _describe_tokenizer(engine: Engine) -> list[object]:
    tokenizer = engine.tokenizer
    habits = tokenizer.special_tokens_map, tokenizer.chat_adds_bos, tokenizer.truncation_side
    return [digest(json.loads(tokenizer.backend.to_str())), *habits]


def _describe_pooling(pooling: Pooling) -> dict[str, object]:
    """Leaves out the fields that have their defaults, so that a new one changes no fingerprint."""
    usual, values = Pooling._field_defaults, pooling._asdict()
    values["task"] = values.pop("capability").name
    return {name: each for name, each in values.items() if name not in usual or each != usual[name]}


def _describe_encoder(engine: Engine) -> list[object] | None:
    if not (encoder := engine.inputs.images.encoder):
        return None
    return [_significant(encoder.vision.processor.values), *map(file_digest, encoder.files)]


class Fingerprints:
    """Makes the fingerprints of one job's results, and knows those of earlier versions."""

    def __init__(
        self, engine: Engine, settings: JobSettings, description: dict[str, object]
    ) -> None:
        self._job = digest(description)
        self._earlier_jobs = cache(partial(earlier_jobs, engine, settings))

    def of(self, entry: Entry) -> str:
        return _fingerprint(VERSION, self._job, entry)

    def version_of(self, fingerprint: object, entry: Entry) -> int | None:
        """Returns a stored fingerprint's version, or None if it is another row's or job's."""
        for version in range(1, VERSION + 1):
            if str(fingerprint).startswith(f"{version}:"):
                jobs = [self._job] if version == VERSION else self._earlier_jobs(version)
                if any(fingerprint == _fingerprint(version, job, entry) for job in jobs):
                    return version
        return None


def _fingerprint(version: int, job: str, entry: Entry) -> str:
    return f"{version}:{digest([job, entry.number, entry.row.value], sort_keys=False)[:12]}"
