"""Finds the adapter that comes with a model, and turns a user's LoRARequest into one."""

import os
import threading
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from forerun.checkpoints.adapter import (
    ADAPTER_FILE,
    ADAPTER_WEIGHTS,
    HOW_TO_APPLY,
    LoneAdapterError,
    adapter_config,
    adapter_weights,
)
from forerun.checkpoints.locate import locate
from forerun.checkpoints.lora import Base, adapter_files, read_adapter
from forerun.checkpoints.model_file import Identity, ModelFile
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError, ParameterError
from forerun.files import read_json_object
from forerun.graph.lora import Adapter
from forerun.layout import MAX_LORA_RANK
from forerun.prompts import LoRARequest
from forerun.runner.model import Model
from forerun.runner.runner import IDLE_ADAPTERS


class Adapters:
    """Reads a model's adapters, on any thread. One whose files have changed is read again."""

    def __init__(self, model: Model, config: EngineArgs, default: Path | None = None) -> None:
        # A quantized model rounds its activations far more than float16 rounds the factors.
        dtype = "float16" if model.is_quantized else "float32"
        most_rank = min(config.max_lora_rank or MAX_LORA_RANK, MAX_LORA_RANK)
        names = model.checkpoint.names
        base = Base(model.graph, model.config, model.family.naming, names, dtype, most_rank)
        self._read = lru_cache(IDLE_ADAPTERS)(partial(_read_unchanged, base))
        self._is_enabled, self._access = config.enable_lora, model.access
        self._lock = threading.Lock()
        self.default = self._at(default) if default else None  # for requests that name none

    def of(self, request: object) -> Adapter | None:
        return None if request is None else self.read(request)

    def read(self, request: object) -> Adapter:
        if not isinstance(request, LoRARequest):
            raise ParameterError(
                f"lora_request must be a LoRARequest or None, got {request!r:.80}", "lora_request"
            )
        if not self._is_enabled:
            raise ParameterError("lora_request needs enable_lora=True", "lora_request")
        name = os.fspath(request.lora_path)
        path = locate(name, None, weights=True, access=self._access)
        return self._at(path.parent if path.name in (ADAPTER_FILE, *ADAPTER_WEIGHTS) else path)

    def close(self) -> None:
        self._read.cache_clear()
        self.default = None

    def _at(self, path: Path) -> Adapter:
        with self._lock:
            return self._read(path, _identities(path))


def _identities(path: Path) -> tuple[Identity, ...]:
    return tuple(ModelFile(each).identity for each in adapter_files(path))


def _read_unchanged(base: Base, path: Path, identities: tuple[Identity, ...]) -> Adapter:
    adapter = read_adapter(path, base)
    if _identities(path) != identities:
        raise ModelError(f"{path} was changed while it was read. Try again.")
    return adapter


def model_and_adapter(args: EngineArgs) -> tuple[Model, Path | None]:
    """Returns the model that the arguments name, and the folder of any adapter that goes on it.

    An adapter goes on the base model that it names, and never on weights that lie beside it, since
    nothing tells whether those have it merged in already. With enable_lora off, they are used.
    """
    try:
        model = Model.of(args)
        if args.enable_lora is False or not adapter_weights(folder := model.checkpoint.path):
            return model, None
        advice = (
            f"The weights in {args.model} may have the adapter merged in already. To run them as "
            "they are, set enable_lora to false. If they lack it, move its two files to a folder "
            f"of their own, {HOW_TO_APPLY}."
        )
    except LoneAdapterError as lone:
        folder = lone.folder
        advice = (
            "Any form of the same model will do, such as the plain one in place of a "
            f"bitsandbytes one: {HOW_TO_APPLY}."
        )
    config = adapter_config(folder)
    try:
        name, revision = config.text("base_model_name_or_path"), config.get("revision")
        base = Model.of(replace(args, model=name, revision=revision and str(revision)))
        if base.checkpoint.path.samefile(folder):
            raise ModelError("it is the adapter's own folder")
    except (ModelError, ConnectionError) as error:
        kind = ConnectionError if isinstance(error, ConnectionError) else ModelError
        cause = str(error).rstrip(".")
        raise kind(f"the base model of the adapter {args.model}: {cause}. {advice}") from None
    own = read_json_object(folder / "generation_config.json", optional=True)
    base.checkpoint.generation_config |= own
    return base, folder
