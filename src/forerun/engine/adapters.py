"""Turns a user's LoRARequest into an adapter, and keeps the last few."""

import os
import threading
from functools import lru_cache
from pathlib import Path

from forerun.checkpoints.adapter import ADAPTER_FILE, ADAPTER_WEIGHTS
from forerun.checkpoints.locate import locate
from forerun.checkpoints.lora import Base, adapter_files, read_adapter
from forerun.checkpoints.source import fingerprint_of
from forerun.config.engine import EngineConfig
from forerun.errors import ParameterError
from forerun.graph.lora import Adapter
from forerun.layout import MAX_LORA_RANK
from forerun.prompts import LoRARequest
from forerun.runner.model import Model
from forerun.runner.runner import IDLE_ADAPTERS


class Adapters:
    """Reads a model's adapters, on any thread. One whose files have changed is read again."""

    def __init__(self, model: Model, config: EngineConfig, default: Path | None = None) -> None:
        # A quantized model rounds its activations far more than float16 rounds the factors.
        dtype = "float16" if model.is_quantized else "float32"
        most_rank = min(config.max_lora_rank or MAX_LORA_RANK, MAX_LORA_RANK)
        base = Base(model.graph, model.config, model.checkpoint.names, dtype, most_rank)
        self._read = lru_cache(IDLE_ADAPTERS)(lambda path, _: read_adapter(path, base))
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

    def _at(self, path: Path) -> Adapter:
        with self._lock:
            return self._read(path, tuple(map(fingerprint_of, adapter_files(path))))
