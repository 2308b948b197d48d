"""Defines what the image encoders share.

An image is resized, and cut into pieces that are each encoded alone. A piece is cut into patches,
one for each row of the `trunk`. The rows of each square of patches are then laid side by side, and
the `head` turns them into what the decoder takes for one token. A graph's result is all of its
outputs, side by side.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import check_float
from forerun.graph.graph import HIDDEN_STATE, POSITIONS, Graph
from forerun.graph.images import ImageRules
from forerun.graph.op import Op
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.rope import RopeCosSin
from forerun.graph.ops.rows import Input
from forerun.graph.weights import Weight
from forerun.model_config import ANY_KEY, Keys, ModelConfig
from forerun.models.encoder import Encoder
from forerun.models.keys import ANY_MODEL, check_keys, check_overrides
from forerun.models.rope import Rotary

PATCHES, SQUARES = "patches", "squares"  # the inputs of the trunk and of the head
Image = Any  # Pillow's, whose resizing is in integers, and so the same on every CPU
Pixels = NDArray[np.uint8]  # [row, column, colour]
Rows = NDArray[np.float32]
MOST_PATCHES = 1 << 16  # of a piece
ENCODER_KEYS = Keys(
    ANY_MODEL,
    read="patch_size layer_norm_eps rope_parameters",
    only={"in_channels": [3], "num_channels": [3]},
)
ROPE_KEYS = Keys(read="rope_theta", only={"rope_type": ["default", "axial"]})


class VisionSettings(NamedTuple):
    """Holds all that an image encoder is built from."""

    whole: ModelConfig  # the checkpoint's config
    text: ModelConfig  # the decoder's
    processor: ModelConfig


class Cut(NamedTuple):
    """Holds an image's pieces, and the text of the tokens that stand for it."""

    pieces: list[Pixels]
    text: str


class Vision(ABC):
    """A Vision is one family's image encoder: its two graphs, and what goes into them."""

    DEFAULTS: ClassVar[Mapping[str, Any]]  # of its config
    KEYS: ClassVar[Keys]
    OWN_KEYS: ClassVar[Mapping[str, str]] = {}  # that its config has for usual ones
    PROCESSOR_DEFAULTS: ClassVar[Mapping[str, Any]]
    # By the config's key for their ids, these are its tokens' usual texts.
    TOKENS: ClassVar[Mapping[str, str]]
    ROOT: ClassVar[str | None] = None  # A weight whose name begins with this must have a use.
    merge: int  # patches along the side of a square
    most_patches: int  # of a piece
    rules = ImageRules()
    filler: int | None = None  # the token that the decoder runs in an image's rows, if another

    def __init__(self, settings: VisionSettings, tokens: Mapping[str, str]) -> None:
        own = settings.whole.section("vision_config")
        check_overrides(self.KEYS, settings.whole.overrides.get("vision_config"), "the encoder")
        check_keys(self.KEYS, own, settings.whole)
        renamed = {usual: own.get(key) for usual, key in self.OWN_KEYS.items()}
        self.config = own.over(renamed).over(self.DEFAULTS)
        self.processor = settings.processor.over(self.PROCESSOR_DEFAULTS)
        self.processor.choice("do_resize", [True], True)
        self.tokens, self.placeholder = tokens, tokens["image_token_id"]
        self.patch_size = self.config.size("patch_size", most=256)
        self.text_width = settings.text.size("hidden_size")
        self.model = Encoder.read(self.config)
        self._resample = self.processor.size("resample", least=0, most=5)
        self._levels = _levels(self.processor)

    @abstractmethod
    def cut(self, image: Image) -> Cut: ...

    @abstractmethod
    def encoded(self) -> Op:
        """Returns the trunk's result."""

    @abstractmethod
    def projected(self, squares: Op) -> Op:
        """Returns the head's result."""

    @property
    def marker(self) -> str:
        """Returns what the family's chat template writes for an image."""
        return self.placeholder

    @cached_property
    def trunk(self) -> Graph:
        return Graph({HIDDEN_STATE: self.encoded()})

    @cached_property
    def head(self) -> Graph:
        squares = Input(SQUARES, self.merge**2 * self.model.width)
        return Graph({HIDDEN_STATE: self.projected(squares)})

    def grid_of(self, piece: Pixels) -> tuple[int, int]:
        """Returns a piece's rows and columns of squares."""
        side = self.patch_size * self.merge
        return piece.shape[0] // side, piece.shape[1] // side

    def inputs(self, piece: Pixels) -> dict[str, Rows]:
        """Returns the trunk's inputs, square by square. A patch is [colour, row, column], and a
        position is its row and its column.
        """
        (height, width), merge, size = self.grid_of(piece), self.merge, self.patch_size
        cut = piece.reshape(height, merge, size, width, merge, size, 3)
        patches = cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, size * size)
        colours = [levels[patches[:, colour]] for colour, levels in enumerate(self._levels)]
        places = np.indices((height * merge, width * merge), np.float32)
        positions = places.reshape(2, height, merge, width, merge).transpose(1, 3, 2, 4, 0)
        return {PATCHES: np.concatenate(colours, axis=1), POSITIONS: positions.reshape(-1, 2)}

    def resized(self, image: Image, width: int, height: int) -> Image:
        return image.resize((width, height), self._resample)

    def patch_embedding(self, name: str, frames: int = 1, bias: bool = True) -> Op:
        """Applies the convolution whose kernel is a patch, as a product."""
        patches, width = Input(PATCHES, 3 * frames * self.patch_size**2), self.model.width
        shape = width, patches.width
        kernel = Weight(f"{name}.weight", shape, is_sensitive=True, is_reshaped=True)
        return Linear(patches, kernel, Weight(f"{name}.bias", (width,)) if bias else None)

    def axial_angles(self, positions: Op, axes: tuple[int, int], theta: float) -> Op:
        """Returns rotary angles, half of whose pairs turn by each of two columns of `positions`."""
        if self.model.head_dim % 4:
            raise self.config.error(f"a head of {self.model.head_dim} cannot turn on two axes")
        rope = self.config.section("rope_parameters")
        ROPE_KEYS.check(rope, ANY_KEY)
        rotary = Rotary("default", rope.number("rope_theta", theta), 1, 1, 1, rope)
        half = tuple(rotary.frequencies(self.model.head_dim // 2))
        by_pair = tuple(axis for axis in axes for _ in half)
        return RopeCosSin(half + half, positions=positions, axes=by_pair)


def _levels(processor: ModelConfig) -> Rows:
    """Returns the value of each of the 256 levels of each colour."""

    def by_colour(key: str, least: float) -> Rows:
        given = processor.get(key)
        values = given if isinstance(given, list) and len(given) == 3 else [given] * 3
        checked = [check_float(f"{processor.source}: {key}", each, least, 1e3) for each in values]
        return np.array(checked, np.float32)[:, None]

    levels = np.tile(np.arange(256.0), (3, 1))
    if processor.flag("do_rescale", True):
        levels *= processor.number("rescale_factor", 1 / 255)
    if not processor.flag("do_normalize", True):
        return levels.astype(np.float32)
    mean, deviation = by_colour("image_mean", -1e3), by_colour("image_std", 1e-6)
    return (levels.astype(np.float32) - mean) / deviation
