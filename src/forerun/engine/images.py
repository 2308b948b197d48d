"""Prepares a prompt's images, and puts their tokens in the places of its placeholders.

An icon can become megabytes of pixels. So a request holds no more than the image that it came
with, and all that is made of it lies in caches of a fixed size, to be made again if need be.
"""

import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from forerun.backends.platform import Platform
from forerun.cache.memory import ImageMark
from forerun.config.arguments import EngineArgs
from forerun.engine.image_cache import ImageCache
from forerun.errors import ModelError, ParameterError, PromptTooLongError
from forerun.graph.variants import Variant
from forerun.images import read_image
from forerun.models.vision.parts import Cut, Pixels, Rows, Vision
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.runner.vision import VisionModel, VisionRunner
from forerun.text.tokenizer import Tokenizer

# These bound the caches of the latest images: their tokens, resized pixels and encoded rows.
LAYOUT_BYTES, PIXEL_BYTES, ROW_BYTES = 16 << 20, 128 << 20, 384 << 20
MOST_NEW_PIXELS = 400_000_000  # that are decoded for one prompt


class PieceKey(NamedTuple):
    digest: bytes  # of the image's pixels
    salt: str | None
    number: int  # among the image's pieces


class Piece(NamedTuple):
    """A Piece is a part of an image that is encoded alone."""

    key: PieceKey
    grid: tuple[int, int]  # of its tokens: down, and across
    pixels: Callable[[], Pixels]  # It may have to decode the image again.


class PlacedPiece(NamedTuple):
    mark: ImageMark
    piece: Piece


class _Layout(NamedTuple):
    """Holds an image's tokens, and for each piece its first token's index and its grid."""

    digest: bytes
    tokens: list[int]
    pieces: list[tuple[int, tuple[int, int]]]


class _Prepared(NamedTuple):
    layout: _Layout
    cut: Callable[[], Cut]  # It cuts the image again, from the smallest form that will do.
    num_decoded: int  # pixels


def find_vision(
    model: Model, config: EngineArgs, platform: Platform, tokenizer: Tokenizer | None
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
    if not found:
        return f"it has no image encoder, and can only {model.capability.value[0]}"
    missing = platform.lacks(model.graph, Variant(image_rules=found.vision.rules))
    return f"the {platform.name} backend cannot run {missing}" if missing else found


class ImageInputs:
    """Holds a model's image encoder, and the latest images. Any thread may prepare more."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, found: VisionModel | str) -> None:
        self.obstacle = found if isinstance(found, str) else ""
        where = runner.num_threads, runner.placement.encoder_platform
        self.encoder = None if isinstance(found, str) else VisionRunner(found, *where)
        self.marker = self.encoder.vision.marker if self.encoder else ""
        self._tokenizer, self._max_model_len = tokenizer, runner.max_model_len
        self._max_images = runner.config.max_images if self.encoder else 0
        self._layouts: ImageCache[_Layout] = ImageCache(LAYOUT_BYTES)
        self._cuts: ImageCache[Cut] = ImageCache(PIXEL_BYTES)
        self.rows: ImageCache[Rows] = ImageCache(ROW_BYTES)  # by PieceKey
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
                layout, cut, pixels = self._prepared(self.encoder, image, salt)
            except (ParameterError, ImportError) as error:
                raise ParameterError(f"image {index}: {error}") from None
            if (decoded := decoded + pixels) > MOST_NEW_PIXELS:
                raise ParameterError(f"the images have over {MOST_NEW_PIXELS:,} pixels in all")
            result += tokens[done:place]
            for number, (begin, grid) in enumerate(layout.pieces):
                first, key = len(result) + begin, PieceKey(layout.digest, salt, number)
                mark = ImageMark(first, first + grid[0] * grid[1], layout.digest)
                pieces.append(PlacedPiece(mark, Piece(key, grid, partial(self._pixels, key, cut))))
            result, done = result + layout.tokens, place + 1
            if sum(mark.end - mark.begin for mark, _ in pieces) >= self._max_model_len:
                raise PromptTooLongError(
                    f"This model's maximum context length is {self._max_model_len} tokens, but the "
                    f"first {index + 1} images fill that"
                )
        self.encoder.load()
        return result + tokens[done:], pieces

    def forget(self) -> None:
        for cache in (self._layouts, self._cuts, self.rows):
            cache.clear()

    def close(self) -> None:
        self.forget()
        if self.encoder:
            self.encoder.close()

    def _prepared(self, encoder: VisionRunner, given: object, salt: str | None) -> _Prepared:
        """Reads an image, unless it is known by its data, as those of a history are."""
        vision = encoder.vision
        from_given = partial(self._read_and_cut, vision, given)
        sent = hashlib.sha256(ascii(given).encode()).digest() if isinstance(given, str) else b""
        if sent and (layout := self._layouts.get((sent, salt))):
            return _Prepared(layout, from_given, 0)
        with self._decoding:
            image = read_image(given)
            hashed = hashlib.sha256(f"{encoder.identity} {image.size}".encode())
            hashed.update(image.tobytes())
            digest, num_pixels = hashed.digest(), image.width * image.height
            cut = self._cut(digest, salt, partial(vision.cut, image))
        layout = self._layout(vision, cut, digest)
        if sent:
            self._layouts.put((sent, salt), layout, 40 * len(layout.tokens) + 1024)
        if isinstance(given, str | bytes):
            return _Prepared(layout, from_given, num_pixels)
        # The caller may change or close an image of Pillow's, and `image` is our own copy.
        if 4 * num_pixels < _bytes_of(cut):
            return _Prepared(layout, partial(vision.cut, image), num_pixels)
        return _Prepared(layout, lambda: cut, num_pixels)

    def _read_and_cut(self, vision: Vision, given: object) -> Cut:
        with self._decoding:
            return vision.cut(read_image(given))

    def _cut(self, digest: bytes, salt: str | None, make: Callable[[], Cut]) -> Cut:
        if (cut := self._cuts.get((digest, salt))) is None:
            cut = make()
            self._cuts.put((digest, salt), cut, _bytes_of(cut))
        return cut

    def _pixels(self, key: PieceKey, make: Callable[[], Cut]) -> Pixels:
        return self._cut(key.digest, key.salt, make).pieces[key.number]

    def _layout(self, vision: Vision, cut: Cut, digest: bytes) -> _Layout:
        tokens = self._tokenizer.encode(cut.text, add_special_tokens=False)
        placeholder = self._tokenizer.convert_tokens_to_ids(vision.placeholder)
        pieces, end = [], 0
        for down, across in map(vision.grid_of, cut.pieces):
            begin = tokens.index(placeholder, end)
            pieces.append((begin, (down, across)))
            end = begin + down * across
        return _Layout(digest, tokens, pieces)


def _bytes_of(cut: Cut) -> int:
    return sum(piece.nbytes for piece in cut.pieces)
