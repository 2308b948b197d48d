"""Describes what must be equal on the ranks of one job, whatever the model's path is on each."""

import hashlib
import json

import forerun
from forerun.checkpoints.presharded import Presharded
from forerun.quantization.blocks import floats_of
from forerun.runner.model import Model
from forerun.runner.placement import Placement


def weights_digest(model: Model) -> str:
    """Hashes a row of each weight, since a fine-tune may change only some.

    Of a pre-sharded folder it hashes only the norms, which are in every rank's file.
    """
    digest = hashlib.sha256()
    for weight in () if model.is_dummy else model.graph.weights:
        if "norm" in weight.name or not isinstance(model.checkpoint, Presharded):
            with model.checkpoint.reading(weight.source.parts()[0]) as read:
                rows = 1 if weight.shape[1:] else weight.shape[0]
                digest.update(floats_of(read(0, rows)).tobytes())
    return digest.hexdigest()


def describe(placement: Placement) -> dict[str, object]:
    """Returns what the ranks compare. Each key completes the message "it differs in its ..."."""
    model, config, platform = placement.model, placement.config, placement.platform
    settings = {key: value for key, value in model.config.values.items() if key[:1] != "_"}
    return {
        "version of Forerun": forerun.__version__,
        "model's config": json.dumps(settings, sort_keys=True, default=str),
        "model's weights": weights_digest(model),
        "dtype or quantization": [format.name for format in model.layout.formats.values()],
        "max_model_len": config.max_model_len,
        "enable_lora": config.enable_lora,
        "kv_cache_dtype": config.kv_cache_dtype,
        "backend": platform.name,
        "block_size": config.block_size,
        "max_num_batched_tokens": config.step_tokens,
        "way to run ops": platform.is_op_by_op and (platform.device is None,),
    }
