"""Runs a model's image encoder, on the same kernels and threads as its decoder."""

import math
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.arithmetic import ceil_div
from forerun.backends.backend import BackendConfig, Encoder
from forerun.backends.cpu import ON_CPU
from forerun.backends.cuda.device import DeviceFullError
from forerun.backends.platform import Platform
from forerun.backends.step import NamedRows
from forerun.checkpoints.gguf.projector import Projector
from forerun.checkpoints.source import Checkpoint
from forerun.checkpoints.unread import is_ignored
from forerun.checkpoints.vision import open_vision
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError, logger
from forerun.graph.graph import Graph
from forerun.graph.images import with_images
from forerun.graph.planner import row_bucket
from forerun.graph.weights import Weight
from forerun.layout import SLAB_POSITIONS
from forerun.models.vision import VISIONS
from forerun.models.vision.parts import SQUARES, Pixels, Rows, Vision, VisionSettings
from forerun.runner.component import Component, choose_layout, stored_formats
from forerun.runner.model import Model

TESTED_SQUARES = 8  # of a piece, on which a device must give the CPU's bits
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
        mmproj = config.mmproj or (model.modelfile.projector if model.modelfile else None)
        if not (found := open_vision(model.checkpoint, mmproj)):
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
        elif vision.ROOT:
            _refuse_unread(checkpoint, vision.ROOT, weights)
        # At 4 bits an encoder loses much and gains little, since arithmetic bounds it.
        quantization = "q8_0" if config.quantization == "q4_0" else config.quantization
        layout = choose_layout(stored, config.dtype, quantization)
        return cls(f"{model.name}-vision", checkpoint, layout, model.is_dummy, vision)

    def bytes_on(self, platform: Platform) -> int:
        """Returns what its weights take, with the work on its largest piece."""
        vision, rows = self.vision, row_bucket(self.vision.most_patches)
        graphs = (vision.trunk, rows), (vision.head, rows // vision.merge**2)
        working = sum(platform.working_bytes(each, self.layout.formats, n) for each, n in graphs)
        cache = 0 if platform.is_on_host else rows * vision.trunk.cache_groups[0].position_bytes
        return self.layout.size + working + cache

    def input_bytes(self, platform: Platform, model: Model, rows: int) -> int:
        """Returns how much more the decoder's steps take when they have an image's rows."""
        graphs = model.graph, with_images(model.graph, self.vision.rules)
        less, more = (platform.working_bytes(each, model.layout.formats, rows) for each in graphs)
        return max(0, more - less)


def _refuse_unread(checkpoint: Checkpoint, root: str, weights: list[Weight]) -> None:
    for name in sorted(set(checkpoint.names) - {weight.name for weight in weights}):
        is_own = name.startswith(f"{root}.") and name.endswith((".weight", ".bias"))
        if is_own and not is_ignored(name, checkpoint.config):
            raise checkpoint.config.error(f"it has no use for the tensor {name:.80}")


class VisionRunner:
    """Encodes pieces of images, a slice at a time. Its weights are mapped for the first image."""

    def __init__(self, model: VisionModel, threads: int, platform: Platform) -> None:
        self.vision, self._model, self._threads = model.vision, model, threads
        self.platform = platform
        self.files = model.checkpoint.files
        # With the pixels, this decides an image's rows, also for prefixes that are kept on disk.
        files = [file.identity for file in self.files]
        formats = sorted({format.name for format in model.layout.formats.values()})
        self.identity = repr([files, formats, model.vision.processor.values])
        self._weights: NDArray[np.uint8] | None = None
        self._spare: dict[int, tuple[Encoder, Encoder]] = {}  # by row bucket
        self._kept: tuple[Encoder, Encoder] | None = None  # These hold the weights on a device.
        self._loading = threading.Lock()

    def load(self) -> None:
        """Packs and maps the weights, on the caller's thread, so that no step waits for that."""
        with self._loading:
            if self._weights is None:
                self._weights = self._model.packed_weights(self._threads)
                if not self.platform.is_on_host and (fault := self._settle_on_device()):
                    logger.warning("images are encoded on the CPU, since %s", fault)
                    self.platform, self._kept = ON_CPU, None

    def _settle_on_device(self) -> str:
        """Copies the weights there, and says how its bits for some rows differ from the CPU's."""
        generator, trunk = np.random.default_rng(0), self.vision.trunk
        rows = TESTED_SQUARES * self.vision.merge**2
        inputs = {
            n: generator.random((rows, op.width), np.float32) for n, op in trunk.inputs.items()
        }
        try:
            own = self._backends(self.platform, row_bucket(rows))
            found = _result(self._encoding(*own, inputs))
        except OSError as error:
            return str(error)
        expected = _result(self._encoding(*self._backends(ON_CPU, row_bucket(rows)), inputs))
        self._kept, self._spare = own, {}
        return "" if found.tobytes() == expected.tobytes() else "the GPU gives other bits"

    def begin(self, piece: Pixels) -> Encoding:
        """Plans the work for a piece, which any thread may do. Its result is the decoder's rows,
        whose bits depend on nothing but the piece.
        """
        vision, inputs = self.vision, self.vision.inputs(piece)
        squares = math.prod(vision.grid_of(piece))
        bucket = row_bucket(squares * vision.merge**2)
        self.load()
        try:
            backends = self._spare.pop(bucket, None) or self._backends(self.platform, bucket)
        except DeviceFullError:  # Another piece or program has the room. The bits are the same.
            backends = self._backends(ON_CPU, bucket)
        return self._encoding(*backends, inputs)

    def release(self) -> None:
        """Frees the scratch memory that the last piece has left for the next."""
        self._spare = {}

    def close(self) -> None:
        self._spare, self._weights, self._kept = {}, None, None

    def _encoding(self, trunk: Encoder, head: Encoder, inputs: NamedRows) -> Encoding:
        patches = yield from trunk.encode(inputs)
        squares = patches.reshape(len(patches) // self.vision.merge**2, -1)
        rows = yield from head.encode({SQUARES: squares})
        self._spare = {trunk.config.max_rows: (trunk, head)}
        return rows

    def _backends(self, platform: Platform, patches: int) -> tuple[Encoder, Encoder]:
        assert self._weights is not None
        vision, layout = self.vision, self._model.layout
        weights, (trunk, head) = layout.views(self._weights), self._kept or (None, None)

        def built(graph: Graph, rows: int, lender: Encoder | None) -> Encoder:
            pages = (ceil_div(rows, SLAB_POSITIONS),) * len(graph.cache_groups)
            sizes = pages, SLAB_POSITIONS, rows, self._threads
            config = BackendConfig(graph, layout.formats, weights, *sizes, lender=lender)
            return platform.build_encoder(config)

        squares = patches // vision.merge**2
        return built(vision.trunk, patches, trunk), built(vision.head, squares, head)


def _result(encoding: Encoding) -> Rows:
    try:
        while True:
            next(encoding)
    except StopIteration as end:
        rows: Rows = end.value
        return rows
