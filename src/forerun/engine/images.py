"""Prepares a prompt's images, and puts their tokens in the places of its placeholders."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.config.engine import EngineConfig
from forerun.errors import ModelError, ParameterError, PromptTooLongError
from forerun.images import Image, read_image
from forerun.models.vision.parts import Pixels, Rows
from forerun.runner.memory import ImageMark
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.runner.vision import VisionModel, VisionRunner
from forerun.text.tokenizer import Tokenizer

CACHE_BYTES = 512 << 20  # of the latest images, resized and encoded
MOST_NEW_PIXELS = 400_000_000  # that are decoded for one prompt


@dataclass(eq=False)
class Piece:
    """A Piece is a part of an image. It is encoded when a step first needs its rows."""

    pixels: Pixels
    grid: tuple[int, int]  # of its tokens: down, and across
    rows: Rows | None = None


class PlacedPiece(NamedTuple):
    mark: ImageMark
    piece: Piece


class _Prepared(NamedTuple):
    tokens: list[int]
    pieces: list[PlacedPiece]  # as if the image began the prompt
    size: int  # in bytes, once it is encoded
    sent: bytes = b""  # the hash of the data URL that it last came as


def find_vision(
    model: Model, config: EngineConfig, tokenizer: Tokenizer | None
) -> VisionModel | str:
    """Returns the model's image encoder, or else why it reads no images. Text needs no encoder, so
    a fault in one is raised at once only if the user has named its file.
    """

    def spell(stated: object, usual: str) -> str:
        if tokenizer is None:  # Only the first rank has one.
            return usual
        text = usual
        if isinstance(stated, int) and 0 <= stated < min(len(tokenizer), model.vocabulary):
            text = tokenizer.convert_ids_to_tokens(stated)
        if tokenizer.convert_tokens_to_ids(text or "") not in tokenizer.added_token_ids:
            raise ModelError(f"the tokenizer lacks the token {usual}")
        return str(text)

    try:
        if config.max_images == 0:
            return "limit_mm_per_prompt allows none"
        found = None if model.pooling else VisionModel.of(model, config, spell)
    except (ValueError, OSError) as error:
        if config.mmproj:
            raise
        return str(error)
    return found or f"it has no image encoder, and can only {model.task.value[0]}"


class ImageInputs:
    """Holds a model's image encoder, and the latest images. Any thread may prepare more."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, found: VisionModel | str) -> None:
        platform = runner.platform
        if not isinstance(found, str) and (platform.backend != "cpu" or platform.is_op_by_op):
            found = f"they need the cpu backend's persistent kernel, and not: {platform.label}"
        self.obstacle = found if isinstance(found, str) else ""
        self.encoder = None if isinstance(found, str) else VisionRunner(found, runner.num_threads)
        self.marker = self.encoder.vision.marker if self.encoder else ""
        self._tokenizer, self._max_model_len = tokenizer, runner.max_model_len
        self._max_images = runner.config.max_images if self.encoder else 0
        self._latest: OrderedDict[tuple[bytes, str | None], _Prepared] = OrderedDict()
        self._lock = threading.Lock()
        self._decoding = threading.Semaphore(2)  # A small file can take a gigabyte to decode.

    def placed(
        self, tokens: list[int], images: Sequence[object], salt: str | None
    ) -> tuple[list[int], list[PlacedPiece]]:
        """Returns the tokens with each image's in the place of one placeholder, and the pieces."""
        if not self.encoder:
            raise ParameterError(f"this model cannot read images: {self.obstacle}")
        if self._max_images is not None and len(images) > self._max_images:
            raise ParameterError(
                f"there are {len(images)} images, and limit_mm_per_prompt allows {self._max_images}"
            )
        placeholder = self.encoder.vision.placeholder
        wanted = self._tokenizer.convert_tokens_to_ids(placeholder)
        places = [index for index, token in enumerate(tokens) if token == wanted]
        if len(places) != len(images):
            raise ParameterError(
                f"the prompt must have {placeholder} once for each of its {len(images)} images, "
                f"and has it {len(places)} times"
            )
        result, pieces, done, decoded = list[int](), [], 0, 0
        for index, (place, image) in enumerate(zip(places, images, strict=True)):
            try:
                prepared, pixels = self._prepared(self.encoder, image, salt)
            except (ParameterError, ImportError) as error:
                raise ParameterError(f"image {index}: {error}") from None
            if (decoded := decoded + pixels) > MOST_NEW_PIXELS:
                raise ParameterError(f"the images have over {MOST_NEW_PIXELS:,} pixels in all")
            result += tokens[done:place]
            for (begin, end, digest), piece in prepared.pieces:
                mark = ImageMark(len(result) + begin, len(result) + end, digest)
                pieces.append(PlacedPiece(mark, piece))
            result, done = result + prepared.tokens, place + 1
            if sum(mark.end - mark.begin for mark, _ in pieces) >= self._max_model_len:
                raise PromptTooLongError(
                    f"This model's maximum context length is {self._max_model_len} tokens, but the "
                    f"first {index + 1} images fill that"
                )
        self.encoder.load()
        return result + tokens[done:], pieces

    def forget(self) -> None:
        with self._lock:
            self._latest.clear()

    def _prepared(
        self, encoder: VisionRunner, given: object, salt: str | None
    ) -> tuple[_Prepared, int]:
        """Also returns the pixels that it decoded. A history's images are known by their data."""
        sent = hashlib.sha256(ascii(given).encode()).digest() if isinstance(given, str) else b""
        with self._lock:
            key = next((k for k, v in self._latest.items() if (v.sent, k[1]) == (sent, salt)), None)
            if sent and key:
                self._latest.move_to_end(key)
                return self._latest[key], 0
        with self._decoding:
            image = read_image(given)
            digest = hashlib.sha256(f"{encoder.identity} {image.size}".encode())
            digest.update(image.tobytes())
            key = digest.digest(), salt
            prepared = self._latest.get(key) or self._cut(encoder, image, key[0])
        with self._lock:
            prepared = self._latest[key] = self._latest.pop(key, prepared)._replace(sent=sent)
            while sum(each.size for each in self._latest.values()) > CACHE_BYTES:
                self._latest.popitem(last=False)
        return prepared, image.width * image.height

    def _cut(self, encoder: VisionRunner, image: Image, digest: bytes) -> _Prepared:
        vision = encoder.vision
        parts, text = vision.cut(image)
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        placeholder = self._tokenizer.convert_tokens_to_ids(vision.placeholder)
        pieces, size, end = [], 0, 0
        for pixels in parts:
            down, across = vision.grid_of(pixels)
            begin = tokens.index(placeholder, end)
            end = begin + down * across
            pieces.append(PlacedPiece(ImageMark(begin, end, digest), Piece(pixels, (down, across))))
            size += pixels.nbytes + 4 * vision.text_width * down * across
        return _Prepared(tokens, pieces, size)
