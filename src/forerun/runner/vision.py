"""Runs a model's image encoder, on the same kernels and threads as its decoder."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import CpuBackend
from forerun.backends.step import BackendConfig, NamedRows, Span, Step
from forerun.checkpoints.dummy import random_weights
from forerun.checkpoints.gguf.projector import Projector
from forerun.checkpoints.packed import PackedLayout, WeightFile
from forerun.checkpoints.source import Checkpoint, fingerprint_of
from forerun.checkpoints.vision import open_vision
from forerun.config.engine import EngineConfig
from forerun.errors import ModelError
from forerun.graph.graph import HIDDEN_STATE, Graph
from forerun.layout import SLAB_POSITIONS
from forerun.models.vision import VISIONS
from forerun.models.vision.parts import SQUARES, Pixels, Rows, Vision, VisionSettings
from forerun.runner.model import Model, choose_layout


@dataclass(frozen=True)
class VisionModel:
    """A VisionModel is an image encoder as its files describe it, before any weight is read."""

    vision: Vision
    checkpoint: Checkpoint
    layout: PackedLayout
    decoder: Model

    @classmethod
    def of(
        cls, model: Model, config: EngineConfig, spell: Callable[[object, str], str]
    ) -> "VisionModel | None":
        """Returns None for a model that has no such part, and raises if that cannot be run.

        `spell` gives the text of a token, from any id that the config states and its usual text.
        """
        if not (found := open_vision(model.checkpoint, config.mmproj)):
            return None
        checkpoint, processor = found
        whole, kind = checkpoint.config, str(checkpoint.config.get("model_type"))
        if kind not in VISIONS:
            raise ModelError(f"the image encoder of {kind:.80} is not supported")
        if not isinstance(config.mm_processor_kwargs, Mapping):
            raise ValueError("mm_processor_kwargs must be a dict")
        settings = VisionSettings(
            whole, model.config, processor.changed(**config.mm_processor_kwargs)
        )
        tokens = {key: spell(whole.get(key), text) for key, text in VISIONS[kind].TOKENS.items()}
        vision = VISIONS[kind](settings, tokens)
        weights = [*vision.trunk.weights, *vision.head.weights]
        stored = {weight: checkpoint.stored_format(weight) for weight in weights}
        if isinstance(checkpoint, Projector):
            checkpoint.check_unused(weights)
        # At 4 bits an encoder loses much and gains little, since arithmetic bounds it.
        quantization = "q8_0" if config.quantization == "q4_0" else config.quantization
        return cls(vision, checkpoint, choose_layout(stored, config.dtype, quantization), model)


class VisionRunner:
    """Encodes pieces of images, one in each step. Its weights are mapped for the first image."""

    def __init__(self, model: VisionModel, threads: int) -> None:
        self.vision, self._model, self._threads = model.vision, model, threads
        # With the pixels, this decides an image's rows, also for prefixes that are kept on disk.
        files = list(map(fingerprint_of, model.checkpoint.files))
        formats = sorted({format.name for format in model.layout.formats.values()})
        self.identity = repr([files, formats, model.vision.processor.values])
        self._backends: list[CpuBackend] = []
        self._loading = threading.Lock()

    def load(self) -> None:
        """Packs and maps the weights, on the caller's thread, so that no step waits for that."""
        with self._loading:
            if not self._backends:
                vision, packed = self.vision, self._packed()
                self._backends = [
                    self._backend(vision.trunk, packed, vision.most_patches),
                    self._backend(vision.head, packed, vision.most_patches // vision.merge**2),
                ]

    def encode(self, piece: Pixels) -> Rows:
        """Returns the decoder's rows for a piece. Their bits depend on nothing else."""
        trunk, head = self._backends
        patches = _run(trunk, self.vision.inputs(piece))
        squares = patches.reshape(len(patches) // self.vision.merge**2, -1)
        return _run(head, {SQUARES: squares}).copy()

    def _packed(self) -> NDArray[np.uint8]:
        model = self._model
        if model.decoder.is_dummy:
            return random_weights(model.layout)
        label = f"{Path(model.decoder.name).resolve().name}-vision"
        return WeightFile(label, model.checkpoint, model.layout).map(self._threads)

    def _backend(self, graph: Graph, packed: NDArray[np.uint8], rows: int) -> CpuBackend:
        layout, pages = self._model.layout, -(-rows // SLAB_POSITIONS)
        weights = {weight: packed[slice(*layout.extents[weight])] for weight in graph.weights}
        num_pages = (pages,) * len(graph.cache_groups)
        sizes = num_pages, SLAB_POSITIONS, rows, self._threads
        return CpuBackend(BackendConfig(graph, layout.formats, weights, *sizes))


def _run(backend: CpuBackend, inputs: NamedRows) -> Rows:
    rows = len(next(iter(inputs.values())))
    tables = [list(range(-(-rows // SLAB_POSITIONS)))] * len(backend.config.num_pages)
    span = Span((0,) * rows, 0, tables, 0, is_block=True)
    return backend.run(Step((span,), [HIDDEN_STATE], inputs=inputs)).outputs[HIDDEN_STATE]
