"""Runs a model's image encoder, on the same kernels and threads as its decoder."""

import math
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.backends.backend import BackendConfig
from forerun.backends.sliced import SlicedBackend
from forerun.backends.step import NamedRows
from forerun.checkpoints.gguf.projector import Projector
from forerun.checkpoints.vision import open_vision
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError
from forerun.graph.graph import Graph
from forerun.graph.planner import row_bucket
from forerun.layout import SLAB_POSITIONS
from forerun.models.vision import VISIONS
from forerun.models.vision.parts import SQUARES, Pixels, Rows, Vision, VisionSettings
from forerun.runner.component import Component, choose_layout, stored_formats
from forerun.runner.model import Model

Encoding = Generator[None, None, Rows]  # Each call of `next` runs a slice of the work.


@dataclass(frozen=True)
class VisionModel(Component):
    """A VisionModel is an image encoder as its files describe it."""

    vision: Vision

    @classmethod
    def of(
        cls, model: Model, config: EngineArgs, spell: Callable[[object, str], str]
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
        processor = processor.changed(**config.mm_processor_kwargs or {})
        settings = VisionSettings(whole, model.config, processor)
        tokens = {key: spell(whole.get(key), text) for key, text in VISIONS[kind].TOKENS.items()}
        vision = VISIONS[kind](settings, tokens)
        weights = [*vision.trunk.weights, *vision.head.weights]
        stored = stored_formats(checkpoint, weights)
        if isinstance(checkpoint, Projector):
            checkpoint.check_unused(weights)
        # At 4 bits an encoder loses much and gains little, since arithmetic bounds it.
        quantization = "q8_0" if config.quantization == "q4_0" else config.quantization
        layout = choose_layout(stored, config.dtype, quantization)
        return cls(f"{model.name}-vision", checkpoint, layout, model.is_dummy, vision)


class VisionRunner:
    """Encodes pieces of images, a slice at a time. Its weights are mapped for the first image."""

    def __init__(self, model: VisionModel, threads: int) -> None:
        self.vision, self._model, self._threads = model.vision, model, threads
        self.files = model.checkpoint.files
        # With the pixels, this decides an image's rows, also for prefixes that are kept on disk.
        files = [file.identity for file in self.files]
        formats = sorted({format.name for format in model.layout.formats.values()})
        self.identity = repr([files, formats, model.vision.processor.values])
        self._weights: NDArray[np.uint8] | None = None
        self._spare: dict[int, tuple[SlicedBackend, SlicedBackend]] = {}  # by row bucket
        self._loading = threading.Lock()

    def load(self) -> NDArray[np.uint8]:
        """Packs and maps the weights, on the caller's thread, so that no step waits for that."""
        with self._loading:
            if self._weights is None:
                self._weights = self._model.packed_weights(self._threads)
            return self._weights

    def begin(self, piece: Pixels) -> Encoding:
        """Plans the work for a piece, which any thread may do. Its result is the decoder's rows,
        whose bits depend on nothing but the piece.
        """
        vision, inputs = self.vision, self.vision.inputs(piece)
        squares = math.prod(vision.grid_of(piece))
        bucket = row_bucket(squares * vision.merge**2)
        backends = self._spare.pop(bucket, None) or (
            self._backend(vision.trunk, bucket),
            self._backend(vision.head, bucket // vision.merge**2),
        )
        return self._encoding(*backends, inputs)

    def release(self) -> None:
        """Frees the scratch memory that the last piece has left for the next."""
        self._spare = {}

    def close(self) -> None:
        self._spare, self._weights = {}, None

    def _encoding(self, trunk: SlicedBackend, head: SlicedBackend, inputs: NamedRows) -> Encoding:
        patches = yield from trunk.encode(inputs)
        squares = patches.reshape(len(patches) // self.vision.merge**2, -1)
        rows = yield from head.encode({SQUARES: squares})
        self._spare = {trunk.config.max_rows: (trunk, head)}
        return rows

    def _backend(self, graph: Graph, rows: int) -> SlicedBackend:
        layout, packed, pages = self._model.layout, self.load(), ceil_div(rows, SLAB_POSITIONS)
        weights = layout.views(packed)
        num_pages = (pages,) * len(graph.cache_groups)
        sizes = num_pages, SLAB_POSITIONS, rows, self._threads
        return SlicedBackend(BackendConfig(graph, layout.formats, weights, *sizes))
